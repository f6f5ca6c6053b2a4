"""How a Drafter replica divides its share of a GPU. `foredraft plan` and the replica both ask here."""

import contextlib

from foredraft.cluster.config.section import human_number
from foredraft.cluster.errors import DeployError
from foredraft.cluster.placement.memory import DraftPass, MemorySplit, cache_room
from foredraft.cluster.placement.paging import PagedCache, Stepping, keeping_every_token
from foredraft.drafters.checkpoints.checkpoint import PICKLE, UnreadError
from foredraft.drafters.checkpoints.drafter_config import stated_layers
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.checkpoints.sizes import drafter_size
from foredraft.drafters.methods import longest_proposal, method_of
from foredraft.engine.launch.cache_format import float_bytes
from foredraft.engine.launch.cache_layers import block_tokens, drafter_layers
from foredraft.engine.launch.options import drafter_options

MORE_ROOM = "raise drafter.gpus, or lower drafter.engine_args.max_num_seqs"

_DEFAULT_READ_LAYERS = 3  # of the target, for a drafter that names none


def drafter_memory(pair: Pair, gpu_bytes: int) -> MemorySplit | None:
    """How the drafter divides its share of a GPU of `gpu_bytes`. None if its size cannot be read."""
    division = _weights_and_cache(pair, gpu_bytes)
    if division is None:
        return None
    weight_bytes, kv_bytes = division
    options = drafter_options(pair, on_cpu=False)
    layers = drafter_layers(pair, options, ranks=1)
    if not layers:  # the method cannot be disaggregated, which the review reports
        return None
    # A Drafter replica allots the blocks itself, and frees none that has left a window.
    group = keeping_every_token(layers, block_tokens(pair, pair.drafter, options, layers))
    blocks = max(kv_bytes, 0) // group.block_bytes(stage=0)
    cache = PagedCache(blocks, (group,), Stepping())
    return MemorySplit(weight_bytes, kv_bytes, blocks * group.block_tokens, cache)


def _weights_and_cache(pair: Pair, gpu_bytes: int) -> tuple[int, int] | None:
    """The bytes of the drafter's weights and of its KV cache, or None if its size cannot be read."""
    options = drafter_options(pair, on_cpu=False)
    size = drafter_size(pair, float_bytes(options))
    if size is None:
        return None
    share = pair.config.drafter.gpus
    requests = int(options["max_num_seqs"])
    largest_pass = DraftPass(
        requests=requests,
        tokens=human_number(options["max_num_batched_tokens"]),
        logit_rows=requests * longest_proposal(pair) if method_of(pair).drafts_a_block else requests,
        feature_width=_feature_width(pair),
    )
    kv_bytes = cache_room(
        gpu_bytes * share,
        size.weight_bytes,
        utilisation=options["gpu_memory_utilization"] / share,  # the option is of the whole GPU
        fixed_bytes=human_number(options.get("kv_cache_memory_bytes")),
        reserved=largest_pass.reserve(size),
    )
    return size.weight_bytes, kv_bytes


def _feature_width(pair: Pair) -> int:
    """How many numbers the drafter takes from the target for each token."""
    takes = method_of(pair).takes
    if takes == "tokens":
        return 0
    hidden_states = 1
    if takes == "layers":
        layers = stated_layers(pair)
        hidden_states = len(layers) if layers else _DEFAULT_READ_LAYERS
    return hidden_states * pair.target.number("hidden_size")


def drafter_cache_bytes(pair: Pair, gpu_bytes: int) -> int | None:
    """The size of the drafter's KV cache on a GPU of `gpu_bytes`.

    It is None for a drafter whose size cannot be read, and vLLM then measures what is free.
    """
    if pair.separate and pair.separate.size() is None:
        with contextlib.suppress(UnreadError):
            pair.separate.file(PICKLE)  # fetch it, since a pickle has no header to tell its size
    division = _weights_and_cache(pair, gpu_bytes)
    if division is None:
        return None
    _weight_bytes, kv_bytes = division
    if kv_bytes <= 0:
        share = pair.config.drafter.gpus
        raise DeployError(f"drafter.gpus: {share:g} of this GPU leaves no room for a KV cache; {MORE_ROOM}")
    return kv_bytes
