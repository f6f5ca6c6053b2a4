"""Compute vLLM's LoRA layers with Foredraft's CPU kernel.

vLLM's own CPU version copies an adapter's matrices for every token, and cannot be replayed.

Relies on `PunicaWrapperBase` keeping each row's adapter in fixed buffers, as it does for GPU graphs, and on
vLLM folding an adapter's scale into its weights as it loads them.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.lora.layers import LoRAMapping
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU

from foredraft.kernels.cpu.lora import multiply


class AdapterKernels(PunicaWrapperCPU):
    """What vLLM's LoRA layers call to add their adapters' share to an output `y`.

    A fused layer, such as `qkv_proj`, has a pair of matrices for each slice of its output. Each of its
    `lora_a_stacked` is [adapters, 1, rank, in_features], and of `lora_b_stacked`, [adapters, 1, slice, rank].
    """

    def __init__(
        self, max_num_batched_tokens: int, max_batches: int, device: torch.device | str, **kwargs: Any
    ) -> None:
        super().__init__(max_num_batched_tokens, max_batches, device, **kwargs)
        self._embeddings_indices.zero_()  # a padding row looks its entry up too

    def update_metadata(
        self,
        mapping: LoRAMapping,
        lora_index_to_id: list[int | None],
        max_loras: int,
        vocab_size: int,
        **kwargs: Any,
    ) -> None:
        """Note each row's adapter. The kernel has no use for the runs of rows that vLLM would also find."""
        self._update_base_metadata(mapping, lora_index_to_id, max_loras, vocab_size)

    def add_shrink(
        self,
        y: tuple[Tensor, ...] | Tensor,  # [slices, tokens, rank]
        x: Tensor,
        lora_a_stacked: tuple[Tensor, ...],
        scale: float,
        **kwargs: Any,
    ) -> None:
        _require_no_scale(scale)
        for shrunk, matrices in zip(y, lora_a_stacked, strict=True):
            multiply(shrunk, _as_rows(x), matrices[:, 0], self._token_lora_indices, adds=False)

    def add_expand(
        self,
        y: Tensor,
        x: tuple[Tensor, ...] | Tensor,  # [slices, tokens, rank]
        lora_b_stacked: tuple[Tensor, ...],
        output_slices: tuple[int, ...],
        offset_start: int = 0,
        add_inputs: bool = True,
        **kwargs: Any,
    ) -> None:
        start = offset_start
        for shrunk, matrices, width in zip(x, lora_b_stacked, output_slices, strict=True):
            columns = _as_rows(y)[:, start : start + width]
            multiply(columns, shrunk, matrices[:, 0], self._token_lora_indices, adds=add_inputs)
            start += width

    def add_lora_linear(
        self,
        y: Tensor,
        x: Tensor,
        lora_a_stacked: tuple[Tensor, ...],
        lora_b_stacked: tuple[Tensor, ...],
        scale: float,
        output_slices: tuple[int, ...],
        **kwargs: Any,
    ) -> None:
        rank = lora_b_stacked[0].shape[-1]
        shrunk = x.new_empty(len(output_slices), len(_as_rows(x)), rank)
        self.add_shrink(shrunk, x, lora_a_stacked, scale)
        self.add_expand(y, shrunk, lora_b_stacked, output_slices)

    def add_lora_embedding(
        self,
        y: Tensor,
        x: Tensor,  # [tokens, rank]: the layer has looked each token up in its adapter's first matrix
        lora_b_stacked: Tensor,
        add_inputs: bool = True,
        **kwargs: Any,
    ) -> None:
        multiply(y, x, lora_b_stacked[:, 0], self._token_lora_indices, adds=add_inputs)

    def add_lora_logits(
        self,
        y: Tensor,  # [sampled rows, vocab and any padding]
        x: Tensor,  # [sampled rows, width]
        lora_a_stacked: Tensor,
        lora_b_stacked: Tensor,
        scale: float,
        **kwargs: Any,
    ) -> None:
        _require_no_scale(scale)
        _, _, vocab, rank = lora_b_stacked.shape
        shrunk = x.new_empty(len(x), rank)
        multiply(shrunk, x, lora_a_stacked[:, 0], self._sampler_indices, adds=False)
        multiply(y[:, :vocab], shrunk, lora_b_stacked[:, 0], self._sampler_indices, adds=True)


def _as_rows(tensor: Tensor) -> Tensor:
    """View [..., width] as [rows, width]. Models that run on Transformers have a batch dimension of 1."""
    return tensor.view(-1, tensor.shape[-1])


def _require_no_scale(scale: float) -> None:
    if scale != 1:
        raise NotImplementedError(f"hardware: cpu cannot scale an adapter's product by {scale}")
