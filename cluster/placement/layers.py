"""What each layer of a model keeps in the KV cache, read from the decoder's part of its `config.json`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from foredraft.cluster.placement.paging import CachedLayer, Keeps

Decoder = Mapping[str, Any]  # each architecture has keys and types of its own there

FULL = "full_attention"
SLIDING = "sliding_attention"
_CHUNKED = "chunked_attention"
_INDEXED = "minimax_m3_sparse"  # full attention, with one more key for each token to choose blocks by
_RECURRENT = "linear_attention"
_BOTH = "hybrid"  # attention and a recurrent state, side by side
_UNCACHED = "mlp"
_KNOWN_TYPES = (FULL, SLIDING, _CHUNKED, _INDEXED, _RECURRENT, _BOTH, _UNCACHED)
_OTHER_NAMES = {"attention": FULL, "mamba": _RECURRENT, "moe": _UNCACHED}
_NEMOTRON_LETTERS = {"*": FULL, "M": _RECURRENT, "-": _UNCACHED, "E": _UNCACHED}

# For a model that lists no `layer_types`: every so many layers one has full attention, and the rest this.
_PATTERNS = {
    "cohere2": (4, SLIDING),
    "gemma2": (2, SLIDING),
    "gemma3_text": (6, SLIDING),
    "gemma4_text": (6, SLIDING),
    "gpt_oss": (2, SLIDING),
    "llama4_text": (4, _CHUNKED),
    "qwen3_5_moe_text": (4, _RECURRENT),
    "qwen3_5_text": (4, _RECURRENT),
    "qwen3_next": (4, _RECURRENT),
}
_PERIOD_KEYS = ("sliding_window_pattern", "full_attention_interval", "no_rope_layer_interval")
_WINDOWED_THROUGHOUT = ("mistral", "mixtral", "phi3", "phimoe", "starcoder2")
_GATED_DELTA_MODELS = ("qwen3_5", "qwen3_next")
_MAMBA2_MODELS = ("falcon_h1", "granitemoehybrid", "nemotron_h")
# Keys that tell of a cache that is not counted here.
_UNCOUNTED_KEYS = (
    "attn_type_list",
    "compress_ratios",
    "cross_attention_layers",
    "full_attn_idxs",
    "hybrid_layer_pattern",
    "index_topk",
    "layer_group_size",
    "linear_attn_config",
    "swa_head_dim",
    "swa_num_key_value_heads",
)
_GEMMA4_GLOBAL_HEAD_SIZE = 512  # unless its config says otherwise
_SCALE_BYTES = 4


@dataclass(frozen=True)
class CacheFormat:
    """How one rank stores a model's cache. Each size is that of one number."""

    ranks: int = 1  # of tensor parallelism
    kv_bytes: int = 2
    has_scales: bool = False  # one for each key and each value
    index_bytes: int = 2
    convolution_bytes: int = 2
    state_bytes: int = 2
    slots: int = 0  # of a proposal. A convolution keeps its inputs for each.


def cached_layers(decoder: Decoder, types: list[str], stored: CacheFormat) -> list[CachedLayer]:
    """Return the use of the cache by layers of these types. An unknown type counts as full attention."""
    own_count = len(types) - (decoder.get("num_kv_shared_layers") or 0)  # the last read others' caches
    state_bytes = _state_bytes(decoder, stored)
    layers = []
    for index, kind in enumerate(types[:own_count]):
        is_recurrent = kind == _RECURRENT and state_bytes > 0
        if kind != _UNCACHED and not is_recurrent:
            layers.append(_attention_layer(decoder, index, kind, stored))
        if is_recurrent or (kind == _BOTH and state_bytes):
            layers.append(CachedLayer(Keeps.STATE, state_bytes, index))
        if kind == _INDEXED:
            layers.append(CachedLayer(Keeps.EVERY_TOKEN, _index_size(decoder) * stored.index_bytes, index))
    return layers


def layer_types(decoder: Decoder) -> list[str]:
    """Return the type of each layer, which Transformers works out for a model that does not list them."""
    count = decoder["num_hidden_layers"]
    model_type = decoder.get("model_type", "")
    listed = decoder.get("layer_types") or decoder.get("layers_block_type")
    sparse_layers = (decoder.get("sparse_attention_config") or {}).get("sparse_attention_freq")
    if model_type == "falcon_h1":
        return [_BOTH] * count
    if listed:
        return [_OTHER_NAMES.get(kind, kind) for kind in listed[:count]]
    if model_type == "nemotron_h":
        return [_NEMOTRON_LETTERS.get(letter, letter) for letter in decoder["hybrid_override_pattern"]]
    if sparse_layers:
        return [_INDEXED if is_sparse else FULL for is_sparse in sparse_layers[:count]]
    if model_type == "llama4_text" and decoder.get("no_rope_layers"):
        return [_CHUNKED if has_rope else FULL for has_rope in decoder["no_rope_layers"][:count]]
    if model_type in _PATTERNS:
        usual_period, other_type = _PATTERNS[model_type]
        period = next((decoder[key] for key in _PERIOD_KEYS if decoder.get(key)), usual_period)
        return [other_type if (index + 1) % period else FULL for index in range(count)]
    if model_type in _WINDOWED_THROUGHOUT and decoder.get("sliding_window"):
        return [SLIDING] * count
    return [FULL] * count


