"""A stand-in for the target, so that vLLM builds a model runner around the drafter alone.

Relies on vLLM's drafters borrowing `model.embed_tokens` and `lm_head` from whichever target has them.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.models import ModelRegistry
from vllm.model_executor.models.interfaces import SupportsEagle3, SupportsMRoPE

from foredraft.drafters.checkpoints.in_vllm import checkpoint_of
from foredraft.drafters.checkpoints.pair import borrowable
from foredraft.drafters.checkpoints.weights import read_tensors, tensor_names
from foredraft.drafters.methods.mtp import is_head


def _borrowed_parts(vllm_config: Any) -> list[str]:
    speculation, parts = vllm_config.speculative_config, ["embed_tokens", "lm_head"]
    if not speculation.uses_target_hidden_states:
        return []
    if speculation.method == "mtp":
        return parts
    own = tensor_names(checkpoint_of(vllm_config, speculation.draft_model_config))
    return [part for part in parts if not any(part in name for name in own)]


class AbsentTarget(nn.Module, SupportsEagle3, SupportsMRoPE):
    """It has the target's configuration, no layers and no KV cache. Only vLLM's own warm-up ever runs it."""

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__()
        model = vllm_config.model_config
        self._width, self._vocab, self._dtype = model.get_hidden_size(), model.get_vocab_size(), model.dtype
        self._depth = model.get_total_num_hidden_layers()
        self.read_layers: tuple[int, ...] = ()  # those whose hidden states the drafter takes
        self.checkpoint, self.borrowed = checkpoint_of(vllm_config, model), _borrowed_parts(vllm_config)
        self.model = nn.Module()
        if "embed_tokens" in self.borrowed:
            self.model.embed_tokens = VocabParallelEmbedding(self._vocab, self._width)
        if "lm_head" in self.borrowed:
            self.lm_head = ParallelLMHead(self._vocab, self._width)

    def load_borrowed(self) -> None:
        loaded: dict[str, Any] = {}
        for part in self.borrowed:
            layer: Any = self.lm_head if part == "lm_head" else self.model.embed_tokens
            if not (name := borrowable(part, tensor_names(self.checkpoint))):
                raise self.checkpoint.error(
                    f"it has no {part} to lend the drafter; use `placement: colocated`"
                )
            if name in loaded:  # tied
                layer.weight = loaded[name].weight
            else:
                layer.weight_loader(layer.weight, dict(read_tensors(self.checkpoint, [name]))[name])
            loaded[name] = layer

    def set_aux_hidden_state_layers(self, layers: tuple[int, ...]) -> None:
        self.read_layers = layers

    def get_eagle3_default_aux_hidden_state_layers(self) -> tuple[int, ...]:
        return 2, self._depth // 2, self._depth - 3

    def get_mrope_input_positions(self, input_tokens: list[int], mm_features: Any) -> tuple[Tensor, int]:
        return torch.arange(len(input_tokens)).expand(3, -1), 0

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return input_ids.new_zeros(input_ids.shape[-1], self._width, dtype=self._dtype)

    def forward(self, input_ids: Tensor, positions: Tensor, **unused: Any) -> Any:
        zeros = self.embed_input_ids(positions)
        return (zeros, [zeros] * len(self.read_layers)) if self.read_layers else zeros

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return hidden_states.new_zeros(len(hidden_states), self._vocab)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        self.load_borrowed()


ModelRegistry.register_model(AbsentTarget.__name__, AbsentTarget)


@register_model_loader("foredraft_borrowed")
class BorrowingLoader(DefaultModelLoader):
    """Loads the absent target and a native MTP head, and leaves the rest of the target's files on the hub."""

    def __init__(self, load_config: Any) -> None:
        super().__init__(replace(load_config, load_format="auto"))

    def create_model(self, vllm_config: Any, model_config: Any, **options: Any) -> Any:
        self._checkpoint = checkpoint_of(vllm_config, model_config)
        return super().create_model(vllm_config=vllm_config, model_config=model_config, **options)

    def get_all_weights(self, model_config: Any, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
        """Only a head reads this: the absent target fetches its own."""
        names = tensor_names(self._checkpoint)
        shared = {borrowable(part, names) for part in ("embed_tokens", "lm_head")}
        yield from read_tensors(
            self._checkpoint, [n for n in names if n in shared or is_head(n, self._checkpoint)]
        )
