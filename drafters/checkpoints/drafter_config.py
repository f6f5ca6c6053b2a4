"""What a drafter's config.json says about its own shape, wherever its training library put that."""

from typing import Any

from foredraft.drafters.checkpoints.pair import Pair, layer_count

_EAGLE_LAYERS = "eagle_aux_hidden_state_layer_ids"
# vLLM reads these only at the top level, and SpecForge nests them in `dflash_config`.
_TOP_LEVEL = ("markov_rank", "enable_confidence_head", "confidence_head_with_markov", "sample_from_anchor")


def default_layers(pair: Pair) -> list[int]:
    """What vLLM gives a drafter that states none."""
    depth = layer_count(pair.target)
    return [2, depth // 2, depth - 3]


def stated_layers(pair: Pair) -> list[int] | None:
    """The target's hidden states that it reads, where 0 is the embedding's output. None if unstated."""
    drafter = pair.drafter
    if inputs := drafter.setting(_EAGLE_LAYERS, "aux_hidden_state_layer_ids"):
        # Under `eagle_config`, some libraries write the default ids with the first layer's output as 0.
        is_nested = _EAGLE_LAYERS not in drafter.config and "eagle_config" in drafter.config
        if is_nested and [index + 1 for index in inputs] == default_layers(pair):
            return default_layers(pair)
        return list(inputs)
    if outputs := drafter.setting("target_layer_ids", "dspark_target_layer_ids"):
        return [index + 1 for index in outputs]  # these keys count the first layer's output as 0
    return drafter.setting("layer_ids") or None


def overlooked_settings(pair: Pair) -> dict[str, Any]:
    """Settings that vLLM needs at the top level of the drafter's configuration."""
    settings = {name: pair.drafter.setting(name) for name in _TOP_LEVEL}
    if layers := stated_layers(pair):
        settings["num_aux_hidden_states"] = len(layers)  # else EAGLE-3 is built for three
    return {name: value for name, value in settings.items() if value is not None}
