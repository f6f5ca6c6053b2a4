"""The number formats that vLLM will choose for a model's weights and its cache. Nothing here imports vLLM."""

from collections.abc import Mapping

from foredraft.cluster.config.section import from_text
from foredraft.cluster.placement.layers import CacheFormat
from foredraft.drafters.checkpoints.checkpoint import Checkpoint

_FLOAT_BYTES = {"float32": 4, "float": 4, "float16": 2, "bfloat16": 2}
_WITH_SCALES = ("int8_per_token_head", "fp8_per_token_head")
_EIGHT_BITS = ("fp8", "fp8_e4m3", "fp8_e5m2", "fp8_inc", *_WITH_SCALES)
COUNTED_CACHE_DTYPES = ("auto", "float16", "bfloat16", *_EIGHT_BITS)


def float_bytes(options: Mapping[str, object]) -> int:
    """The size of a weight that is not quantised. On a GPU, `auto` halves a float32 checkpoint."""
    return _FLOAT_BYTES.get(str(options.get("dtype")), 2)


def cache_dtype(options: Mapping[str, object], checkpoint: Checkpoint) -> str:
    """The engine's `kv_cache_dtype`. Under `auto`, a quantised checkpoint may declare one."""
    asked = str(options.get("kv_cache_dtype") or "auto")
    if asked != "auto":
        return asked
    quantisation = checkpoint.quantisation
    for section in (quantisation.get("quantization") or {}, quantisation):
        declared = section.get("kv_cache_scheme") or section.get("kv_cache_quant_algo")
        if isinstance(declared, Mapping):
            return "nvfp4" if declared.get("num_bits") == 4 else "fp8"
        if declared:
            return str(declared).lower()
    return "auto"


def cache_format(
    options: Mapping[str, object], checkpoint: Checkpoint, dtype: str, ranks: int, slots: int
) -> CacheFormat:
    """How an engine with these options stores a model's cache. An unknown `dtype` counts as `auto`."""
    model_bytes = float_bytes(options)
    convolution_bytes = _FLOAT_BYTES.get(str(options.get("mamba_cache_dtype")), model_bytes)
    return CacheFormat(
        ranks=ranks,
        kv_bytes=1 if dtype in _EIGHT_BITS else _FLOAT_BYTES.get(dtype, model_bytes),
        has_scales=dtype in _WITH_SCALES,
        index_bytes=1 if attention_option(options, "indexer_kv_dtype") in _EIGHT_BITS else 2,
        convolution_bytes=convolution_bytes,
        state_bytes=_FLOAT_BYTES.get(_state_dtype(options, checkpoint), convolution_bytes),
        slots=slots,
    )


def attention_option(options: Mapping[str, object], key: str) -> object:
    """One key of `attention_config`, whether that is one mapping or dotted keys."""
    section = from_text(options.get("attention_config"))
    nested = section.get(key) if isinstance(section, Mapping) else None  # `foredraft check` judges the rest
    return options.get(f"attention_config.{key}") or nested


def _state_dtype(options: Mapping[str, object], checkpoint: Checkpoint) -> str:
    asked = str(options.get("mamba_ssm_cache_dtype") or "auto")
    model_type = str(checkpoint.text.get("model_type"))
    if asked == "auto" and model_type.startswith("qwen3_5"):
        return str(checkpoint.text.get("mamba_ssm_dtype", "auto"))
    if asked == "auto" and model_type == "nemotron_h":
        return str(checkpoint.text.get("mamba_ssm_cache_dtype", "float32"))
    return asked
