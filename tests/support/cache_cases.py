"""A target of each layout of KV cache, with the options that change it. The dimensions are made up."""

from dataclasses import dataclass, field

from tests.support import published

GIB = 1 << 30

DENSE = published.QWEN3_8B | {"num_hidden_layers": 7}
MOE = published.QWEN3_MOE | {"num_hidden_layers": 4}
MISTRAL = DENSE | {"architectures": ["MistralForCausalLM"], "model_type": "mistral", "sliding_window": 4096}
GEMMA3 = DENSE | {
    "architectures": ["Gemma3ForCausalLM"],
    "model_type": "gemma3_text",
    "num_hidden_layers": 14,
    "sliding_window": 1024,
    "sliding_window_pattern": 6,
    "tie_word_embeddings": True,
}
GEMMA4 = {
    "architectures": ["Gemma4ForCausalLM"],
    "model_type": "gemma4_text",
    "dtype": "bfloat16",
    "vocab_size": 262_144,
    "hidden_size": 5376,
    "hidden_size_per_layer_input": 0,
    "num_hidden_layers": 12,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "head_dim": 256,
    "global_head_dim": 512,
    "num_global_key_value_heads": 4,
    "attention_k_eq_v": True,
    "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 2,
    "sliding_window": 1024,
    "max_position_embeddings": 49_152,
}
GEMMA4_SHARING = GEMMA4 | {
    "num_hidden_layers": 18,
    "layer_types": GEMMA4["layer_types"][:6] * 3,
    "num_kv_shared_layers": 5,
    "attention_k_eq_v": False,
}
LLAMA4 = DENSE | {
    "architectures": ["Llama4ForCausalLM"],
    "model_type": "llama4_text",
    "num_hidden_layers": 8,
    "attention_chunk_size": 2048,
    "max_position_embeddings": 131_072,
}
DEEPSEEK = published.DEEPSEEK_V3 | {"num_hidden_layers": 5, "qk_rope_head_dim": 64}
GPT_OSS = DENSE | {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "num_hidden_layers": 4,
    "head_dim": 64,
    "sliding_window": 128,
    "num_local_experts": 8,
}
MINIMAX_M3 = {
    "architectures": ["MiniMaxM3SparseForCausalLM"],
    "model_type": "minimax_m3_vl_text",
    "dtype": "bfloat16",
    "vocab_size": 200_064,
    "hidden_size": 6144,
    "num_hidden_layers": 4,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 131_072,
    "layer_types": ["full_attention"] + ["minimax_m3_sparse"] * 3,
    "index_head_dim": 128,
}
LINEAR = {
    "num_hidden_layers": 8,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 16,
}
QWEN3_5 = published.QWEN3_5_HYBRID | {
    "text_config": published.QWEN3_5_HYBRID["text_config"]
    | LINEAR
    | {"layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 2, "mamba_ssm_dtype": "float32"}
}
QWEN3_NEXT = (
    MOE
    | LINEAR
    | {
        "architectures": ["Qwen3NextForCausalLM"],
        "model_type": "qwen3_next",
        "linear_num_value_heads": 32,
        "full_attention_interval": 4,
    }
)
FALCON_H1 = published.MAMBA_HYBRID | {"num_hidden_layers": 3, "mamba_n_groups": 2, "mamba_d_conv": 4}
GRANITE = DENSE | {
    "architectures": ["GraniteMoeHybridForCausalLM"],
    "model_type": "granitemoehybrid",
    "layer_types": ["mamba"] * 3 + ["attention"] + ["mamba"] * 3,
    "mamba_n_heads": 128,
    "mamba_d_head": 64,
    "mamba_d_state": 128,
    "mamba_n_groups": 1,
    "mamba_d_conv": 4,
}
NEMOTRON_H = DENSE | {
    "architectures": ["NemotronHForCausalLM"],
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "M-M*-M-",
    "mamba_num_heads": 128,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 8,
    "conv_kernel": 4,
}
_FP8_SCHEME = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False, "symmetric": True}
DECLARES_FP8 = DENSE | {
    "quantization_config": {
        "quant_method": "compressed-tensors",
        "format": "dense",
        "config_groups": {},
        "kv_cache_scheme": _FP8_SCHEME,
    }
}


# The size of the cache is fixed, so that vLLM and the plan divide the same bytes.
_EVERY_CASE = {"language_model_only": True, "skip_tokenizer_init": True, "kv_cache_memory_bytes": 12 * GIB}


@dataclass(frozen=True)
class Case:
    target: dict
    engine_args: dict = field(default_factory=dict)
    ranks: int = 1
    method: str = "none"
    speculation: dict = field(default_factory=dict)
    drafter: dict = field(default_factory=dict)  # what differs from `published.drafter_for`
    env: dict = field(default_factory=dict)

    def arguments(self, folder):
        """Save the checkpoints, and return the config's `args`."""
        speculation = {"method": self.method, **self.speculation}
        drafter = published.drafter_for(self.target, self.method)
        if drafter:
            speculation["model"] = published.save(drafter | self.drafter, folder / "drafter", GIB)
        engine_args = _EVERY_CASE | self.engine_args
        return {
            "model": published.save(self.target, folder / "target", 16 * GIB),
            "hardware": "mi300x",
            "speculation": speculation,
            "target": {"tensor_parallel_size": self.ranks, "engine_args": engine_args, "env": self.env},
        }


