"""Build the Serve application from its configuration."""

import hmac
import logging
import os
import re
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ray import serve
from ray.experimental.internal_kv import _internal_kv_get, _internal_kv_put

from foredraft.cluster.config import Config
from foredraft.cluster.hardware import Node, selectors
from foredraft.cluster.placement import place
from foredraft.cluster.pools import Demand, demands
from foredraft.deployments.autoscaling import REPORT_SECONDS, ScalingPolicy
from foredraft.deployments.drafter import Drafter
from foredraft.deployments.gateway import Gateway
from foredraft.deployments.http import API_KEY_VARIABLE, key_digest
from foredraft.deployments.messages import GATEWAY
from foredraft.deployments.nodes import joined_cluster, this_machine, under_serve_run
from foredraft.deployments.refusal import refuse_for_cluster, refuse_on_this_machine
from foredraft.deployments.replica import Launch
from foredraft.deployments.router import NamedReplicaRouter
from foredraft.deployments.target import Target

_NODE_LABEL = "ray.io/node-id"
_MOST_PREFERENCES = 64
_NO_LIMIT = 1_000_000  # the gateway bounds the queue, where Serve would let it grow unseen
# The gateway never blocks, so its messages need not cross between threads.
_ONE_LOOP = {"RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0", "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0"}
# It holds every stream's state, so it must not be lost with a target's node.
_ON_THE_HEAD = {"node:__internal_head__": 0.001}
_SECRET_KEY = "foredraft/drafter-secret"
_SECRET_NAME = re.compile(r"(^|_)(token|key|secret|password)$", re.IGNORECASE)


def _warn_of_secrets(config: Config) -> None:
    for pool in (config.target, config.drafter):
        for name in filter(_SECRET_NAME.search, (*pool.env, *pool.engine_args)):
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


def _cpu_threads(demand: Demand, wanted: list[Demand], nodes: Sequence[Node]) -> int | None:
    """Unless cores are reserved, the ranks on a machine split them. None for a replica that uses a GPU."""
    if not demand.on_cpu:
        return None
    if demand.pool.cpus:
        return max(1, demand.pool.cpus // demand.pool.ranks)
    # A drafter runs while its target waits, but idle threads spin, so it needs cores of its own too.
    ranks = sum(d.pool.max_replicas * d.pool.ranks for d in wanted if d.on_cpu)
    machines = len({node.name for node in nodes if node.cpus})
    cores = min((node.cpus for node in nodes if node.cpus), default=1)
    return max(1, cores // max(-(-ranks // max(machines, 1)), demand.pool.ranks))


def _actor_options(demand: Demand, order: list[Node]) -> dict[str, Any]:
    """One actor holds all of a replica's GPUs, which keeps its ranks on one node."""
    options: dict[str, Any] = {"num_cpus": demand.pool.cpus or 0, "num_gpus": demand.gpus}
    if not demand.gpus:
        return options
    known, of_its_kind = [node.id for node in order if node.id], selectors(demand.hardware) or [{}]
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


def _scaling(config: Config, demand: Demand) -> dict[str, Any]:
    pool = demand.pool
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
        wanted = demands(config, nodes)
        placement = place(wanted, nodes)
        if cluster is None and under_serve_run():
            refuse_on_this_machine(config, wanted, placement)
        else:
            refuse_for_cluster(config, wanted, placement, cluster)
        secret = _drafter_secret(config) if cluster else secrets.token_bytes(32)
    if directory := config.tracing.directory:
        tracing = config.tracing.model_copy(update={"directory": directory.expanduser().absolute()})
        config = config.model_copy(update={"tracing": tracing})

    def bind(kind: type, demand: Demand, *others: Any) -> Any:
        launch = Launch(config, demand, _cpu_threads(demand, wanted, nodes), Path.cwd(), secret)
        return serve.deployment(
            kind,
            name=demand.name,
            ray_actor_options=_actor_options(demand, placement.order.get(demand.name, [])),
            max_ongoing_requests=_NO_LIMIT,
            health_check_period_s=2,
            graceful_shutdown_timeout_s=20 if demand.is_drafter else config.limits.drain_s,
            max_constructor_retry_count=max(demand.pool.min_replicas, 1),
            graceful_shutdown_wait_loop_s=0.2,
            logging_config={"enable_access_log": False},
            request_router_config={"request_router_class": NamedReplicaRouter},
            **_scaling(config, demand),
        ).bind(launch, *others)

    drafters = next((bind(Drafter, demand) for demand in wanted if demand.is_drafter), None)
    pools = {d.name: drafters if d.is_drafter else bind(Target, d, drafters) for d in wanted}
    return bind_gateway(config, wanted, pools)


def bind_gateway(config: Config, wanted: list[Demand], pools: dict[str, Any]) -> Any:
    key = os.environ.get(API_KEY_VARIABLE)
    return serve.deployment(
        Gateway,
        name=GATEWAY,
        ray_actor_options={"num_cpus": 0, "resources": _ON_THE_HEAD, "runtime_env": {"env_vars": _ONE_LOOP}},
        max_ongoing_requests=_NO_LIMIT,
        graceful_shutdown_timeout_s=config.limits.drain_s,
        graceful_shutdown_wait_loop_s=0.2,
    ).bind(config, key_digest(key) if key else None, wanted, pools)
