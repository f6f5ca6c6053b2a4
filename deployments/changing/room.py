"""How much room the cluster has for a deployment's new replicas, beside its old ones and in their place."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from foredraft.cluster.errors import DeployError
from foredraft.cluster.placement.hardware import Node
from foredraft.cluster.placement.seating import place
from foredraft.cluster.policies.rollout import Rollout, RolloutProgress, Room, choose_rollout
from foredraft.deployments import ray_internals
from foredraft.deployments.changing.running import RunningApplication, launch_of
from foredraft.deployments.changing.versions import VersionedDeployment
from foredraft.deployments.gateway.serve_details import DeploymentDetails
from foredraft.deployments.launch import Launch
from foredraft.deployments.startup.preflight import check_memory
from foredraft.drafters.checkpoints.pair import Pair

Resources = Mapping[str, float]  # by Ray's names, such as `GPU`
FreeResources = Mapping[str, Resources]  # by the node's id

_SHARE_OF_NODE = "share of the node"  # counted like a resource, for `max_replicas_per_node`
_PLENTY = 1_000_000  # of replicas that reserve nothing
_ROUNDING = 1e-6


def rollout_for(new: VersionedDeployment, before: RolloutProgress, room: Room) -> Rollout:
    """Return the rollout to `new`, whose bounds may change the pool's size."""
    replicas = min(max(before.wanted, new.min_replicas), new.max_replicas)
    return choose_rollout(replicas, before.serving, room)


def free_after_change(
    running: RunningApplication, wanted: Mapping[str, VersionedDeployment], nodes: Sequence[Node]
) -> FreeResources:
    """Return what will be free once a change has removed its pools, and started its new ones."""
    free_now = ray_internals.free_resources_by_node()
    free_by_node = {node.id: Counter(free_now.get(node.id, {})) for node in nodes}
    for name in running.deployments.keys() - wanted.keys():
        for replica in running.details.deployment(name).running:
            if replica.node_id in free_by_node:
                free_by_node[replica.node_id].update(running.deployments[name].resources)

    for name in wanted.keys() - running.deployments.keys():
        pool = wanted[name]
        unplaced = pool.min_replicas
        for node in _eligible_nodes(pool, nodes):
            placed = min(unplaced, _how_many_fit(pool.resources, free_by_node[node.id]))
            free_by_node[node.id].subtract(_times(pool.resources, placed))
            unplaced -= placed
    return free_by_node


def measure_room(
    new: VersionedDeployment,
    old: VersionedDeployment,
    replicas: DeploymentDetails,
    nodes: Sequence[Node],
    free_by_node: FreeResources | None = None,
) -> Room:
    """Return the room for `new`'s replicas, in `free_by_node` or else in what is free now.

    `replicas` are those that the deployment has now.
    """
    launch = launch_of(new)
    if launch is None:  # a gateway reserves next to nothing
        return Room(beside_old=_PLENTY, beside_one_old=_PLENTY, without_old=_PLENTY)

    eligible = _eligible_nodes(new, nodes)
    if free_by_node is None:
        free_by_node = ray_internals.free_resources_by_node()
    replicas_by_node = Counter(replica.node_id for replica in replicas.replicas)
    stopping_by_node: Counter[str | None] = Counter()  # their room is as good as free
    outdated_by_node: Counter[str | None] = Counter()
    for replica in replicas.replicas:
        if replica.state == "STOPPING":
            stopping_by_node[replica.node_id] += 1
        elif new.version != old.version or replica.version != replicas.target_version:
            outdated_by_node[replica.node_id] += 1

    def fit_on(node: Node, stopped: int) -> int:
        """How many new replicas fit on a node once so many of its old ones have stopped."""
        gone = stopped + stopping_by_node[node.id]
        free = Counter(free_by_node.get(node.id, {})) + Counter(_times(old.resources, gone))
        free_share = max(1 - old.share_of_node * (replicas_by_node[node.id] - gone), 0)
        needed = {**new.resources, _SHARE_OF_NODE: new.share_of_node}
        return _how_many_fit(needed, {**free, _SHARE_OF_NODE: free_share})

    beside_old = sum(fit_on(node, stopped=0) for node in eligible)
    without_old = sum(fit_on(node, outdated_by_node[node.id]) for node in eligible)
    costs_of_keeping_one = [
        fit_on(node, outdated_by_node[node.id]) - fit_on(node, outdated_by_node[node.id] - 1)
        for node in eligible
        if outdated_by_node[node.id]
    ]
    if launch.on_cpu:  # Ray does not count the memory that these take
        has_memory = any(_has_memory(node, launch) for node in eligible if fit_on(node, stopped=0))
        beside_old = 1 if has_memory else 0
    return Room(beside_old, without_old - min(costs_of_keeping_one, default=0), without_old)


def as_ray_has_placed(progress: RolloutProgress, without_room: int) -> RolloutProgress:
    """Return `progress` with only as many replicas unplaced as Ray has no room for, and the rest loading.

    Serve cannot tell. It shows no node for a replica until its process runs, which may take minutes.
    """
    with_room = max(progress.unplaced - without_room, 0)
    return replace(progress, unplaced=progress.unplaced - with_room, loading=progress.loading + with_room)


def _eligible_nodes(pool: VersionedDeployment, nodes: Sequence[Node]) -> Sequence[Node]:
    """Return the nodes that a pool's replicas may have, in the order that they prefer."""
    launch = launch_of(pool)
    assert launch is not None
    return place([launch.spec], nodes).order.get(launch.spec.name, nodes)  # only GPU pools have an order


def _times(resources: Resources, replicas: int) -> Resources:
    return {name: amount * replicas for name, amount in resources.items()}


def _how_many_fit(needed: Resources, free: Resources) -> int:
    counts = [math.floor(free.get(name, 0) / amount + _ROUNDING) for name, amount in needed.items() if amount]
    return min(counts, default=_PLENTY)


def _has_memory(node: Node, launch: Launch) -> bool:
    """Return whether one more CPU replica would pass its own check of the node's memory."""
    on_that_node = NodeAffinitySchedulingStrategy(node.id, soft=False)
    task = ray.remote(_passes_memory_check).options(
        num_cpus=0, max_retries=0, scheduling_strategy=on_that_node
    )
    try:
        passes: bool = ray.get(task.remote(launch))
    except RayError:  # the node has just gone
        return False
    return passes


def _passes_memory_check(launch: Launch) -> bool:
    try:
        check_memory(Pair.open(launch.config, launch.base), [launch.spec])
    except DeployError:
        return False
    return True
