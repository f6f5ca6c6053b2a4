"""How a Target replica's GPUs divide their memory, for `foredraft plan`. Nothing here imports vLLM."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from foredraft.cluster.config.section import human_number
from foredraft.cluster.errors import DeployError
from foredraft.cluster.placement.layers import layer_types
from foredraft.cluster.placement.memory import (
    MOST_LOOKUP_TOKENS,
    RESERVED_BYTES,
    UTILISATION,
    MemorySplit,
    cache_room,
)
from foredraft.cluster.placement.paging import CachedLayer, Keeps, PagedCache, Stepping, group_layers
from foredraft.drafters.checkpoints.checkpoint import UnreadError
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.checkpoints.shares import Sharding, stage_weights
from foredraft.drafters.methods import longest_proposal
from foredraft.engine.launch.cache_format import float_bytes
from foredraft.engine.launch.cache_layers import (
    block_tokens,
    drafter_layers,
    target_layers,
)
from foredraft.engine.launch.proposals import has_model, wanted_slots, why_no_lookup

# vLLM's defaults, on a GPU of 160 GiB or more.
_STEP_TOKENS = 16_384
_REQUESTS = 1024
_ASYNC_DEPTH = 2
UNSTATED_CONTEXT = 2048

_TOKEN_ID_BYTES = 4
_PARTITION_VARIABLE = "VLLM_PP_LAYER_PARTITION"


@dataclass(frozen=True)
class _Stage:
    """One GPU of a pipeline stage."""

    weight_bytes: int
    kv_bytes: int
    block_bytes: int  # 0 if none of its layers has a cache

    @property
    def blocks(self) -> float:
        """How many blocks it has room for. It is 0 or less if its weights leave no room."""
        if self.kv_bytes <= 0:
            return self.kv_bytes
        return self.kv_bytes // self.block_bytes if self.block_bytes else float("inf")


def target_memory(pair: Pair, gpu_bytes: int) -> MemorySplit:
    """How the target divides a GPU of `gpu_bytes`, in the pipeline stage that has the fewest blocks."""
    options = pair.config.target.engine_args
    sharding = target_sharding(pair)
    layers = _staged_layers(pair, sharding)
    is_hybrid = not options.get("disable_hybrid_kv_cache_manager")
    if not is_hybrid and any(layer.keeps is Keeps.STATE for layer in layers):
        raise DeployError(
            "target.engine_args: vLLM cannot serve recurrent layers with disable_hybrid_kv_cache_manager; "
            "remove the key"
        )
    groups = group_layers(layers, block_tokens(pair, pair.target, options, layers), is_hybrid)

    stages = []
    for stage, weight_bytes in enumerate(stage_weights(pair, sharding)):
        kv_bytes = cache_room(
            gpu_bytes,
            weight_bytes,
            utilisation=float(options.get("gpu_memory_utilization", UTILISATION)),
            fixed_bytes=human_number(options.get("kv_cache_memory_bytes")),
            reserved=RESERVED_BYTES + _request_token_bytes(pair, is_last=stage == sharding.stages - 1),
        )
        stages.append(_Stage(weight_bytes, kv_bytes, max(group.block_bytes(stage) for group in groups)))
    fullest = min(stages, key=lambda stage: (stage.blocks, -stage.weight_bytes))

    blocks = human_number(options.get("num_gpu_blocks_override")) or max(int(fullest.blocks), 0)
    cache = PagedCache(blocks, groups, _stepping(pair, layers, sharding.stages), sharding.engines)
    context = target_context(pair)
    if shortens_its_context(options):
        context = cache.longest_request(context) or context
    return MemorySplit(fullest.weight_bytes, fullest.kv_bytes, cache.reported_tokens(context), cache)


def target_context(pair: Pair) -> int:
    """The target's `max_model_len`, before vLLM shortens it to fit."""
    try:
        return pair.context
    except UnreadError:
        return UNSTATED_CONTEXT


