"""How the replicas that compute on the CPU share their machines' cores."""

import math
from collections.abc import Sequence

from foredraft.cluster.placement.hardware import Node
from foredraft.cluster.placement.pools import DeploymentSpec


def cpu_threads(spec: DeploymentSpec, wanted: Sequence[DeploymentSpec], nodes: Sequence[Node]) -> int | None:
    """The threads of each rank of a replica, or None if it uses a GPU.

    Unless its pool reserves cores, all the ranks on a machine split that machine's cores. A trainer that
    reserves none takes none from the others, and computes on all of them whenever they are idle.
    """
    if not spec.on_cpu:
        return None
    if spec.pool.cpus:
        return max(spec.pool.cpus // spec.pool.ranks, 1)

    # A drafter runs while its target waits, but idle threads spin, so it needs cores of its own too.
    computing = [other for other in wanted if other.on_cpu and (other.pool.cpus or not other.is_for_learning)]
    if spec.is_for_learning:
        computing = [spec]
    all_ranks = sum(other.pool.max_replicas * other.pool.ranks for other in computing)
    with_cores = [node for node in nodes if node.cpus]
    machines = max(len({node.name for node in with_cores}), 1)
    ranks_on_a_machine = max(math.ceil(all_ranks / machines), spec.pool.ranks)
    fewest_cores = min((node.cpus for node in with_cores), default=1)
    return max(fewest_cores // ranks_on_a_machine, 1)
