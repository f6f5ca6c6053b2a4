"""How a Target replica's weights divide among its GPUs, judged by the names of the tensors."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass

from foredraft.cluster.errors import DeployError
from foredraft.cluster.placement.layers import kv_heads
from foredraft.drafters.checkpoints.checkpoint import Checkpoint, UnreadError
from foredraft.drafters.checkpoints.headers import loaded_bytes
from foredraft.drafters.checkpoints.pair import Pair, borrowable
from foredraft.drafters.methods import method_of
from foredraft.drafters.methods.mtp import is_head

_LAYER = re.compile(r"(^|\.)(layers|h|blocks)\.(?P<index>\d+)\.")
_ENCODER = re.compile(r"(^|[._])(vision|visual|audio)[._]|multi_modal_projector|mm_projector")
_EXPERTS = ".experts."
_KEYS_OR_VALUES = re.compile(r"\.[kv]_proj\.")
# Norms, routers, the projections into a latent vector, and the one by which a drafter reads the target.
_ON_EVERY_RANK = re.compile(r"norm\.|\.(gate|router|q_a_proj|kv_a_proj_with_mqa)\.|^(model\.)?fc\.")


@dataclass(frozen=True)
class Sharding:
    """How a target is spread over its GPUs."""

    ranks: int  # of tensor parallelism
    engines: int  # of data parallelism
    layer_stages: tuple[int, ...]  # the pipeline stage of each layer
    stages: int
    float_bytes: int  # of a weight that is not quantised
    encoder_shards: int  # of an encoder of images or sound, or 0 if none is loaded


def stage_weights(pair: Pair, sharding: Sharding) -> list[int]:
    """Return the bytes of weights on one GPU of each pipeline stage. A colocated drafter is on the last."""
    target = pair.target
    weights = [0.0] * sharding.stages
    sizes = _rank_bytes(target, sharding)
    for name, size in sizes.items():
        for stage, part in _parts_by_stage(pair, name, sharding).items():
            weights[stage] += size * part
    if not sizes:
        weights = [_pickle_rank_bytes(target, sharding) / sharding.stages] * sharding.stages

    if pair.separate and not pair.is_remote:
        drafter_bytes = sum(_rank_bytes(pair.separate, sharding).values())
        weights[-1] += drafter_bytes or _pickle_rank_bytes(pair.separate, sharding)
    return [int(size) for size in weights]


def _rank_bytes(checkpoint: Checkpoint, sharding: Sharding) -> dict[str, float]:
    """Return what each tensor takes on a GPU that has a part of it. It is empty without headers.

    A layer's experts count as one tensor, since a checkpoint may store hundreds of thousands.
    """
    try:
        tensors = checkpoint.tensors
    except (UnreadError, DeployError):
        return {}
    elements: Counter[tuple[str, str]] = Counter()
    for name, tensor in tensors.items():
        start, experts, _rest = name.partition(_EXPERTS)
        elements[start + experts, tensor.dtype] += tensor.elements

    kv_shards = min(sharding.ranks, kv_heads(checkpoint.text))
    sizes: dict[str, float] = defaultdict(float)
    for (name, dtype), count in elements.items():
        shards = _shards(name, sharding, kv_shards)
        sizes[name] += loaded_bytes(dtype, count, sharding.float_bytes) / shards if shards else 0
    return sizes


def _pickle_rank_bytes(checkpoint: Checkpoint, sharding: Sharding) -> float:
    return checkpoint.pickle_bytes(sharding.float_bytes) / sharding.ranks


def _shards(name: str, sharding: Sharding, kv_shards: int) -> int:
    """Return into how many parts a tensor is cut, or 0 if it is not loaded."""
    if _EXPERTS in name:  # with or without expert parallelism
        return sharding.ranks * sharding.engines
    if _ENCODER.search(name):
        return sharding.encoder_shards
    if _KEYS_OR_VALUES.search(name):
        return kv_shards
    if _ON_EVERY_RANK.search(name):
        return 1
    return sharding.ranks


def _parts_by_stage(pair: Pair, name: str, sharding: Sharding) -> dict[int, float]:
    """Return how much of one of the target's tensors each pipeline stage loads."""
    last = sharding.stages - 1
    runs_a_head = method_of(pair).takes != "tokens" and not pair.is_remote  # which borrows the embedding
    if _ENCODER.search(name):
        return dict.fromkeys(range(sharding.stages), 1)
    if is_head(name, pair.target):
        return {last: 1} if runs_a_head and not pair.separate else {}

    layer = _LAYER.search(name)
    if layer and int(layer["index"]) < len(sharding.layer_stages):
        return {sharding.layer_stages[int(layer["index"])]: 1}
    if borrowable("embed_tokens", [name]):
        is_tied = borrowable("lm_head", pair.target.tensors) == name
        return {0: 1, last: 1} if is_tied or runs_a_head else {0: 1}
    if borrowable("lm_head", [name]):
        return {last: 1}
    return dict.fromkeys(range(sharding.stages), 1 / sharding.stages)