FP8 = {"kv_cache_dtype": "fp8"}
THREE = {"num_speculative_tokens": 3}
WINDOWED_DRAFTER = {
    "layer_types": ["sliding_attention"] * 4 + ["full_attention"],
    "use_sliding_window": True,
    "sliding_window": 2048,
}

CASES = {
    "dense": Case(DENSE),
    "a context of no whole blocks": Case(DENSE, {"max_model_len": 1000}),
    "fp8": Case(DENSE, FP8, ranks=2),
    "a scale for each token and head": Case(DENSE, {"kv_cache_dtype": "int8_per_token_head"}),
    "fp8 from the checkpoint": Case(DECLARES_FP8),
    "16 bits against the checkpoint": Case(DECLARES_FP8, {"kv_cache_dtype": "bfloat16"}),
    "float32": Case(DENSE, {"dtype": "float32"}),
    "fewer heads than ranks": Case(MOE, ranks=8),
    "every layer windowed": Case(MISTRAL),
    "a window that is switched off": Case(DENSE | {"sliding_window": 4096, "use_sliding_window": False}),
    "gemma 3": Case(GEMMA3),
    "gemma 3 without async scheduling": Case(GEMMA3, {"async_scheduling": False, "block_size": 32}),
    "gemma 4": Case(GEMMA4, {"max_num_batched_tokens": 4096}, ranks=2),
    "gemma 4 on 8 ranks": Case(GEMMA4, FP8, ranks=8),
    "gemma 4 with shared layers": Case(GEMMA4_SHARING),
    "gemma 4 without the hybrid manager": Case(GEMMA4, {"disable_hybrid_kv_cache_manager": True}),
    "gemma 4 with eagle3": Case(GEMMA4, method="eagle3"),
    "gemma 4 with a windowed dflash": Case(GEMMA4, method="dflash", drafter=WINDOWED_DRAFTER),
    "gemma 4 with as long a context as fits": Case(
        GEMMA4, {"max_model_len": -1, "kv_cache_memory_bytes": 6 * GIB}
    ),
    "a number of blocks": Case(DENSE, {"num_gpu_blocks_override": 5000}),
    "every layer windowed, with eagle3": Case(MISTRAL, method="eagle3"),
    "triton attention": Case(QWEN3_5, {"attention_backend": "triton_attn"}, ranks=2),
    "chunked": Case(LLAMA4),
    "latent": Case(DEEPSEEK, ranks=4),
    "latent in fp8 with mtp": Case(DEEPSEEK, FP8, ranks=8, method="mtp"),
    "latent with a windowed dflash": Case(DEEPSEEK, ranks=4, method="dflash", drafter=WINDOWED_DRAFTER),
    "minimax with an index": Case(
        MINIMAX_M3, {"block_size": 128, "attention_config.indexer_kv_dtype": "fp8"}, ranks=8
    ),
    "attention sinks": Case(GPT_OSS),
    "latent with a wider windowed dflash": Case(DEEPSEEK, ranks=2, method="dflash", drafter=WINDOWED_DRAFTER),
    "qwen3.5": Case(QWEN3_5, ranks=2),
    "qwen3.5 with mtp": Case(QWEN3_5, FP8, ranks=2, method="mtp", speculation=THREE),
    "qwen3.5 with dflash": Case(QWEN3_5, method="dflash"),
    "qwen3.5 with a windowed dflash": Case(QWEN3_5, ranks=4, method="dflash", drafter=WINDOWED_DRAFTER),
    "qwen3.5 without prefix caching": Case(QWEN3_5, {"enable_prefix_caching": False}, method="suffix"),
    "qwen3-next": Case(QWEN3_NEXT, ranks=2),
    "falcon-h1": Case(FALCON_H1, method="ngram", speculation=THREE),
    "granite": Case(GRANITE, ranks=2),
    "nemotron-h": Case(NEMOTRON_H, ranks=2),
    "a draft model": Case(DENSE, ranks=2, method="draft_model", drafter={"num_hidden_layers": 3}),
    "a drafter's own cache type": Case(DENSE, method="eagle3", speculation=FP8),
    "dspark": Case(DENSE, method="dspark", drafter=WINDOWED_DRAFTER),
    "three stages": Case(DENSE, {"pipeline_parallel_size": 3}),
    "stages of windowed layers": Case(GEMMA3, {"pipeline_parallel_size": 2}, ranks=2),
    "stages of recurrent layers": Case(QWEN3_5, {"pipeline_parallel_size": 2}),
    "stages with a drafter": Case(DENSE, {"pipeline_parallel_size": 2}, method="eagle3"),
    "stages that the operator cuts": Case(
        DENSE, {"pipeline_parallel_size": 2}, env={"VLLM_PP_LAYER_PARTITION": "5,2"}
    ),
    "data parallel": Case(DENSE, {"data_parallel_size": 2}, ranks=2),
    "data parallel experts": Case(MOE, {"data_parallel_size": 4}, ranks=2),
}
