"""What a drafter's config.json says about its own shape, wherever its training library put that."""

from typing import Any

from foredraft.drafters.checkpoints import Checkpoint

# vLLM reads these only at the top level, and SpecForge nests them in `dflash_config`.
_TOP_LEVEL = ("markov_rank", "enable_confidence_head", "confidence_head_with_markov", "sample_from_anchor")


def stated_layers(drafter: Checkpoint) -> list[int] | None:
    """The target's hidden states that it reads, where 0 is the embedding's output. None if unstated."""
    if inputs := drafter.setting("eagle_aux_hidden_state_layer_ids", "aux_hidden_state_layer_ids"):
        return list(inputs)
    if outputs := drafter.setting("target_layer_ids", "dspark_target_layer_ids"):
        return [index + 1 for index in outputs]  # these keys count the first layer's output as 0
    return drafter.setting("layer_ids") or None


def overlooked_settings(drafter: Checkpoint) -> dict[str, Any]:
    """Settings that vLLM needs at the top level of the drafter's configuration."""
    settings = {name: drafter.setting(name) for name in _TOP_LEVEL}
    if layers := stated_layers(drafter):
        settings["num_aux_hidden_states"] = len(layers)  # else EAGLE-3 is built for three
    return {name: value for name, value in settings.items() if value is not None}
