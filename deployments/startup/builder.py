"""Build the Serve application from its configuration.

The application is one gateway in front of a pool of targets for each kind of hardware, and behind those a
pool of drafters if they are disaggregated.
"""

import logging
import math
import os
from collections.abc import Sequence
from pathlib import Path

from ray.serve import Application

from foredraft.cluster.config import Config
from foredraft.cluster.config.secret_names import looks_like_secret
from foredraft.cluster.placement.hardware import Node
from foredraft.cluster.placement.pools import DeploymentSpec, deployment_specs
from foredraft.cluster.placement.seating import Placement, place
from foredraft.deployments.drafter import Drafter
from foredraft.deployments.gateway.deployment import Gateway
from foredraft.deployments.gateway.http import API_KEY_VARIABLE, key_digest
from foredraft.deployments.launch import Launch, with_absolute_trace_directory
from foredraft.deployments.startup.nodes import joined_cluster, this_machine, under_serve_run
from foredraft.deployments.startup.refusal import refuse_for_cluster, refuse_on_this_machine
from foredraft.deployments.startup.serve_options import gateway_deployment, pool_deployment
from foredraft.deployments.target.deployment import Target


def build_app(config: Config) -> Application:
    """Check the config, place its replicas, and bind its deployments. Raises DeployError to refuse it."""
    _warn_of_secrets(config)
    with joined_cluster() as cluster:
        nodes = cluster or [this_machine()]
        wanted = deployment_specs(config, nodes)
        placement = place(wanted, nodes)
        if cluster is None and under_serve_run():
            refuse_on_this_machine(config, wanted, placement)
        else:
            refuse_for_cluster(config, wanted, placement, cluster)

    config = with_absolute_trace_directory(config, Path.cwd())
    pools = _bind_pools(config, wanted, nodes=nodes, placement=placement)
    return bind_gateway(config, wanted, pools)


def bind_gateway(config: Config, wanted: list[DeploymentSpec], pools: dict[str, Application]) -> Application:
    """Put a gateway in front of these pools. It is given the API key's digest, and never the key."""
    key = os.environ.get(API_KEY_VARIABLE)
    digest = key_digest(key) if key else None
    return gateway_deployment(Gateway, config).bind(config, digest, wanted, pools)


def _bind_pools(
    config: Config, wanted: list[DeploymentSpec], nodes: Sequence[Node], placement: Placement
) -> dict[str, Application]:
    """Each pool, by its deployment's name. Every target is given the pool of drafters, if there is one."""

    def bind(replica_class: type, spec: DeploymentSpec, *arguments: Application | None) -> Application:
        threads = _cpu_threads(spec, wanted, nodes)
        launch = Launch(config=config, spec=spec, cpu_threads=threads, base=Path.cwd())
        preferred_nodes = placement.order.get(spec.name, [])
        return pool_deployment(replica_class, config, spec, preferred_nodes).bind(launch, *arguments)

    drafter_pools = {spec.name: bind(Drafter, spec) for spec in wanted if spec.is_drafter}
    drafters = next(iter(drafter_pools.values()), None)
    target_pools = {spec.name: bind(Target, spec, drafters) for spec in wanted if not spec.is_drafter}
    return target_pools | drafter_pools


def _warn_of_secrets(config: Config) -> None:
    for pool in (config.target, config.drafter):
        for name, value in [*pool.env.items(), *pool.engine_args.items()]:
            if looks_like_secret(name, value):
                logging.getLogger("ray.serve").warning(
                    "%s looks like a secret, and Serve logs an application's arguments as they are written. "
                    "Set it in the nodes' environment instead.",
                    name,
                )


def _cpu_threads(spec: DeploymentSpec, wanted: list[DeploymentSpec], nodes: Sequence[Node]) -> int | None:
    """The threads of each rank of a replica, or None if it uses a GPU.

    Unless its pool reserves cores, all the ranks on a machine split that machine's cores.
    """
    if not spec.on_cpu:
        return None
    if spec.pool.cpus:
        return max(spec.pool.cpus // spec.pool.ranks, 1)

    # A drafter runs while its target waits, but idle threads spin, so it needs cores of its own too.
    all_ranks = sum(other.pool.max_replicas * other.pool.ranks for other in wanted if other.on_cpu)
    with_cores = [node for node in nodes if node.cpus]
    machines = max(len({node.name for node in with_cores}), 1)
    ranks_on_a_machine = max(math.ceil(all_ranks / machines), spec.pool.ranks)
    fewest_cores = min((node.cpus for node in with_cores), default=1)
    return max(fewest_cores // ranks_on_a_machine, 1)
