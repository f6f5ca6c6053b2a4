"""A whole plan: where the replicas go, and whether their models fit there."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from foredraft.cluster.config import Config
from foredraft.cluster.hardware import Node
from foredraft.cluster.memory import UTILISATION, Memory, ModelSize, divide
from foredraft.cluster.placement import Placement, place
from foredraft.cluster.pools import Demand, demands
from foredraft.deployments.preflight import checkpoints
from foredraft.drafters.checkpoints import model_size
from foredraft.engine.options import human_number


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
    sizes: dict[str, ModelSize | None] = {}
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
        models = checkpoints(config, base, demand.is_drafter)
        for _, name, revision in models:
            if name not in sizes:
                sizes[name] = model_size(
                    name, revision, (config.target.env | demand.pool.env).get("HF_TOKEN")
                )
                if sizes[name] is None:
                    plan.notes.append(f"Cannot read the size of {name}, so its memory is not checked.")
        ranks = getattr(demand.pool, "tensor_parallel_size", 1)
        for field, name, _ in models:
            if (size := sizes[name]) and size.heads % ranks:
                fix = "lower it" if field == "model" else "lower it, or use `placement: disaggregated`"
                plan.problems.append(
                    f"{field}: its {size.heads} heads do not divide by tensor_parallel_size {ranks}; {fix}"
                )
        if len(known := [size for _, name, _ in models if (size := sizes[name])]) == len(models):
            _check_memory(plan, demand, known, ranks, demand.hardware.gpu_bytes * min(demand.gpus, 1))
    return plan


def _check_memory(plan: Plan, demand: Demand, models: list[ModelSize], ranks: int, gpu_bytes: float) -> None:
    arguments = demand.pool.engine_args
    utilisation = float(arguments.get("gpu_memory_utilization", UTILISATION))
    fixed, context = (
        human_number(arguments.get(name)) for name in ("kv_cache_memory_bytes", "max_model_len")
    )
    if "max_model_len" not in arguments and not demand.is_drafter:  # a drafter takes what its cache holds
        context = models[0].context
    memory = plan.memory[demand.name] = divide(models, gpu_bytes, ranks, utilisation, fixed)
    fix = "raise drafter.gpus" if demand.is_drafter else "raise tensor_parallel_size"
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
