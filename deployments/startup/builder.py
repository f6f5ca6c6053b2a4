"""Build the Serve application from its configuration."""

import hmac
import logging
import os
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ray import serve
from ray.experimental.internal_kv import _internal_kv_get, _internal_kv_put

from foredraft.cluster.config import Config
from foredraft.cluster.config.secret_names import looks_like_secret
from foredraft.cluster.placement.hardware import Node, selectors
from foredraft.cluster.placement.pools import DeploymentSpec, deployment_specs
from foredraft.cluster.placement.seating import place
from foredraft.deployments.autoscaling import REPORT_SECONDS, ScalingPolicy
from foredraft.deployments.drafter import Drafter
from foredraft.deployments.gateway.deployment import Gateway
from foredraft.deployments.gateway.http import API_KEY_VARIABLE, key_digest
from foredraft.deployments.messages import GATEWAY
from foredraft.deployments.replica import Launch
from foredraft.deployments.router import NamedReplicaRouter
from foredraft.deployments.startup.nodes import joined_cluster, this_machine, under_serve_run
from foredraft.deployments.startup.refusal import refuse_for_cluster, refuse_on_this_machine
from foredraft.deployments.target.deployment import Target

_NODE_LABEL = "ray.io/node-id"
_MOST_PREFERENCES = 64
_NO_LIMIT = 1_000_000  # the gateway bounds the queue, where Serve would let it grow unseen
# The gateway never blocks, so its messages need not cross between threads.
_ONE_LOOP = {"RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0", "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0"}
# It holds every stream's state, so it must not be lost with a target's node.
_ON_THE_HEAD = {"node:__internal_head__": 0.001}
_SECRET_KEY = "foredraft/drafter-secret"


def _warn_of_secrets(config: Config) -> None:
    for pool in (config.target, config.drafter):
        for name in filter(looks_like_secret, (*pool.env, *pool.engine_args)):
            logging.getLogger("ray.serve").warning(
                "%s looks like a secret, and Serve logs an application's arguments as they are written. "
                "Set it in the nodes' environment instead.",
                name,
            )


def _drafter_secret(config: Config) -> bytes:
    """The same for each build of one config on the connected cluster.

    Deploying the running config again, as after a refused one, builds it again and restarts nothing. A
    replica that starts later must still be admitted by those that ran on.
    """
    _internal_kv_put(_SECRET_KEY, secrets.token_bytes(32), overwrite=False)
    return hmac.digest(_internal_kv_get(_SECRET_KEY), config.model_dump_json().encode(), "sha256")


def _cpu_threads(spec: DeploymentSpec, wanted: list[DeploymentSpec], nodes: Sequence[Node]) -> int | None:
    """Unless cores are reserved, the ranks on a machine split them. None for a replica that uses a GPU."""
    if not spec.on_cpu:
        return None
    if spec.pool.cpus:
        return max(1, spec.pool.cpus // spec.pool.ranks)
    # A drafter runs while its target waits, but idle threads spin, so it needs cores of its own too.
    ranks = sum(d.pool.max_replicas * d.pool.ranks for d in wanted if d.on_cpu)
    machines = len({node.name for node in nodes if node.cpus})
    cores = min((node.cpus for node in nodes if node.cpus), default=1)
    return max(1, cores // max(-(-ranks // max(machines, 1)), spec.pool.ranks))


def _actor_options(spec: DeploymentSpec, order: list[Node]) -> dict[str, Any]:
    """One actor holds all of a replica's GPUs, which keeps its ranks on one node."""
    options: dict[str, Any] = {"num_cpus": spec.pool.cpus or 0, "num_gpus": spec.gpus}
    if not spec.gpus:
        return options
    known, of_its_kind = [node.id for node in order if node.id], selectors(spec.hardware) or [{}]
    # Ray fails a replica, where it should wait, if its first selector names a node that is gone or too
    # small. So the first one names the other nodes, to exclude them.
    first = of_its_kind[0] | ({_NODE_LABEL: f"!in({','.join(known[1:])})"} if known[1:] else {})
    fallbacks = [{_NODE_LABEL: node} for node in known[:_MOST_PREFERENCES]]
    fallbacks += [{_NODE_LABEL: f"in({','.join(known)})"}] * (len(known) > _MOST_PREFERENCES)
    fallbacks += of_its_kind
    return options | {
        "label_selector": first,
        "fallback_strategy": [{"label_selector": each} for each in fallbacks],
    }


def _scaling(config: Config, spec: DeploymentSpec) -> dict[str, Any]:
    pool = spec.pool
    if pool.min_replicas == pool.max_replicas:
        return {"num_replicas": pool.min_replicas}
    policy = {"policy_function": ScalingPolicy, "policy_kwargs": {"attainment": config.slo.attainment}}
    bounds = pool.model_dump(include={"min_replicas", "max_replicas", "upscale_delay_s", "downscale_delay_s"})
    timing = {"metrics_interval_s": REPORT_SECONDS, "look_back_period_s": 5 * REPORT_SECONDS}
    return {"autoscaling_config": bounds | timing | {"policy": policy}}


def build_app(config: Config) -> Any:
    _warn_of_secrets(config)
    with joined_cluster() as cluster:
        nodes = cluster or [this_machine()]
        wanted = deployment_specs(config, nodes)
        placement = place(wanted, nodes)
        if cluster is None and under_serve_run():
            refuse_on_this_machine(config, wanted, placement)
        else:
            refuse_for_cluster(config, wanted, placement, cluster)
        secret = _drafter_secret(config) if cluster else secrets.token_bytes(32)
    if directory := config.tracing.directory:
        tracing = config.tracing.model_copy(update={"directory": directory.expanduser().absolute()})
        config = config.model_copy(update={"tracing": tracing})

    def bind(kind: type, spec: DeploymentSpec, *others: Any) -> Any:
        launch = Launch(config, spec, _cpu_threads(spec, wanted, nodes), Path.cwd(), secret)
        return serve.deployment(
            kind,
            name=spec.name,
            ray_actor_options=_actor_options(spec, placement.order.get(spec.name, [])),
            max_ongoing_requests=_NO_LIMIT,
            health_check_period_s=2,
            graceful_shutdown_timeout_s=20 if spec.is_drafter else config.limits.drain_s,
            max_constructor_retry_count=max(spec.pool.min_replicas, 1),
            graceful_shutdown_wait_loop_s=0.2,
            logging_config={"enable_access_log": False},
            request_router_config={"request_router_class": NamedReplicaRouter},
            **_scaling(config, spec),
        ).bind(launch, *others)

    drafters = next((bind(Drafter, spec) for spec in wanted if spec.is_drafter), None)
    pools = {d.name: drafters if d.is_drafter else bind(Target, d, drafters) for d in wanted}
    return bind_gateway(config, wanted, pools)


def bind_gateway(config: Config, wanted: list[DeploymentSpec], pools: dict[str, Any]) -> Any:
    key = os.environ.get(API_KEY_VARIABLE)
    return serve.deployment(
        Gateway,
        name=GATEWAY,
        ray_actor_options={"num_cpus": 0, "resources": _ON_THE_HEAD, "runtime_env": {"env_vars": _ONE_LOOP}},
        max_ongoing_requests=_NO_LIMIT,
        graceful_shutdown_timeout_s=config.limits.drain_s,
        graceful_shutdown_wait_loop_s=0.2,
    ).bind(config, key_digest(key) if key else None, wanted, pools)
