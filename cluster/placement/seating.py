"""Which node each replica goes to.

Ray gives a replica the first node in its deployment's order of preference that has room. So a plan is an
order of nodes for each deployment, chosen such that the outcome is the same whichever replica asks first:
drafters fill whole nodes and then one more, and targets come to that last node only after all others. A
trainer is placed as one more drafter would be.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from foredraft.cluster.placement.free_gpus import FreeGpus, replicas_per_gpu
from foredraft.cluster.placement.hardware import CPU, OTHER_GPU, Node
from foredraft.cluster.placement.pools import DRAFTER, TRAINER, DeploymentSpec

_TAKERS = {DRAFTER: "the drafters", TRAINER: "the trainer"}


@dataclass(frozen=True)
class Seat:
    """The node and the GPUs that one replica is expected to get."""

    deployment: str
    replica: int
    node: Node
    gpus: tuple[int, ...]  # indices among the node's GPUs; Ray may number them otherwise


@dataclass
class Placement:
    """A plan for all deployments. It can be carried out if it has no `problems`."""

    seats: list[Seat] = field(default_factory=list)  # for the `min_replicas` of each pool on GPUs
    order: dict[str, list[Node]] = field(default_factory=dict)  # each deployment's order of preference
    room: dict[str, int] = field(default_factory=dict)  # how many replicas fit, up to `max_replicas`
    problems: list[str] = field(default_factory=list)


def place(demands: Sequence[DeploymentSpec], nodes: Sequence[Node]) -> Placement:
    """Plan where the replicas of these deployments go, and say which of them do not fit."""
    plan = Placement()
    _place_on_gpus(plan, [spec for spec in demands if spec.hardware != CPU], nodes)
    _place_on_cpus(plan, [spec for spec in demands if spec.hardware == CPU], nodes)
    return plan


def _place_on_gpus(plan: Placement, specs: list[DeploymentSpec], nodes: Sequence[Node]) -> None:
    """Place every pool's minimum, the drafters' first, and then count how far each pool could grow."""
    free = FreeGpus(nodes)
    drafters = [spec for spec in specs if not spec.is_target]  # and the trainer
    targets = [spec for spec in specs if spec.is_target]
    for spec in drafters:
        plan.order[spec.name] = _drafter_order(spec, targets, nodes)
        _place_minimum(plan, spec, free)
    for spec in targets:
        plan.order[spec.name] = _target_order(spec, nodes, free)
        _place_minimum(plan, spec, free)

    for spec in drafters + targets:
        order = plan.order[spec.name]
        while plan.room[spec.name] < spec.pool.max_replicas and free.take(order, spec.gpus):
            plan.room[spec.name] += 1
        if plan.room[spec.name] < _required_replicas(spec):
            plan.problems.append(_describe_shortfall(spec, plan, nodes))


def _place_minimum(plan: Placement, spec: DeploymentSpec, free: FreeGpus) -> None:
    """Place as many of a pool's `min_replicas` as fit."""
    plan.room[spec.name] = 0
    for replica in range(spec.pool.min_replicas):
        allocation = free.take(plan.order[spec.name], spec.gpus)
        if allocation is None:
            break
        plan.seats.append(Seat(spec.name, replica, allocation.node, allocation.gpus))
        plan.room[spec.name] += 1


def _drafter_order(
    drafter: DeploymentSpec, targets: list[DeploymentSpec], nodes: Sequence[Node]
) -> list[Node]:
    """Order the drafters' nodes so that the drafters displace as few targets as they can.

    A target needs all of its GPUs on one node. On a node of 6 GPUs, two drafters displace no target of 4,
    while on a node of 8 they displace one.
    """
    eligible = _eligible_nodes(drafter, nodes)
    competing = [target for target in targets if _eligible_nodes(target, eligible)]
    gpus_per_target = max((int(target.gpus) for target in competing), default=1)
    gpus_needed = math.ceil(drafter.pool.min_replicas / replicas_per_gpu(min(drafter.gpus, 1)))
    gpus_needed = max(gpus_needed, int(drafter.gpus))  # a trainer may have several

    def cost(node: Node) -> tuple[float, int]:
        """The targets displaced for each GPU taken. Among equals, a node that holds more comes first."""
        taken = max(min(gpus_needed, node.gpus), 1)
        targets_before = node.gpus // gpus_per_target
        targets_after = (node.gpus - taken) // gpus_per_target
        return (targets_before - targets_after) / taken, -taken

    chosen = []
    remaining = eligible[::-1]  # Targets fill the nodes from the first, so drafters start from the last.
    while gpus_needed > 0 and remaining:
        cheapest = min(remaining, key=cost)
        chosen.append(cheapest)
        remaining.remove(cheapest)
        gpus_needed -= cheapest.gpus
    return chosen + remaining


