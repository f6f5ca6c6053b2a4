"""Build the Serve application from its configuration."""

import os
from pathlib import Path
from typing import Any

from ray import serve
from ray.serve.config import HTTPOptions

from foredraft.cluster.config import Config, Pool
from foredraft.cluster.errors import DeployError
from foredraft.cluster.hardware import CPU, resolve, selectors
from foredraft.deployments import preflight
from foredraft.deployments.gateway import Gateway
from foredraft.deployments.http import API_KEY_VARIABLE, key_digest
from foredraft.deployments.messages import GATEWAY, TARGET
from foredraft.deployments.nodes import running_cluster, this_machine, under_serve_run
from foredraft.deployments.replica import Launch
from foredraft.deployments.target import Target
from foredraft.engine.options import cache_bytes


def _check_this_machine(config: Config, on_cpu: bool) -> None:
    """Fail before Ray starts. Replicas check again, each on its own node."""
    http, models = HTTPOptions(), preflight.checkpoints(config, Path.cwd())
    for model in models:
        preflight.check_model(*model, token=config.target.env.get("HF_TOKEN"))
    if on_cpu:
        cache = cache_bytes(config.target.engine_args) * config.target.ranks
        preflight.check_memory(models, cache, preflight.available_memory())
    preflight.check_port(http.host, http.port)


def _scaling(pool: Pool) -> dict[str, Any]:
    if pool.min_replicas == pool.max_replicas:
        return {"num_replicas": pool.min_replicas}
    bounds = {"min_replicas": pool.min_replicas, "max_replicas": pool.max_replicas}
    return {"autoscaling_config": bounds | {"target_ongoing_requests": 32}}


def build_app(config: Config) -> Any:
    if config.placement != "colocated" or len(config.hardware) > 1:
        raise DeployError("this release serves one colocated target pool")
    cluster = running_cluster()
    nodes = cluster or [this_machine()]
    hardware, pool = resolve(config.hardware[0], nodes), config.target
    if cluster is None and under_serve_run():
        _check_this_machine(config, hardware == CPU)
    if directory := config.tracing.directory:
        tracing = config.tracing.model_copy(update={"directory": directory.expanduser().absolute()})
        config = config.model_copy(update={"tracing": tracing})

    actor: dict[str, Any] = {"num_cpus": pool.cpus or 0}
    threads = None
    if hardware == CPU:
        cpus = pool.cpus or min(node.cpus for node in nodes if node.cpus) // -(
            -pool.max_replicas // len(nodes)
        )
        threads = max(1, cpus // pool.ranks)
    else:
        actor["num_gpus"] = pool.ranks
        if choices := selectors(hardware):
            actor |= {
                "label_selector": choices[0],
                "fallback_strategy": [{"label_selector": c} for c in choices[1:]],
            }
    target = serve.deployment(
        Target,
        name=TARGET,
        ray_actor_options=actor,
        max_ongoing_requests=1024,
        **_scaling(pool),
        max_constructor_retry_count=1,
        graceful_shutdown_wait_loop_s=0.2,
        logging_config={"enable_access_log": False},
    ).bind(Launch(config, hardware, threads, Path.cwd()))
    key = os.environ.get(API_KEY_VARIABLE)
    gateway = serve.deployment(
        Gateway,
        name=GATEWAY,
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=10_000,
        graceful_shutdown_wait_loop_s=0.2,
    )
    return gateway.bind(config, key_digest(key) if key else None, target)
