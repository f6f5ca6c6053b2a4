"""The layers that will share an engine's KV cache, and the size of its blocks. Nothing here imports vLLM."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from foredraft.cluster.config.section import human_number
from foredraft.cluster.placement.layers import FULL, SLIDING, Decoder, cached_layers, head_sizes, layer_types
from foredraft.cluster.placement.paging import CachedLayer, Keeps
from foredraft.drafters.checkpoints.checkpoint import Checkpoint
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.methods import longest_proposal, method_of
from foredraft.drafters.methods.gemma4_mtp import GEMMA4_MTP
from foredraft.drafters.methods.mtp import MTP, module_count
from foredraft.engine.launch.cache_format import attention_option, cache_dtype, cache_format
from foredraft.engine.launch.proposals import has_model

_DEFAULT_BLOCK_TOKENS = 64
# ROCm's default attention backend prefers smaller blocks, but takes only some models.
_ROCM_BLOCK_TOKENS = 16
_ROCM_BACKENDS = ("NONE", "AUTO", "ROCM_ATTN", "ROCM_AITER_FA")
_ROCM_HEAD_SIZES = {32, 64, 80, 96, 128, 160, 192, 224, 256}
_GATED_DELTA_CHUNK_TOKENS = 64  # such a layer's state can be cached only at a multiple of this


def target_layers(pair: Pair, options: Mapping[str, object]) -> list[CachedLayer]:
    """The layers of the target itself, on one of its ranks."""
    target = pair.target
    ranks = pair.config.target.tensor_parallel_size
    stored = cache_format(options, target, cache_dtype(options, target), ranks, longest_proposal(pair))
    return cached_layers(target.text, layer_types(target.text), stored)


def drafter_cache_dtype(pair: Pair, options: Mapping[str, object]) -> str:
    """The drafter's `kv_cache_dtype`, in an engine with these options."""
    own = pair.config.speculation.options.get("kv_cache_dtype")
    if own:
        return str(own)
    # A Drafter replica hides the target's quantisation from a drafter that has a checkpoint of its own.
    return cache_dtype(options, pair.drafter if pair.is_remote else pair.target)


def drafter_layers(pair: Pair, options: Mapping[str, object], ranks: int) -> list[CachedLayer]:
    """The layers of the drafter, on one of `ranks` of the engine that runs it."""
    method = method_of(pair)
    if not has_model(pair) or method is GEMMA4_MTP:  # which reads the target's cache
        return []
    drafter = pair.drafter
    decoder: Decoder = drafter.text
    if method is MTP or pair.separate is None:
        types = [FULL] * min(max(module_count(drafter), 1), longest_proposal(pair))
    else:
        types = layer_types(decoder)
    if method.drafts_a_block:
        window = drafter.setting("swa_window_size", "sliding_window")
        decoder = {**decoder, "sliding_window": window}
        if drafter.setting("use_swa") and SLIDING not in types:
            types = [SLIDING] * len(types)
    if not pair.is_remote and set(layer_types(pair.target.text)) == {SLIDING} and SLIDING not in types:
        # vLLM makes such a target's window that of its whole engine.
        decoder = {**decoder, "sliding_window": pair.target.text.get("sliding_window")}
        types = [SLIDING] * len(types)

    stored = cache_format(options, drafter, drafter_cache_dtype(pair, options), ranks, longest_proposal(pair))
    layers = []
    for layer in cached_layers(decoder, types, stored):
        is_draft_window = method.drafts_a_block and layer.keeps is Keeps.WINDOW
        keeps = Keeps.DRAFT_WINDOW if is_draft_window else layer.keeps
        layers.append(replace(layer, keeps=keeps, is_draft=True))
    return layers


def block_tokens(
    pair: Pair, model: Checkpoint, options: Mapping[str, object], layers: Sequence[CachedLayer]
) -> int:
    """The tokens of a block, in an engine that loads `model` and has these options and layers."""
    tokens = human_number(options.get("block_size")) or _preferred_block_tokens(pair, model, options, layers)
    states = [layer.bytes for layer in layers if layer.keeps is Keeps.STATE]
    attention = [layer for layer in layers if layer.keeps is not Keeps.STATE]
    if not states or not attention:
        return tokens

    # vLLM lengthens the blocks until a page of attention can hold a state.
    token_bytes = attention[0].bytes
    if attention[-1].bytes > token_bytes:  # a drafter's
        token_bytes = math.lcm(token_bytes, attention[-1].bytes)
    if "linear_num_key_heads" in model.text and options.get("enable_prefix_caching") is not False:
        tokens = math.lcm(tokens, _GATED_DELTA_CHUNK_TOKENS)
    return tokens * math.ceil(max(states) / (tokens * token_bytes))


def _preferred_block_tokens(
    pair: Pair, model: Checkpoint, options: Mapping[str, object], layers: Sequence[CachedLayer]
) -> int:
    """The block size that the attention backends on an Instinct GPU agree on."""
    decoder = model.text
    backends = [options.get("attention_backend") or attention_option(options, "backend")]
    if any(layer.is_draft for layer in layers):
        backends.append(pair.config.speculation.options.get("attention_backend"))
    uses_rocm_attention = (
        all(str(backend).upper() in _ROCM_BACKENDS for backend in backends)
        and not any(layer.is_latent for layer in layers)
        and head_sizes(decoder) <= _ROCM_HEAD_SIZES
        and decoder.get("model_type") != "gpt_oss"  # which has attention sinks
        and not cache_dtype(options, model).endswith("per_token_head")
    )
    return _ROCM_BLOCK_TOKENS if uses_rocm_attention else _DEFAULT_BLOCK_TOKENS