def _target_order(target: DeploymentSpec, nodes: Sequence[Node], free: FreeGpus) -> list[Node]:
    """Order a target pool's nodes, given what the drafters have taken."""
    gpus_needed = target.pool.min_replicas * target.gpus

    def preference(node: Node) -> tuple[bool, bool, bool]:
        """A sort key, in which False comes first: unused nodes, then partly used ones, then full ones."""
        free_gpus = free.whole_gpus(node)
        is_used = free_gpus < node.gpus
        is_full = free_gpus == 0
        # A node where the whole pool fits beside the drafters goes before all others. No race can then crowd
        # the drafters out, and drafts stay on one node.
        fits_beside_drafters = is_used and gpus_needed <= free_gpus
        return not fits_beside_drafters, is_used, is_full

    return sorted(_eligible_nodes(target, nodes), key=preference)


def _place_on_cpus(plan: Placement, specs: list[DeploymentSpec], nodes: Sequence[Node]) -> None:
    """Check that the cores which each pool's minimum reserves exist, since nothing else can run out.

    Serve spreads these replicas itself, so the plan names no node for them.
    """
    free_cpus = {node: node.cpus for node in nodes}
    for spec in specs:
        cpus = spec.pool.cpus or 0
        room = 0
        while room < spec.pool.max_replicas:
            node = next((node for node, free in free_cpus.items() if free >= cpus), None)
            if node is None:
                break
            if room < spec.pool.min_replicas:
                free_cpus[node] -= cpus
            room += 1
        plan.room[spec.name] = room
        if room < _required_replicas(spec):
            plan.problems.append(f"{spec.name}: each replica needs {spec.needs()}, and only {room} fit")


def _eligible_nodes(spec: DeploymentSpec, nodes: Sequence[Node]) -> list[Node]:
    """Return the nodes that have this deployment's hardware. For an unnamed kind of GPU, any GPU will do."""
    if spec.hardware == OTHER_GPU:
        return [node for node in nodes if node.gpus or node.hardware == OTHER_GPU]
    return [node for node in nodes if node.hardware == spec.hardware]


def _required_replicas(spec: DeploymentSpec) -> int:
    """Return how many replicas must fit. Even a pool that scales to zero needs room for one."""
    return max(spec.pool.min_replicas, 1)


def _describe_shortfall(spec: DeploymentSpec, plan: Placement, nodes: Sequence[Node]) -> str:
    """Return why a pool does not fit on the GPUs, and what to change."""
    kind = spec.hardware.name
    opening = f"{spec.name}: {_required_replicas(spec)} x {spec.needs()} is needed, but"
    eligible = _eligible_nodes(spec, nodes)
    if not eligible:
        return f"{opening} there is no {kind} node; add one, or change `hardware`"

    largest = max(node.gpus for node in eligible)
    if largest < spec.gpus:
        size = "learning.trainer.workers" if spec.name == TRAINER else "tensor_parallel_size"
        return f"{opening} the largest has {largest}; a replica cannot span nodes, so lower {size}"

    total = sum(node.gpus for node in eligible)
    finding = f"only {plan.room[spec.name]} fit on the {total} {kind} GPUs"
    others = [seat for seat in plan.seats if seat.node in eligible and seat.deployment != spec.name]
    deployments = {seat.deployment for seat in others}
    taken_by_others = {(seat.node, gpu) for seat in others for gpu in seat.gpus}
    if taken_by_others:
        finding += f", of which {_who_takes(deployments)} {len(taken_by_others)}"
    fix = "add a node, or lower min_replicas"
    if TRAINER in (spec.name, *deployments):
        fix = "add a node, lower min_replicas, or set `learning.trainer.hardware: cpu`"
    return f"{opening} {finding}; {fix}"


def _who_takes(deployments: set[str]) -> str:
    if deployments == {TRAINER}:
        return "the trainer takes"
    names = {_TAKERS.get(deployment, "the targets") for deployment in deployments}
    return f"{' and '.join(sorted(names))} take"
