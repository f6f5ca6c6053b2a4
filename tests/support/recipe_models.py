"""A stand-in for each checkpoint that a recipe names, so that the recipes can be reviewed with no network.

Each has a config.json and its tensors' names. The dimensions are typical of the model's family, and are not
copied from the hub. So the stand-ins find a mistake in a recipe, such as a drafter for another target or for
another method, and cannot find a change in a published checkpoint.
"""

from tests.support import published
from tests.support.published import decoder_of


def _with_decoder(config, **dimensions):
    return config | {"text_config": config["text_config"] | dimensions}


_GEMMA4_31B = {
    "architectures": ["Gemma4ForConditionalGeneration"],
    "model_type": "gemma4",
    "text_config": {
        "model_type": "gemma4_text",
        "vocab_size": 262_144,
        "hidden_size": 5376,
        "num_hidden_layers": 60,
        "num_attention_heads": 32,
        "num_key_value_heads": 16,
        "head_dim": 256,
        "sliding_window": 1024,
        "max_position_embeddings": 262_144,
    },
}
_GEMMA4_26B = _with_decoder(
    _GEMMA4_31B, hidden_size=2816, num_hidden_layers=30, num_attention_heads=16, num_key_value_heads=8
)
_QWEN3_5_27B = published.QWEN3_5_HYBRID
_QWEN3_5_122B = _with_decoder(
    _QWEN3_5_27B, hidden_size=3072, num_hidden_layers=48, num_attention_heads=32, num_key_value_heads=2
)
_QWEN3_6_35B = _with_decoder(
    _QWEN3_5_27B, hidden_size=2048, num_hidden_layers=40, num_attention_heads=16, num_key_value_heads=2
)
_KIMI_K2_5 = published.DEEPSEEK_V3 | {"vocab_size": 163_840, "num_nextn_predict_layers": 0}
_MINIMAX_M3 = published.QWEN3_MOE | {"vocab_size": 200_064, "hidden_size": 6144, "num_hidden_layers": 60}

TARGETS = {
    "google/gemma-4-26B-A4B-it": _GEMMA4_26B,
    "google/gemma-4-31B-it": _GEMMA4_31B,
    "Qwen/Qwen3-8B": published.QWEN3_8B,
    "Qwen/Qwen3.5-27B": _QWEN3_5_27B,
    "Qwen/Qwen3.5-122B-A10B": _QWEN3_5_122B,
    "Qwen/Qwen3.6-27B": _QWEN3_5_27B,
    "Qwen/Qwen3.6-35B-A3B": _QWEN3_6_35B,
    "moonshotai/Kimi-K2.5": _KIMI_K2_5,
    "MiniMaxAI/MiniMax-M3-MXFP8": _MINIMAX_M3,
}
# Each drafter's target and method.
DRAFTERS = {
    "google/gemma-4-26B-A4B-it-assistant": (_GEMMA4_26B, "gemma4_mtp"),
    "RedHatAI/gemma-4-26B-A4B-it-speculator.eagle3": (_GEMMA4_26B, "eagle3"),
    "z-lab/gemma-4-26B-A4B-it-DFlash": (_GEMMA4_26B, "dflash"),
    "google/gemma-4-31B-it-assistant": (_GEMMA4_31B, "gemma4_mtp"),
    "RedHatAI/gemma-4-31B-it-speculator.eagle3": (_GEMMA4_31B, "eagle3"),
    "z-lab/gemma-4-31B-it-DFlash": (_GEMMA4_31B, "dflash"),
    "RedHatAI/gemma-4-31B-it-speculator.dspark": (_GEMMA4_31B, "dspark"),
    "RedHatAI/Qwen3-8B-Thinking-speculator.eagle3": (published.QWEN3_8B, "eagle3"),
    "z-lab/Qwen3-8B-DFlash-b16": (published.QWEN3_8B, "dflash"),
    "deepseek-ai/dspark_qwen3_8b_block7": (published.QWEN3_8B, "dspark"),
    "z-lab/Qwen3.5-27B-DFlash": (_QWEN3_5_27B, "dflash"),
    "z-lab/Qwen3.5-122B-A10B-DFlash": (_QWEN3_5_122B, "dflash"),
    "z-lab/Qwen3.6-27B-DFlash": (_QWEN3_5_27B, "dflash"),
    "z-lab/Qwen3.6-35B-A3B-DFlash": (_QWEN3_6_35B, "dflash"),
    "lightseekorg/kimi-k2.5-eagle3-mla": (_KIMI_K2_5, "eagle3"),
    "z-lab/Kimi-K2.5-DFlash": (_KIMI_K2_5, "dflash"),
    "Inferact/MiniMax-M3-EAGLE3": (_MINIMAX_M3, "eagle3"),
}

_MODULES_OF_A_LAYER = (
    "self_attn.q_proj",
    "self_attn.k_proj",
    "self_attn.v_proj",
    "self_attn.o_proj",
    "mlp.gate_proj",
    "mlp.up_proj",
    "mlp.down_proj",
    "post_attention_layernorm",
)
_MODULES_OF_A_METHOD = {
    "gemma4_mtp": ("embed_tokens", "pre_projection", "post_projection"),
    "eagle3": ("d2t", "lm_head"),
    "dflash": (),
    "dspark": ("markov_head.markov_w1", "markov_head.markov_w2"),
}
_LAYERS_FUSED_BY_A_METHOD = {"eagle3": 3, "dflash": 5, "dspark": 5}


def save_all(folder):
    """Save each stand-in under its hub name. A pair that is opened from this folder finds them there."""
    for name, config in TARGETS.items():
        _save(folder / name, config, _target_shapes(config))
    for name, (target, method) in DRAFTERS.items():
        config = _assistant_for(target) if method == "gemma4_mtp" else published.drafter_for(target, method)
        _save(folder / name, config, _drafter_shapes(config, method))


def _save(folder, config, shapes):
    published.save(config, folder)
    published.write_zeros(folder / "model.safetensors", shapes)


def _assistant_for(target):
    return _with_decoder(target, hidden_size=1024, num_hidden_layers=4) | {
        "architectures": ["Gemma4AssistantForCausalLM"],
        "model_type": "gemma4_assistant",
        "backbone_hidden_size": decoder_of(target)["hidden_size"],
    }


def _target_shapes(config):
    decoder = decoder_of(config)
    modules = ["model.embed_tokens", "model.norm", "lm_head"]
    modules += _layer_modules("model.layers", decoder["num_hidden_layers"])
    modules += _layer_modules("mtp.layers", decoder.get("mtp_num_hidden_layers", 0))
    return _placeholders(modules)


def _drafter_shapes(config, method):
    decoder = decoder_of(config)
    modules = ["norm", *_MODULES_OF_A_METHOD[method]]
    modules += _layer_modules("layers", decoder["num_hidden_layers"])
    shapes = _placeholders(modules)
    if method in _LAYERS_FUSED_BY_A_METHOD:  # the one shape that the review reads
        width = decoder["hidden_size"]
        shapes["fc.weight"] = [width, _LAYERS_FUSED_BY_A_METHOD[method] * width]
    return shapes


def _layer_modules(prefix, count):
    return [f"{prefix}.{index}.{module}" for index in range(count) for module in _MODULES_OF_A_LAYER]


def _placeholders(modules):
    return {f"{module}.weight": [1] for module in modules}
