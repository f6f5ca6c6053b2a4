"""What a drafter's config.json says about its own shape, wherever its training library put that.

A *layer id* names one of the target's hidden states. Here, as in vLLM, 0 is the embedding's output and 1 is
the first layer's. Some libraries count from the first layer's output, so that their ids are one lower.
"""

from foredraft.drafters.checkpoints.pair import Pair, layer_count

_EAGLE_LAYERS = "eagle_aux_hidden_state_layer_ids"
# vLLM reads these only at the top level, and SpecForge nests them in `dflash_config`.
_DSPARK_SETTINGS = (
    "markov_rank",
    "enable_confidence_head",
    "confidence_head_with_markov",
    "sample_from_anchor",
)


def default_layers(pair: Pair) -> list[int]:
    """Return the layer ids that vLLM gives a drafter that states none."""
    depth = layer_count(pair.target)
    return [2, depth // 2, depth - 3]


def stated_layers(pair: Pair) -> list[int] | None:
    """Return the layer ids that the drafter reads, or None if its config.json does not say."""
    drafter = pair.drafter

    ids = drafter.setting(_EAGLE_LAYERS, "aux_hidden_state_layer_ids")
    if ids:
        # Under `eagle_config`, some libraries write the default ids counting from the first layer's output.
        is_nested = _EAGLE_LAYERS not in drafter.config and "eagle_config" in drafter.config
        if is_nested and _counted_from_the_embedding(ids) == default_layers(pair):
            return default_layers(pair)
        return list(ids)

    # These keys always count from the first layer's output.
    ids = drafter.setting("target_layer_ids", "dspark_target_layer_ids")
    if ids:
        return _counted_from_the_embedding(ids)

    return drafter.setting("layer_ids") or None


def layers_read(pair: Pair) -> list[int]:
    """Return the layer ids that the drafter is given: those it states, or else vLLM's."""
    return stated_layers(pair) or default_layers(pair)


def overlooked_settings(pair: Pair) -> dict[str, object]:
    """Return the settings that vLLM needs at the top level of the drafter's configuration."""
    settings: dict[str, object] = {}
    for name in _DSPARK_SETTINGS:
        value = pair.drafter.setting(name)
        if value is not None:
            settings[name] = value
    layers = stated_layers(pair)
    if layers:
        settings["num_aux_hidden_states"] = len(layers)  # without it, EAGLE-3 is built for three
    return settings


def _counted_from_the_embedding(ids: list[int]) -> list[int]:
    return [layer_id + 1 for layer_id in ids]
