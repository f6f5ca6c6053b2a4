"""Build the Serve application from its configuration.

The application is its gateways in front of a pool of targets for each kind of hardware, and behind those a
pool of drafters if they are disaggregated. One that learns also has a trainer and a registry. A door is
gateways alone.
"""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from ray.serve import Application

from foredraft.cluster.config import Config, DrafterPool, Speculation
from foredraft.cluster.config.door import DoorConfig, door_settings
from foredraft.cluster.config.http_options import API_KEY_VARIABLE
from foredraft.cluster.config.live import NAMED_IN_USER_CONFIG, live_settings
from foredraft.cluster.config.secret_names import holds_a_secret
from foredraft.cluster.placement.auto_hardware import describe_auto_hardware
from foredraft.cluster.placement.gateways import application_bounds, door_bounds
from foredraft.cluster.placement.hardware import Node
from foredraft.cluster.placement.pools import DRAFTER, REGISTRY, TRAINER, DeploymentSpec, deployment_specs
from foredraft.cluster.placement.seating import place
from foredraft.deployments.drafter import Drafter
from foredraft.deployments.gateway.access import key_digest
from foredraft.deployments.gateway.deployment import Gateway
from foredraft.deployments.gateway.door import Door
from foredraft.deployments.launch import Launch, with_absolute_trace_directory
from foredraft.deployments.learning.registry import Registry
from foredraft.deployments.learning.trainer import Trainer
from foredraft.deployments.startup.nodes import joined_cluster, running_cluster, this_machine, under_serve_run
from foredraft.deployments.startup.refusal import refuse_for_cluster, refuse_on_this_machine
from foredraft.deployments.startup.serve_options import gateway_deployment, pool_deployment
from foredraft.deployments.target.deployment import Target
from foredraft.drafters.checkpoints.review import Review


def build_app(config: Config) -> Application:
    """Check the config, place its replicas, and bind its deployments. Raises DeployError to refuse it."""
    _warn_of_secrets(config)
    with joined_cluster() as cluster:
        nodes = cluster or [this_machine()]
        wanted = deployment_specs(config, nodes)
        auto_note = describe_auto_hardware(config, cluster) if cluster else None
        if auto_note is not None:
            logging.getLogger("ray.serve").warning(auto_note)
        if cluster is None and under_serve_run():
            refuse_on_this_machine(config, wanted, place(wanted, nodes))
        else:
            check_for_cluster(config, wanted, cluster, Path.cwd())
    return bind_app(config, wanted, nodes, base=Path.cwd(), api_key_digest=local_key_digest())


def check_for_cluster(
    config: Config,
    wanted: list[DeploymentSpec],
    nodes: Sequence[Node] | None,
    base: Path,
    needs_hub: bool = False,
) -> Review:
    """Raise `DeployError` if the config cannot run on these nodes, or on a cluster of which none is known.

    The findings that it returns say which checks could not be made.
    """
    if config.speculation.model == NAMED_IN_USER_CONFIG:
        # The builder cannot see that drafter. `foredraft apply --print` checks it, as do its replicas.
        without_drafter = {"speculation": Speculation(method="none"), "drafter": DrafterPool()}
        config = config.model_copy(update={"placement": "colocated", **without_drafter})
        wanted = [spec for spec in wanted if not spec.is_drafter]
    placement = place(wanted, nodes or [this_machine()])
    return refuse_for_cluster(config, wanted, placement, nodes, base, needs_hub)


def bind_app(
    config: Config,
    wanted: list[DeploymentSpec],
    nodes: Sequence[Node],
    base: Path,
    api_key_digest: bytes | None,
) -> Application:
    """Bind the deployments of a checked config. Every target is given the drafters, if there are any."""
    config = with_absolute_trace_directory(config, base)
    placement = place(wanted, nodes)

    def bind(replica_class: type, spec: DeploymentSpec, *arguments: Application | None) -> Application:
        launch = Launch(config=config, spec=spec, base=base, pools=wanted, nodes=nodes)
        preferred_nodes = placement.order.get(spec.name, [])
        return pool_deployment(replica_class, config, spec, preferred_nodes).bind(launch, *arguments)

    specs = {spec.name: spec for spec in wanted}
    pools: dict[str, Application] = {}
    behind_drafters: list[Application] = []
    for_learning: list[Application] = []
    if config.learning is not None:
        pools[REGISTRY] = bind(Registry, specs[REGISTRY])
        pools[TRAINER] = bind(Trainer, specs[TRAINER], pools[REGISTRY])
        behind_drafters = [pools[REGISTRY]]
        for_learning = [pools[REGISTRY], pools[TRAINER]]
    if DRAFTER in specs:
        pools[DRAFTER] = bind(Drafter, specs[DRAFTER], *behind_drafters)
    behind_targets = [pools.get(DRAFTER), *for_learning]
    pools |= {spec.name: bind(Target, spec, *behind_targets) for spec in wanted if spec.is_target}
    bounds = application_bounds(config.gateway, wanted, nodes)
    gateways = gateway_deployment(
        Gateway, config.gateway, bounds, live_settings(config), config.limits.drain_s
    )
    # A gateway is given the API key's digest, and never the key.
    return gateways.bind(config, api_key_digest, wanted, pools, base)


def build_door(config: DoorConfig) -> Application:
    """Bind a door for the cluster that it will run on."""
    return bind_door(config, running_cluster() or [this_machine()], local_key_digest())


def bind_door(config: DoorConfig, nodes: Sequence[Node], api_key_digest: bytes | None) -> Application:
    """Bind a door's gateways. They find their applications as those start, so none is checked here."""
    bounds = door_bounds(config.gateway, nodes)
    gateways = gateway_deployment(Door, config.gateway, bounds, door_settings(config), config.drain_s)
    return gateways.bind(config, api_key_digest)


def local_key_digest() -> bytes | None:
    """Return the digest of the API key in this process's environment, if there is one."""
    key = os.environ.get(API_KEY_VARIABLE)
    return key_digest(key) if key else None


def _warn_of_secrets(config: Config) -> None:
    for pool in (config.target, config.drafter):
        for name, value in [*pool.env.items(), *pool.engine_args.items()]:
            if holds_a_secret(name, value):
                logging.getLogger("ray.serve").warning(
                    "%s looks like a secret, and Serve logs an application's arguments as they are written. "
                    "Set it in the nodes' environment instead.",
                    name,
                )
