"""A drafter's first layer, run on the target, so that one hidden state travels where several would.

It mirrors `combine_hidden_states` of the vLLM classes named below. Any other drafter, and any quantised one,
is sent its hidden states as they are.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

from foredraft.drafters.checkpoints.checkpoint import Checkpoint
from foredraft.drafters.checkpoints.in_vllm import checkpoint_of
from foredraft.drafters.checkpoints.weights import read_tensors, tensor_names

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_MIRRORED_CLASSES = (
    "Eagle3LlamaForCausalLM",
    "Eagle3Qwen3ForCausalLM",
    "Eagle3DeepseekV2ForCausalLM",
    "DFlashQwen3ForCausalLM",
)


def is_projected(vllm_config: "VllmConfig") -> bool:
    """Whether the target runs the drafter's first layer. Both ends work this out from the same checkpoint."""
    from vllm.model_executor.model_loader.utils import get_model_cls

    speculation = vllm_config.speculative_config
    assert speculation is not None
    drafter = speculation.draft_model_config
    if not speculation.uses_aux_hidden_states or drafter.quantization:
        return False
    # A subclass that inherits the method is mirrored too, and one that overrides it is not.
    method = getattr(get_model_cls(drafter), "combine_hidden_states")  # noqa: B009  # not on `nn.Module`
    defining_class, _, _ = method.__qualname__.partition(".")
    if defining_class not in _MIRRORED_CLASSES:
        return False
    return "fc.weight" in tensor_names(checkpoint_of(vllm_config, drafter))


class Projection:
    """The drafter's `fc` layer, with whichever norms its checkpoint has before it."""

    def __init__(
        self, checkpoint: Checkpoint, epsilon: float, dtype: torch.dtype, device: torch.device
    ) -> None:
        prefixes = ["fc.", "fc_norm."]
        if checkpoint.setting("norm_before_fc"):  # some checkpoints store this norm and do not use it
            prefixes.append("input_norm.")
        names = [name for name in tensor_names(checkpoint) if name.startswith(tuple(prefixes))]
        self._weights = {name: tensor.to(device, dtype) for name, tensor in read_tensors(checkpoint, names)}
        self._epsilon = epsilon

    def load(self, weights: Mapping[str, Tensor]) -> None:
        """Take the same layer from the weights of another version."""
        self._weights = {
            name: weights[name].to(present, copy=True) for name, present in self._weights.items()
        }

    def __call__(self, layers: Sequence[Tensor]) -> Tensor:
        """Project several of the target's layers, each [tokens, its width], to [tokens, drafter's width]."""
        joined = torch.cat(list(layers), dim=-1)  # [tokens, layers * target's width]
        joined = self._norm(joined, "input_norm")
        if "fc_norm.0.weight" in self._weights:  # a norm for each layer
            parts = joined.chunk(len(layers), dim=-1)
            normed = [self._norm(part, f"fc_norm.{index}") for index, part in enumerate(parts)]
            joined = torch.cat(normed, dim=-1)
        return functional.linear(joined, self._weights["fc.weight"])

    def _norm(self, states: Tensor, name: str) -> Tensor:
        """Apply the RMS norm of this name, if the checkpoint has it."""
        weight = self._weights.get(f"{name}.weight")
        if weight is None:
            return states
        normed = functional.rms_norm(states.float(), states.shape[-1:], eps=self._epsilon)
        return normed.to(states.dtype) * weight
