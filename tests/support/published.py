"""Stand-ins for large targets and their drafters: config.json files, and safetensors files without values.

The dimensions follow Qwen3-8B, Qwen3-0.6B, Qwen3-235B-A22B, Qwen3.5-27B, DeepSeek-V3 and MiMo-7B. Each
drafter is sized for its target as the published ones are.
"""

import json
import math
from pathlib import Path

CHECKPOINTS = Path(__file__).parents[1] / "checkpoints"  # as in models.py, which imports PyTorch

_BF16_BYTES = 2

QWEN3_8B = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "vocab_size": 151_936,
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
    "rope_theta": 1_000_000,
    "rms_norm_eps": 1e-6,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
}
QWEN3_SMALL = QWEN3_8B | {
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
}
QWEN3_MOE = QWEN3_8B | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_hidden_layers": 94,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1536,
}
QWEN3_5_HYBRID = {
    "architectures": ["Qwen3_5ForConditionalGeneration"],
    "model_type": "qwen3_5",
    "dtype": "bfloat16",
    "text_config": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248_320,
        "hidden_size": 5120,
        "intermediate_size": 17_408,
        "num_hidden_layers": 64,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "layer_types": ["linear_attention", "linear_attention", "linear_attention", "full_attention"] * 16,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 48,
        "max_position_embeddings": 262_144,
        "mtp_num_hidden_layers": 1,
    },
}
DEEPSEEK_V3 = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "dtype": "bfloat16",
    "vocab_size": 129_280,
    "hidden_size": 7168,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "n_routed_experts": 256,
    "kv_lora_rank": 512,
    "max_position_embeddings": 163_840,
    "num_nextn_predict_layers": 1,
}
MIMO_7B = QWEN3_8B | {
    "architectures": ["MiMoForCausalLM"],
    "model_type": "qwen2",
    "vocab_size": 151_680,
    "intermediate_size": 11_008,
    "num_nextn_predict_layers": 1,
}
MAMBA_HYBRID = QWEN3_8B | {
    "architectures": ["FalconH1ForCausalLM"],
    "model_type": "falcon_h1",
    "mamba_d_ssm": 4096,
    "mamba_n_heads": 32,
    "mamba_d_head": 128,
    "mamba_d_state": 256,
}

# A target of each kind, and one of each kind that has an MTP head.
TARGETS = {"dense": QWEN3_8B, "mixture of experts": QWEN3_MOE, "hybrid": QWEN3_5_HYBRID}
WITH_MTP_HEAD = {"dense": MIMO_7B, "mixture of experts": DEEPSEEK_V3, "hybrid": QWEN3_5_HYBRID}


def decoder_of(config):
    return config.get("text_config", config)


def drafter_for(target, method):
    """Return the config.json of a drafter for this target, or None if the method has no checkpoint."""
    decoder = decoder_of(target)
    same_tokens = {key: decoder[key] for key in ("vocab_size", "max_position_embeddings")}
    head = QWEN3_8B | same_tokens | {"hidden_size": decoder["hidden_size"]}
    one_layer = head | {"model_type": "llama", "num_hidden_layers": 1}
    five_layers = head | {"num_hidden_layers": 5}
    # Five layers, spread from the second to the third from last: 1, 9, 17, 25 and 33 of 36.
    layer_span = decoder["num_hidden_layers"] - 4
    block = {"mask_token_id": 151_669, "target_layer_ids": [1 + step * layer_span // 4 for step in range(5)]}

    match method:
        case "draft_model":
            return QWEN3_SMALL | same_tokens
        case "eagle":
            return one_layer | {"architectures": ["LlamaForCausalLM"]}
        case "eagle3":
            return one_layer | {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": 32_000}
        case "dflash":
            own = {"architectures": ["DFlashDraftModel"], "block_size": 16, "dflash_config": block}
            return five_layers | own
        case "dspark":
            own = {"architectures": ["Qwen3DSparkModel"], "block_size": 7, "markov_rank": 256}
            return five_layers | own | block
    return None


def write_zeros(path, shapes):
    """Write a valid safetensors file with a bfloat16 tensor of zeros for each name in `shapes`.

    The file is sparse, so only its header takes room on the disk, however large the tensors are.
    """
    header = {}
    data_bytes = 0
    for name, shape in shapes.items():
        end = data_bytes + math.prod(shape) * _BF16_BYTES
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [data_bytes, end]}
        data_bytes = end

    encoded = json.dumps(header).encode()
    with Path(path).open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little"))
        file.write(encoded)
        file.truncate(file.tell() + data_bytes)


def save(config, folder, weight_bytes=0):
    """Write a config.json, and with `weight_bytes` one placeholder tensor of that size. Return the folder."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(config))
    if weight_bytes:
        write_zeros(Path(folder, "model.safetensors"), {"weights": [weight_bytes // _BF16_BYTES]})
    return str(folder)


def pair_arguments(folder, kind, method, **speculation):
    """Save a target of this kind and its drafter, and return the `model` and `speculation` keys for them."""
    if method == "gemma4_mtp":  # the trained pair has Gemma 4's own layout
        speculation["model"] = str(CHECKPOINTS / "gemma4_assistant")
        return {"model": str(CHECKPOINTS / "gemma4"), "speculation": {"method": method, **speculation}}

    target = WITH_MTP_HEAD[kind] if method == "mtp" else TARGETS[kind]
    pair_folder = Path(folder, f"{kind}-{method}".replace(" ", "-"))
    drafter = drafter_for(target, method)
    if drafter:
        speculation["model"] = save(drafter, pair_folder / "drafter")
    return {"model": save(target, pair_folder / "target"), "speculation": {"method": method, **speculation}}
