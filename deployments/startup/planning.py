"""A whole plan: where the replicas go, and whether their models fit there."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from foredraft.cluster.config import Config
from foredraft.cluster.config.section import human_number
from foredraft.cluster.placement.hardware import Node
from foredraft.cluster.placement.memory import UTILISATION, MemorySplit, ModelSize, divide
from foredraft.cluster.placement.pools import DeploymentSpec, deployment_specs
from foredraft.cluster.placement.seating import Placement, place
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.checkpoints.review import Review, method_and_placement
from foredraft.drafters.checkpoints.sizes import drafter_size
from foredraft.drafters.methods.checks import heads_over_ranks
from foredraft.engine.launch.memory import MORE_ROOM, drafter_memory


@dataclass(frozen=True)
class Plan:
    specs: list[DeploymentSpec]
    placement: Placement
    memory: dict[str, MemorySplit]  # by deployment, where it is known
    problems: list[str]
    notes: list[str]


def make_plan(config: Config, nodes: Sequence[Node], base: Path) -> Plan:
    wanted = deployment_specs(config, nodes)
    placement = place(wanted, nodes)
    plan = Plan(wanted, placement, {}, list(placement.problems), [])
    pair = Pair.open(config, base)
    for spec in wanted:
        if (room := placement.room[spec.name]) in range(
            max(spec.pool.min_replicas, 1), spec.pool.max_replicas
        ):
            plan.notes.append(f"{spec.name} has room for {room} of its {spec.pool.max_replicas} replicas.")
        if spec.hardware.gpu_bytes is None:
            plan.notes.append(f"{spec.name}: memory is not checked on {spec.hardware.name}.")
            continue
        models = {each.location: each.size() for each in pair.loaded_by(spec.is_drafter)}
        if spec.is_drafter:
            models = {pair.drafter.location: drafter_size(pair)}
        unread = [
            f"Cannot read the size of {name}, so its memory is not checked."
            for name in models
            if not models[name]
        ]
        plan.notes.extend(note for note in unread if note not in plan.notes)
        if unread:
            continue
        if spec.is_drafter:
            memory, context = drafter_memory(pair, spec.hardware.gpu_bytes), 0  # it takes what fits
        else:
            sizes = [size for size in models.values() if size]
            memory, context = _target_memory(config, sizes, spec.hardware.gpu_bytes), sizes[0].context
        if memory:
            _check_memory(plan, spec, memory, context, spec.hardware.gpu_bytes * min(spec.gpus, 1))
    plan.problems.extend(Review().run(pair, method_and_placement).problems)
    if all(each.size() for each in pair.loaded_by(is_drafter=False)):
        plan.problems.extend(Review().run(pair, heads_over_ranks).problems)
    return plan


def _target_memory(config: Config, models: list[ModelSize], gpu_bytes: int) -> MemorySplit:
    arguments = config.target.engine_args
    utilisation = float(arguments.get("gpu_memory_utilization", UTILISATION))
    fixed = human_number(arguments.get("kv_cache_memory_bytes"))
    return divide(models, gpu_bytes, config.target.tensor_parallel_size, utilisation, fixed)


def _check_memory(
    plan: Plan, spec: DeploymentSpec, memory: MemorySplit, context: int, gpu_bytes: float
) -> None:
    plan.memory[spec.name] = memory
    if "max_model_len" in spec.pool.engine_args:
        context = human_number(spec.pool.engine_args["max_model_len"])
    fix = MORE_ROOM if spec.is_drafter else "raise tensor_parallel_size"
    if memory.kv_bytes <= 0:
        plan.problems.append(
            f"{spec.name}: {memory.weight_bytes / 2**30:.1f} GiB of weights a GPU leave no room for "
            f"the KV cache in {gpu_bytes / 2**30:.1f} GiB of {spec.hardware.name}; {fix}"
        )
    elif memory.kv_tokens < context:
        plan.problems.append(
            f"{spec.name}: the KV cache holds {memory.kv_tokens:,} tokens, less than one request of "
            f"{context:,}; lower max_model_len, or {fix}"
        )
