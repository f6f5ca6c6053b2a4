"""A whole plan: where the replicas go, and whether their models fit there."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from foredraft.cluster.config import Config
from foredraft.cluster.config.section import human_number
from foredraft.cluster.placement.auto_hardware import describe_auto_hardware
from foredraft.cluster.placement.gateways import GatewayBounds, application_bounds
from foredraft.cluster.placement.hardware import Node
from foredraft.cluster.placement.memory import UTILISATION, MemorySplit, ModelSize, divide
from foredraft.cluster.placement.pools import DeploymentSpec, deployment_specs
from foredraft.cluster.placement.seating import Placement, place
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.checkpoints.review import Review, method_and_placement
from foredraft.drafters.checkpoints.sizes import drafter_size
from foredraft.drafters.methods.checks import heads_over_ranks
from foredraft.engine.launch.memory import MORE_ROOM, drafter_memory

_GIB = 2**30


@dataclass(frozen=True)
class Plan:
    """What `foredraft plan` shows. A problem means that the config cannot run, and a note does not."""

    specs: list[DeploymentSpec]
    placement: Placement
    memory: dict[str, MemorySplit]  # by deployment, where it is known
    problems: list[str]
    notes: list[str]
    gateways: GatewayBounds


def make_plan(config: Config, nodes: Sequence[Node], base: Path) -> Plan:
    """Plan the config for these nodes. `base` is what relative model folders are relative to."""
    specs = deployment_specs(config, nodes)
    placement = place(specs, nodes)
    plan = Plan(
        specs=specs,
        placement=placement,
        memory={},
        problems=list(placement.problems),
        notes=[],
        gateways=application_bounds(config.gateway, specs, nodes),
    )
    auto_note = describe_auto_hardware(config, nodes)
    if auto_note is not None:
        plan.notes.append(auto_note)
    pair = Pair.open(config, base)
    for spec in specs:
        _note_limited_room(plan, spec)
        _plan_memory(plan, pair, spec)

    plan.problems.extend(Review().run(pair, method_and_placement).problems)
    if all(checkpoint.size() for checkpoint in pair.loaded_by(is_drafter=False)):
        plan.problems.extend(Review().run(pair, heads_over_ranks).problems)
    return plan


def _note_limited_room(plan: Plan, spec: DeploymentSpec) -> None:
    """Note a pool that has room for its minimum, but not for its maximum."""
    room = plan.placement.room[spec.name]
    if max(spec.pool.min_replicas, 1) <= room < spec.pool.max_replicas:
        plan.notes.append(f"{spec.name} has room for {room} of its {spec.pool.max_replicas} replicas.")


def _plan_memory(plan: Plan, pair: Pair, spec: DeploymentSpec) -> None:
    """Add how one of the pool's GPUs divides its memory, or a note of why that is not known."""
    gpu_bytes = spec.hardware.gpu_bytes
    if gpu_bytes is None:
        plan.notes.append(f"{spec.name}: memory is not checked on {spec.hardware.name}.")
        return
    sizes = _read_sizes(plan, pair, spec)
    if sizes is None:
        return

    if spec.is_drafter:
        memory = drafter_memory(pair, gpu_bytes)
        context = 0  # a drafter takes what fits
    else:
        memory = _target_memory(pair.config, sizes, gpu_bytes)
        context = sizes[0].context
    if memory is None:
        return
    if "max_model_len" in spec.pool.engine_args:
        context = human_number(spec.pool.engine_args["max_model_len"])

    plan.memory[spec.name] = memory
    problem = _memory_problem(spec, memory, context, own_bytes=gpu_bytes * min(spec.gpus, 1))
    if problem is not None:
        plan.problems.append(problem)


def _read_sizes(plan: Plan, pair: Pair, spec: DeploymentSpec) -> list[ModelSize] | None:
    """The sizes of the models that a replica loads, or None, with a note for each that cannot be read."""
    if spec.is_drafter:
        by_location = {pair.drafter.location: drafter_size(pair)}
    else:
        by_location = {each.location: each.size() for each in pair.loaded_by(is_drafter=False)}

    sizes: list[ModelSize] = []
    for location, size in by_location.items():
        if size is not None:
            sizes.append(size)
            continue
        note = f"Cannot read the size of {location}, so its memory is not checked."
        if note not in plan.notes:
            plan.notes.append(note)
    return sizes if len(sizes) == len(by_location) else None


def _target_memory(config: Config, models: list[ModelSize], gpu_bytes: int) -> MemorySplit:
    arguments = config.target.engine_args
    return divide(
        models,
        gpu_bytes,
        ranks=config.target.tensor_parallel_size,
        utilisation=float(arguments.get("gpu_memory_utilization", UTILISATION)),
        kv_bytes=human_number(arguments.get("kv_cache_memory_bytes")),
    )


def _memory_problem(spec: DeploymentSpec, memory: MemorySplit, context: int, own_bytes: float) -> str | None:
    """Why a replica's `own_bytes` of a GPU cannot hold one request of `context` tokens, if they cannot."""
    fix = MORE_ROOM if spec.is_drafter else "raise tensor_parallel_size"
    if memory.kv_bytes <= 0:
        return (
            f"{spec.name}: {memory.weight_bytes / _GIB:.1f} GiB of weights a GPU leave no room for "
            f"the KV cache in {own_bytes / _GIB:.1f} GiB of {spec.hardware.name}; {fix}"
        )
    if memory.kv_tokens < context:
        return (
            f"{spec.name}: the KV cache holds {memory.kv_tokens:,} tokens, less than one request of "
            f"{context:,}; lower max_model_len, or {fix}"
        )
    return None