def shortens_its_context(options: Mapping[str, object]) -> bool:
    """Whether `max_model_len` is -1 or `auto`, with which vLLM takes as much as the cache holds."""
    return str(options.get("max_model_len")).lower() in ("-1", "auto")


def target_sharding(pair: Pair) -> Sharding:
    """How the target is spread over its GPUs."""
    pool = pair.config.target
    options = pool.engine_args
    if not pool.ranks:
        raise DeployError("target.engine_args: pipeline_parallel_size and data_parallel_size are at least 1")
    stages = int(options.get("pipeline_parallel_size", 1))
    counts = _layers_by_stage(len(layer_types(pair.target.text)), stages, pool.env)
    encoder_shards = 1 if options.get("mm_encoder_tp_mode") == "data" else pool.tensor_parallel_size
    return Sharding(
        ranks=pool.tensor_parallel_size,
        engines=int(options.get("data_parallel_size", 1)),
        layer_stages=tuple(stage for stage, count in enumerate(counts) for _ in range(count)),
        stages=stages,
        float_bytes=float_bytes(options),
        encoder_shards=0 if options.get("language_model_only") else encoder_shards,
    )


def _layers_by_stage(layers: int, stages: int, environment: Mapping[str, str]) -> list[int]:
    """How many layers each pipeline stage runs. Those left over go to the stages just before the last."""
    asked = environment.get(_PARTITION_VARIABLE)
    if asked is None or stages == 1:
        each, left_over = divmod(layers, stages)
        return [each] * (stages - 1 - left_over) + [each + 1] * left_over + [each]
    counts = [human_number(count.strip()) for count in asked.split(",")]
    if len(counts) != stages or sum(counts) != layers:
        raise DeployError(
            f"target.env: {_PARTITION_VARIABLE} needs {stages} numbers that add up to the model's "
            f"{layers} layers, not {asked!r}"
        )
    return counts


def _staged_layers(pair: Pair, sharding: Sharding) -> list[CachedLayer]:
    """The layers of the target and of a colocated drafter, each on its pipeline stage."""
    options = pair.config.target.engine_args
    layers = [replace(each, stage=sharding.layer_stages[each.index]) for each in target_layers(pair, options)]
    if not pair.is_remote:
        drafters = drafter_layers(pair, options, sharding.ranks)
        layers += [replace(layer, stage=sharding.stages - 1) for layer in drafters]
    return layers


def _stepping(pair: Pair, layers: Sequence[CachedLayer], stages: int) -> Stepping:
    options = pair.config.target.engine_args
    steps_ahead = (human_number(options.get("async_scheduling_depth")) or _ASYNC_DEPTH) - 1
    if options.get("async_scheduling") is False:
        steps_ahead = 0
    step_tokens = _STEP_TOKENS
    if options.get("enable_chunked_prefill") is False:
        step_tokens = max(step_tokens, target_context(pair))
    # `fitting.py` widens no proposal for these.
    is_unusual = any(layer.is_latent or layer.keeps is Keeps.STATE for layer in layers if not layer.is_draft)
    return Stepping(
        step_tokens=human_number(options.get("max_num_batched_tokens")) or step_tokens,
        steps_in_flight=stages + steps_ahead,
        slots=longest_proposal(pair) if is_unusual else wanted_slots(pair, on_cpu=False),
        caches_prefixes=options.get("enable_prefix_caching") is not False,
    )


def _request_token_bytes(pair: Pair, is_last: bool) -> int:
    """What the requests' tokens take on a GPU, which keeps them only if they are searched for drafts."""
    requests = human_number(pair.config.target.engine_args.get("max_num_seqs")) or _REQUESTS
    tokens = requests * target_context(pair)
    is_search = longest_proposal(pair) > 0 and not has_model(pair)
    looks_up = is_last and why_no_lookup(pair) is None and tokens <= MOST_LOOKUP_TOKENS
    return tokens * _TOKEN_ID_BYTES if is_search or looks_up else 0
