"""What is true of vLLM's objects once an engine runs, but that its own annotations leave open."""

from typing import TYPE_CHECKING, Protocol, cast

import torch
from torch import Tensor

if TYPE_CHECKING:
    from vllm.config import ModelConfig
    from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator


class DraftModel(Protocol):
    """The methods that Foredraft calls on vLLM's draft models. Only some methods' models have each."""

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """From [rows, width] to [rows, vocab]."""

    def combine_hidden_states(self, hidden_states: Tensor) -> Tensor:
        """From several of the target's hidden states, side by side, to [rows, width]."""

    def get_draft_attn_causal(self) -> list[bool]:
        """Whether the attention of each layer is causal."""

    def get_draft_kv_cache_layer_names(self) -> list[str]:
        """The name of each layer, as the attention metadata has it."""


def draft_model_of(speculator: "DraftModelSpeculator") -> DraftModel:
    """The model of a speculator that has loaded it. To vLLM it is any `nn.Module`."""
    return cast(DraftModel, speculator.model)


def dtype_of(model: "ModelConfig") -> torch.dtype:
    """A model's dtype. vLLM takes a name such as `auto` there, and has resolved it by now."""
    assert isinstance(model.dtype, torch.dtype)
    return model.dtype
