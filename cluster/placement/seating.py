"""Which node each replica goes to.

Ray gives a replica the first node in its deployment's order of preference that has room. So a plan is an
order of nodes for each deployment, chosen such that the outcome is the same whichever replica asks first:
drafters fill whole nodes and then one more, and targets come to that last node only after all others.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from foredraft.cluster.placement.hardware import CPU, OTHER_GPU, Node
from foredraft.cluster.placement.pools import DeploymentSpec

_UNIT = 10_000  # Ray counts resources in ten-thousandths


@dataclass(frozen=True)
class Seat:
    deployment: str
    replica: int
    node: Node
    gpus: tuple[int, ...]  # which of the node's; Ray may number them otherwise


@dataclass
class Placement:
    seats: list[Seat] = field(default_factory=list)  # of each pool's minimum
    order: dict[str, list[Node]] = field(default_factory=dict)  # by deployment
    room: dict[str, int] = field(default_factory=dict)  # replicas that fit, up to the pool's maximum
    problems: list[str] = field(default_factory=list)


class _Fleet:
    def __init__(self, nodes: Sequence[Node]) -> None:
        self._free = {node: [_UNIT] * node.gpus for node in nodes}

    def whole_gpus(self, node: Node) -> int:
        return self._free[node].count(_UNIT)

    def take(self, order: Sequence[Node], gpus: float) -> tuple[Node, tuple[int, ...]] | None:
        """A fraction goes to the fullest GPU that can hold it, as in Ray."""
        each, count = round(min(gpus, 1) * _UNIT), max(int(gpus), 1)
        for node in order:
            free = self._free[node]
            chosen = sorted((i for i, left in enumerate(free) if left >= each), key=free.__getitem__)[:count]
            if len(chosen) == count:
                for index in chosen:
                    free[index] -= each
                return node, tuple(chosen)
        return None


def _eligible(spec: DeploymentSpec, nodes: Sequence[Node]) -> list[Node]:
    return [n for n in nodes if n.hardware == spec.hardware or (spec.hardware == OTHER_GPU and n.gpus)]


def _drafter_order(drafter: DeploymentSpec, group: int, nodes: list[Node]) -> list[Node]:
    """Nodes in the order that costs targets, which need `group` GPUs on one node, the fewest such groups."""
    needed = -(-drafter.pool.min_replicas // (_UNIT // round(drafter.gpus * _UNIT)))  # whole GPUs
    order, rest = [], nodes[::-1]

    def cost(node: Node) -> tuple[float, int]:
        taken = max(min(needed, node.gpus), 1)
        return (node.gpus // group - (node.gpus - taken) // group) / taken, -taken

    while needed > 0 and rest:
        order.append(best := min(rest, key=cost))
        rest.remove(best)
        needed -= best.gpus
    return order + rest


def place(demands: Sequence[DeploymentSpec], nodes: Sequence[Node]) -> Placement:
    plan, fleet = Placement(), _Fleet(nodes)
    on_gpus = sorted((d for d in demands if d.hardware != CPU), key=lambda spec: not spec.is_drafter)
    for spec in on_gpus:
        eligible = _eligible(spec, nodes)
        if spec.is_drafter:
            rivals = [int(d.gpus) for d in on_gpus if not d.is_drafter and set(_eligible(d, eligible))]
            order = _drafter_order(spec, max(rivals, default=1), eligible)
        else:
            order = sorted(
                eligible, key=lambda node: (fleet.whole_gpus(node) < node.gpus, not fleet.whole_gpus(node))
            )
            # If they all fit beside the drafters, no race can crowd those out, and drafts stay on one node.
            wanted = spec.pool.min_replicas * spec.gpus
            order.sort(key=lambda node: not wanted <= fleet.whole_gpus(node) < node.gpus)
        plan.order[spec.name] = order
        for replica in range(spec.pool.min_replicas):
            if not (taken := fleet.take(order, spec.gpus)):
                break
            plan.seats.append(Seat(spec.name, replica, *taken))
        plan.room[spec.name] = sum(seat.deployment == spec.name for seat in plan.seats)
    for spec in on_gpus:
        while plan.room[spec.name] < spec.pool.max_replicas and fleet.take(plan.order[spec.name], spec.gpus):
            plan.room[spec.name] += 1
        if plan.room[spec.name] < max(spec.pool.min_replicas, 1):
            plan.problems.append(_shortfall(spec, plan, _eligible(spec, nodes)))
    _place_on_cpus(plan, [spec for spec in demands if spec.hardware == CPU], nodes)
    return plan


def _place_on_cpus(plan: Placement, demands: list[DeploymentSpec], nodes: Sequence[Node]) -> None:
    """Only reserved cores can run out. Serve spreads these replicas itself, so they get no seats."""
    free = {node: node.cpus for node in nodes}
    for spec in demands:
        cpus, room = spec.pool.cpus or 0, 0
        while room < spec.pool.max_replicas and (node := next((n for n in free if free[n] >= cpus), None)):
            free[node] -= cpus * (room < spec.pool.min_replicas)
            room += 1
        plan.room[spec.name] = room
        if room < max(spec.pool.min_replicas, 1):
            plan.problems.append(f"{spec.name}: each replica needs {spec.needs()}, and only {room} fit")


def _shortfall(spec: DeploymentSpec, plan: Placement, eligible: list[Node]) -> str:
    wanted, kind = max(spec.pool.min_replicas, 1), spec.hardware.name
    start = f"{spec.name}: {wanted} x {spec.needs()} is needed, but "
    if not eligible:
        return f"{start}there is no {kind} node; add one, or change `hardware`"
    if (largest := max(node.gpus for node in eligible)) < spec.gpus:
        return f"{start}the largest has {largest}; a replica cannot span nodes, so lower tensor_parallel_size"
    used = {
        (seat.node, gpu)
        for seat in plan.seats
        if seat.node in eligible and seat.deployment != spec.name
        for gpu in seat.gpus
    }
    beside = f", of which the drafters take {len(used)}" if used else ""
    total = sum(node.gpus for node in eligible)
    found = f"only {plan.room[spec.name]} fit on the {total} {kind} GPUs{beside}"
    return f"{start}{found}; add a node, or lower min_replicas"
