"""What the memory figures of `foredraft plan` leave out, so that the plan can say so."""

from collections.abc import Mapping

from foredraft.cluster.config.section import human_number
from foredraft.cluster.config.speculation import NO_QUANTIZATION
from foredraft.cluster.placement.layers import uncounted_parts
from foredraft.cluster.placement.paging import Keeps
from foredraft.drafters.checkpoints.checkpoint import UnreadError
from foredraft.drafters.checkpoints.pair import Pair, context_of
from foredraft.drafters.methods import method_of
from foredraft.drafters.methods.mtp import MTP
from foredraft.engine.launch.cache_format import COUNTED_CACHE_DTYPES, cache_dtype
from foredraft.engine.launch.cache_layers import (
    drafter_cache_dtype,
    target_layers,
)
from foredraft.engine.launch.proposals import has_model
from foredraft.engine.launch.target_memory import UNSTATED_CONTEXT

# Options that change the weights or the cache in a way that is not counted here.
_UNCOUNTED_OPTIONS = (
    "cpu_offload_gb",
    "disable_sliding_window",
    "enable_eplb",
    "enable_lora",
    "hf_overrides",
    "kv_cache_dtype_skip_layers",
    "kv_transfer_config",
    "use_replayssm",
)
_UNCOUNTED_SIZES = ("decode_context_parallel_size", "prefill_context_parallel_size")


def uncounted_in_target(pair: Pair) -> list[str]:
    """Name the options and the parts of the models whose effect on memory `target_memory` leaves out."""
    options = pair.config.target.engine_args
    target = pair.target
    given = {key.partition(".")[0] for key, value in options.items() if value}
    parts = uncounted_parts(target.text)
    parts += [key for key in _UNCOUNTED_OPTIONS if key in given]
    parts += [key for key in _UNCOUNTED_SIZES if int(options.get(key, 1)) > 1]
    if "quantization" in given and not target.quantisation:
        parts.append("quantization")
    dtype = cache_dtype(options, target)
    if dtype not in COUNTED_CACHE_DTYPES:
        parts.append(f"kv_cache_dtype {dtype}")
    if has_model(pair) and not pair.is_remote:
        parts += uncounted_in_drafter(pair, options)
    draft_ranks = pair.config.speculation.options.get("draft_tensor_parallel_size")
    if not pair.is_remote and draft_ranks not in (None, pair.config.target.tensor_parallel_size):
        parts.append("speculation.draft_tensor_parallel_size")
    if not human_number(options.get("max_model_len")) and not _states_its_context(pair):
        is_linear = all(layer.keeps is Keeps.EVERY_TOKEN for layer in target_layers(pair, options))
        if not is_linear:
            parts.append(f"any context beyond {UNSTATED_CONTEXT:,} tokens")
    return list(dict.fromkeys(parts))


def uncounted_in_drafter(pair: Pair, options: Mapping[str, object]) -> list[str]:
    """The same for the drafter alone, in an engine with these options."""
    parts = []
    if pair.separate:
        parts += [f"the drafter's {part}" for part in uncounted_parts(pair.separate.text)]
    elif method_of(pair) is not MTP:
        parts.append("the layers of the built-in drafter")
    dtype = drafter_cache_dtype(pair, options)
    if dtype not in COUNTED_CACHE_DTYPES:
        parts.append(f"kv_cache_dtype {dtype}")
    is_quantised_at_the_start = pair.config.speculation.quantization not in (None, NO_QUANTIZATION)
    if is_quantised_at_the_start and not pair.drafter.quantisation:
        parts.append("speculation.quantization")
    return parts


def _states_its_context(pair: Pair) -> bool:
    try:
        context_of(pair.target)
    except UnreadError:
        return False
    return True
