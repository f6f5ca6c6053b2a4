"""A whole plan: where the replicas go, and whether their models fit there."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from foredraft.cluster.config import Config
from foredraft.cluster.config.section import human_number
from foredraft.cluster.placement.auto_hardware import describe_auto_hardware
from foredraft.cluster.placement.gateways import GatewayBounds, application_bounds
from foredraft.cluster.placement.hardware import Node
from foredraft.cluster.placement.memory import MemorySplit
from foredraft.cluster.placement.pools import DeploymentSpec, deployment_specs
from foredraft.cluster.placement.seating import Placement, place
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.checkpoints.review import Review, method_and_placement
from foredraft.drafters.checkpoints.sizes import drafter_size
from foredraft.drafters.methods.checks import heads_over_ranks
from foredraft.engine.launch.memory import MORE_ROOM, drafter_memory
from foredraft.engine.launch.options import drafter_options
from foredraft.engine.launch.target_memory import shortens_its_context, target_context, target_memory
from foredraft.engine.launch.uncounted import uncounted_in_drafter, uncounted_in_target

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
        if not spec.is_for_learning:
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
    if not _can_read_sizes(plan, pair, spec):
        return
    try:
        if spec.is_drafter:
            memory = drafter_memory(pair, gpu_bytes)
            uncounted = uncounted_in_drafter(pair, drafter_options(pair, on_cpu=False))
        else:
            memory = target_memory(pair, gpu_bytes)
            uncounted = uncounted_in_target(pair)
    except (KeyError, TypeError) as error:  # each architecture has keys and types of its own
        plan.notes.append(
            f"{spec.name}: memory is not checked, since a config.json is unfamiliar: {error!r}."
        )
        return
    if memory is None:
        return

    plan.memory[spec.name] = memory
    if uncounted:
        plan.notes.append(f"{spec.name}: the memory figures take no account of {', '.join(uncounted)}.")
    if memory.cache is not None and memory.cache.engines > 1:
        plan.notes.append(
            f"{spec.name}: each of its {memory.cache.engines} engines has a cache of this size."
        )
    context = _needed_context(pair, spec)
    problem = _memory_problem(spec, memory, context, own_bytes=gpu_bytes * min(spec.gpus, 1))
    if problem is not None:
        plan.problems.append(problem)


def _can_read_sizes(plan: Plan, pair: Pair, spec: DeploymentSpec) -> bool:
    """Whether the size of every model that a replica loads is known. Each that is not gets a note."""
    if spec.is_drafter:
        by_location = {pair.drafter.location: drafter_size(pair)}
    else:
        by_location = {each.location: each.size() for each in pair.loaded_by(is_drafter=False)}

    unread = [location for location, size in by_location.items() if size is None]
    for location in unread:
        note = f"Cannot read the size of {location}, so its memory is not checked."
        if note not in plan.notes:
            plan.notes.append(note)
    return not unread


def _needed_context(pair: Pair, spec: DeploymentSpec) -> int:
    """The length of the request that a replica's cache must hold, for the replica to start."""
    options = spec.pool.engine_args
    if spec.is_drafter or shortens_its_context(options):  # these take what fits, unless they are told
        return human_number(options.get("max_model_len")) or 1
    return target_context(pair)


def _memory_problem(spec: DeploymentSpec, memory: MemorySplit, context: int, own_bytes: float) -> str | None:
    """Why a replica's `own_bytes` of a GPU cannot hold one request of `context` tokens, if they cannot."""
    fix = MORE_ROOM if spec.is_drafter else "raise tensor_parallel_size"
    if memory.kv_bytes <= 0:
        return (
            f"{spec.name}: {memory.weight_bytes / _GIB:.1f} GiB of weights a GPU leave no room for "
            f"the KV cache in {own_bytes / _GIB:.1f} GiB of {spec.hardware.name}; {fix}"
        )
    if not memory.requests_that_fit(context):
        longest = memory.cache.longest_request(context) if memory.cache else memory.kv_tokens
        return (
            f"{spec.name}: the KV cache holds {longest:,} tokens, less than one request of "
            f"{context:,}; lower max_model_len, or {fix}"
        )
    return None
