"""A stand-in for the target, so that vLLM builds a model runner around the drafter alone."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn


class AbsentTarget(nn.Module):
    """It has the target's configuration, no weights and no KV cache. Only vLLM's own warm-up ever runs it."""

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__()
        model = vllm_config.model_config
        self._width, self._vocab, self._dtype = model.get_hidden_size(), model.get_vocab_size(), model.dtype

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return input_ids.new_zeros(input_ids.shape[-1], self._width, dtype=self._dtype)

    def forward(self, input_ids: Tensor, positions: Tensor, **unused: Any) -> Tensor:
        return self.embed_input_ids(positions)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return hidden_states.new_zeros(len(hidden_states), self._vocab)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        return set()
