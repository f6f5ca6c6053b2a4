"""A whole plan: where the replicas go, and whether their models fit there."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from foredraft.cluster.config import Config
from foredraft.cluster.hardware import Node
from foredraft.cluster.memory import UTILISATION, Memory, ModelSize, divide
from foredraft.cluster.placement import Placement, place
from foredraft.cluster.pools import Demand, demands
from foredraft.cluster.section import human_number
from foredraft.drafters.methods.checks import heads_over_ranks
from foredraft.drafters.pair import Pair
from foredraft.drafters.review import Review, method_and_placement
from foredraft.drafters.sizes import drafter_size
from foredraft.engine.memory import MORE_ROOM, drafter_memory


@dataclass(frozen=True)
class Plan:
    demands: list[Demand]
    placement: Placement
    memory: dict[str, Memory]  # by deployment, where it is known
    problems: list[str]
    notes: list[str]


def make_plan(config: Config, nodes: Sequence[Node], base: Path) -> Plan:
    wanted = demands(config, nodes)
    placement = place(wanted, nodes)
    plan = Plan(wanted, placement, {}, list(placement.problems), [])
    pair = Pair.open(config, base)
    for demand in wanted:
        if (room := placement.room[demand.name]) in range(
            max(demand.pool.min_replicas, 1), demand.pool.max_replicas
        ):
            plan.notes.append(
                f"{demand.name} has room for {room} of its {demand.pool.max_replicas} replicas."
            )
        if demand.hardware.gpu_bytes is None:
            plan.notes.append(f"{demand.name}: memory is not checked on {demand.hardware.name}.")
            continue
        models = {each.location: each.size() for each in pair.loaded_by(demand.is_drafter)}
        if demand.is_drafter:
            models = {pair.drafter.location: drafter_size(pair)}
        unread = [
            f"Cannot read the size of {name}, so its memory is not checked."
            for name in models
            if not models[name]
        ]
        plan.notes.extend(note for note in unread if note not in plan.notes)
        if unread:
            continue
        if demand.is_drafter:
            memory, context = drafter_memory(pair, demand.hardware.gpu_bytes), 0  # it takes what fits
        else:
            sizes = [size for size in models.values() if size]
            memory, context = _target_memory(config, sizes, demand.hardware.gpu_bytes), sizes[0].context
        if memory:
            _check_memory(plan, demand, memory, context, demand.hardware.gpu_bytes * min(demand.gpus, 1))
    plan.problems.extend(Review().run(pair, method_and_placement).problems)
    if all(each.size() for each in pair.loaded_by(is_drafter=False)):
        plan.problems.extend(Review().run(pair, heads_over_ranks).problems)
    return plan


def _target_memory(config: Config, models: list[ModelSize], gpu_bytes: int) -> Memory:
    arguments = config.target.engine_args
    utilisation = float(arguments.get("gpu_memory_utilization", UTILISATION))
    fixed = human_number(arguments.get("kv_cache_memory_bytes"))
    return divide(models, gpu_bytes, config.target.tensor_parallel_size, utilisation, fixed)


def _check_memory(plan: Plan, demand: Demand, memory: Memory, context: int, gpu_bytes: float) -> None:
    plan.memory[demand.name] = memory
    if "max_model_len" in demand.pool.engine_args:
        context = human_number(demand.pool.engine_args["max_model_len"])
    fix = MORE_ROOM if demand.is_drafter else "raise tensor_parallel_size"
    if memory.kv_bytes <= 0:
        plan.problems.append(
            f"{demand.name}: {memory.weight_bytes / 2**30:.1f} GiB of weights a GPU leave no room for "
            f"the KV cache in {gpu_bytes / 2**30:.1f} GiB of {demand.hardware.name}; {fix}"
        )
    elif memory.kv_tokens < context:
        plan.problems.append(
            f"{demand.name}: the KV cache holds {memory.kv_tokens:,} tokens, less than one request of "
            f"{context:,}; lower max_model_len, or {fix}"
        )