def uncounted_parts(decoder: Decoder) -> list[str]:
    """Name whatever in the model's configuration shapes its cache in a way that is not counted here."""
    types = layer_types(decoder)
    has_states = _state_bytes(decoder, CacheFormat()) > 0
    unknown_types = set(types).difference(_KNOWN_TYPES)
    if not has_states:
        unknown_types |= {_RECURRENT, _BOTH}.intersection(types)
    unknown_types |= {kind for kind in (SLIDING, _CHUNKED) if kind in types and not _span(decoder, kind)}
    parts = [f"{kind} layers" for kind in sorted(unknown_types)]
    parts += [key for key in _UNCOUNTED_KEYS if decoder.get(key)]
    if not parts and not has_states and any(key.startswith(("mamba_", "ssm_")) for key in decoder):
        parts.append("Mamba layers")
    has_window = decoder.get("sliding_window") and decoder.get("use_sliding_window", True)
    if has_window and set(types) == {FULL} and not decoder.get("layer_types"):
        parts.append("sliding_window")
    return parts


def head_sizes(decoder: Decoder) -> set[int]:
    """Return the sizes of the model's attention heads."""
    types = layer_types(decoder)
    return {_head_size(_of_layer(decoder, index, kind)) for index, kind in enumerate(types)}


def kv_heads(decoder: Decoder) -> int:
    """Return how many heads of keys and values a layer has."""
    return int(decoder.get("num_key_value_heads") or decoder["num_attention_heads"])


def _attention_layer(decoder: Decoder, index: int, kind: str, stored: CacheFormat) -> CachedLayer:
    layer = _of_layer(decoder, index, kind)
    latent_rank = layer.get("kv_lora_rank")
    if latent_rank:  # one vector for each token, which every rank keeps whole
        token_bytes = (latent_rank + layer.get("qk_rope_head_dim", 0)) * stored.kv_bytes
        return CachedLayer(Keeps.EVERY_TOKEN, token_bytes, index, is_latent=True)

    key_size = _head_size(layer)
    head_bytes = (key_size + (layer.get("v_head_dim") or key_size)) * stored.kv_bytes
    if stored.has_scales:
        head_bytes += 2 * _SCALE_BYTES
    token_bytes = max(kv_heads(layer) // stored.ranks, 1) * head_bytes  # ranks may have copies of one head
    span = _span(layer, kind)
    if not span:
        return CachedLayer(Keeps.EVERY_TOKEN, token_bytes, index)
    return CachedLayer(Keeps.WINDOW if kind == SLIDING else Keeps.CHUNK, token_bytes, index, span)


def _of_layer(decoder: Decoder, index: int, kind: str) -> Decoder:
    """Return the configuration with what differs in this layer, such as the heads of Gemma 4's full ones."""
    if "per_layer_config" in decoder:
        by_index = {int(key): value for key, value in (decoder["per_layer_config"] or {}).items()}
        return {**decoder, **by_index.get(index, {})}
    if kind != FULL or not decoder.get("model_type", "").startswith("gemma4"):
        return decoder
    layer = {**decoder, "head_dim": decoder.get("global_head_dim", _GEMMA4_GLOBAL_HEAD_SIZE)}
    if decoder.get("attention_k_eq_v") and decoder.get("num_global_key_value_heads"):
        layer["num_key_value_heads"] = decoder["num_global_key_value_heads"]
    return layer


def _head_size(decoder: Decoder) -> int:
    return int(decoder.get("head_dim") or decoder["hidden_size"] // decoder["num_attention_heads"])


def _index_size(decoder: Decoder) -> int:
    nested = decoder.get("sparse_attention_config") or {}
    return int(nested.get("sparse_index_dim") or decoder.get("index_head_dim", 128))


def _span(decoder: Decoder, kind: str) -> int:
    """Return the tokens of such a layer's window or chunk, or 0 if it has none."""
    if kind == SLIDING:
        return decoder.get("sliding_window") or 0
    if kind == _CHUNKED:
        return decoder.get("attention_chunk_size") or 0
    return 0


def _state_bytes(decoder: Decoder, stored: CacheFormat) -> int:
    """Return one recurrent layer's state on one rank, or 0 if the model has none of a known kind.

    It is a matrix for each head, and the latest inputs of a convolution. The defaults are Transformers'.
    """
    model_type = decoder.get("model_type", "")
    if model_type.startswith(_GATED_DELTA_MODELS):
        key_size = decoder.get("linear_key_head_dim", 128)
        value_width = decoder["linear_num_value_heads"] * decoder.get("linear_value_head_dim", 128)
        matrices = value_width * key_size
        channels = value_width + 2 * decoder["linear_num_key_heads"] * key_size
        kernel = decoder.get("linear_conv_kernel_dim", 4)
    elif model_type in _MAMBA2_MODELS:
        state_size = decoder.get("mamba_d_state") or decoder["ssm_state_size"]
        groups = decoder.get("mamba_n_groups") or decoder.get("n_groups", 1)
        if groups % stored.ranks:  # then each rank has a copy of one
            groups = stored.ranks
        width = _mamba_width(decoder)
        matrices = width * state_size
        channels = width + 2 * groups * state_size
        kernel = decoder.get("mamba_d_conv") or decoder.get("conv_kernel", 4)
    else:
        return 0
    inputs = channels * (kernel - 1 + stored.slots)
    return int(matrices * stored.state_bytes + inputs * stored.convolution_bytes) // stored.ranks


def _mamba_width(decoder: Decoder) -> int:
    if "mamba_num_heads" in decoder:
        return int(decoder["mamba_num_heads"] * decoder["mamba_head_dim"])
    return int(decoder.get("mamba_d_ssm") or decoder.get("mamba_expand", 2) * decoder["hidden_size"])
