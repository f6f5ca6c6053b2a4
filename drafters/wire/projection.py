"""A drafter's first layer, run on the target, so that one hidden state travels where several would.

Mirrors `combine_hidden_states` of the vLLM classes named below. Any other drafter, and any quantised one, is
sent its hidden states as they are.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from foredraft.drafters.checkpoints.checkpoint import Checkpoint
from foredraft.drafters.checkpoints.in_vllm import checkpoint_of
from foredraft.drafters.checkpoints.weights import read_tensors, tensor_names

_MIRRORED = (
    "Eagle3LlamaForCausalLM",
    "Eagle3Qwen3ForCausalLM",
    "Eagle3DeepseekV2ForCausalLM",
    "DFlashQwen3ForCausalLM",
)


def is_projected(vllm_config: Any) -> bool:
    """Target and drafter each work this out from the same checkpoint."""
    from vllm.model_executor.model_loader.utils import get_model_cls

    speculation = vllm_config.speculative_config
    draft = speculation.draft_model_config
    if not speculation.uses_aux_hidden_states or draft.quantization:
        return False
    owner = get_model_cls(draft).combine_hidden_states.__qualname__.partition(".")[0]
    return owner in _MIRRORED and "fc.weight" in tensor_names(checkpoint_of(vllm_config, draft))


class Projection:
    def __init__(
        self, checkpoint: Checkpoint, epsilon: float, dtype: torch.dtype, device: torch.device
    ) -> None:
        names = [
            name for name in tensor_names(checkpoint) if name.startswith(("fc.", "fc_norm.", "input_norm."))
        ]
        if not checkpoint.setting("norm_before_fc"):  # some checkpoints store one that they do not use
            names = [name for name in names if not name.startswith("input_norm.")]
        self._weights = {name: tensor.to(device, dtype) for name, tensor in read_tensors(checkpoint, names)}
        self._epsilon = epsilon

    def __call__(self, layers: Sequence[Tensor]) -> Tensor:
        """From several [tokens, target's width] to [tokens, drafter's width]."""
        joined = self._norm(torch.cat(list(layers), -1), "input_norm")
        if "fc_norm.0.weight" in self._weights:
            parts = joined.chunk(len(layers), -1)
            joined = torch.cat([self._norm(part, f"fc_norm.{i}") for i, part in enumerate(parts)], -1)
        return functional.linear(joined, self._weights["fc.weight"])

    def _norm(self, x: Tensor, name: str) -> Tensor:
        if (weight := self._weights.get(f"{name}.weight")) is None:
            return x
        return functional.rms_norm(x.float(), x.shape[-1:], eps=self._epsilon).to(x.dtype) * weight
