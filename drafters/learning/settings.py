"""The config.json of a pair's drafter in the format of `speculators`, whichever library trained it."""

from foredraft.drafters.checkpoints.blank import speculators_config
from foredraft.drafters.checkpoints.drafter_config import layers_read
from foredraft.drafters.checkpoints.pair import Pair

_SWITCHES = ("norm_before_fc", "fc_norm", "norm_output")
# vLLM gives a drafter these of the target's `hf_overrides`, as when YaRN lengthens its context.
_FOLLOWS_THE_TARGET = (
    "rope_parameters",
    "original_max_position_embeddings",
    "rope_theta",
    "partial_rotary_factor",
)
_KEYS_OF_A_LAYER = """
    attention_bias head_dim hidden_act hidden_size intermediate_size layer_types max_position_embeddings
    mlp_bias model_type num_attention_heads num_hidden_layers num_key_value_heads rms_norm_eps rope_parameters
    partial_rotary_factor rope_scaling rope_theta sliding_window use_sliding_window vocab_size
"""


def training_config(pair: Pair) -> dict[str, object]:
    """Return the config.json of each version of the pair's drafter."""
    drafter = pair.drafter
    layer = {key: drafter.text[key] for key in _KEYS_OF_A_LAYER.split() if drafter.text.get(key) is not None}
    overrides = pair.config.target.hf_overrides
    for section in (overrides.get("text_config") or {}, overrides):
        layer |= {key: section[key] for key in _FOLLOWS_THE_TARGET if key in section}
    layer |= {"tie_word_embeddings": False, "bos_token_id": None, "eos_token_id": None}
    draft_tokens = drafter.setting("draft_vocab_size") or drafter.number("vocab_size")
    config = speculators_config(pair.target, layer, layers_read(pair), draft_tokens)
    config |= {switch: bool(drafter.setting(switch)) for switch in _SWITCHES}
    # vLLM's default for this one depends on the format.
    stated = drafter.setting("norm_before_residual")
    config["norm_before_residual"] = "speculators_config" in drafter.config if stated is None else stated
    return config
