"""The options that Serve gets for each deployment: its resources, its nodes, its scaling and its timeouts."""

from ray import serve
from ray.serve import Deployment
from ray.serve.config import AutoscalingConfig, AutoscalingPolicy

from foredraft.cluster.config import Config, Pool
from foredraft.cluster.config.gateways import Gateways
from foredraft.cluster.config.live import Settings, live_settings
from foredraft.cluster.placement.gateways import GatewayBounds
from foredraft.cluster.placement.hardware import Node
from foredraft.cluster.placement.pools import DeploymentSpec
from foredraft.deployments.autoscaling import REPORT_SECONDS, ScalingPolicy
from foredraft.deployments.gateway.pacing import uses_haproxy
from foredraft.deployments.gateway_router import GatewayRouter
from foredraft.deployments.messages import GATEWAY
from foredraft.deployments.ray_internals import HEAD_NODE_RESOURCE
from foredraft.deployments.router import NamedReplicaRouter
from foredraft.deployments.startup.actor_options import actor_options

GATEWAY_SURGE_PERCENT = 100  # a gateway reserves no core, so there is room for its successor
_GATEWAY_BYTES = 200 << 20
_UNLIMITED_REQUESTS = 1_000_000  # the gateway bounds the queue, where Serve would let it grow unseen
_HEALTH_CHECK_SECONDS = 2
# Three checks in a row must time out, so only a replica that answers nothing for two minutes is stopped.
# If it is frozen it cannot drain, and `deployments/watchdog.py` kills it.
_HEALTH_CHECK_TIMEOUT_SECONDS = 40
# Serve allows the lesser of this and three failed starts for each replica that it wants. Its own default, 20,
# would let one lost node end a large pool. `deployments/start_attempt.py` decides how the tries are spent.
_MOST_FAILED_STARTS = 1_000_000
_SHUTDOWN_SECONDS = 20  # of a replica that holds no requests
_DRAIN_POLL_SECONDS = 0.2
_REPORTS_TO_LOOK_BACK = 5

_GATEWAY_ENVIRONMENT = {
    # The gateway never blocks, so its messages need not cross between threads.
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_USE_GRPC_BY_DEFAULT": "0",  # which would limit a call to a target to 4 MiB
}


def gateway_deployment(
    gateway_class: type, given: Gateways, bounds: GatewayBounds, settings: Settings, drain_seconds: float
) -> Deployment:
    """The deployment of an application's gateways, or of a door's."""
    deployment = serve.deployment(
        gateway_class,
        name=GATEWAY,
        ray_actor_options=gateway_actor_options(bounds),
        user_config=settings,
        max_ongoing_requests=_UNLIMITED_REQUESTS,
        max_surge_percent=GATEWAY_SURGE_PERCENT,
        graceful_shutdown_timeout_s=drain_seconds,
        graceful_shutdown_wait_loop_s=_DRAIN_POLL_SECONDS,
    )
    if not uses_haproxy():
        deployment = deployment.options(request_router_config={"request_router_class": GatewayRouter})
    if bounds.least == bounds.most:
        return deployment.options(num_replicas=bounds.least)
    return deployment.options(autoscaling_config=gateway_autoscaling(given, bounds))


def gateway_actor_options(bounds: GatewayBounds) -> dict[str, object]:
    """Several gateways go wherever Serve spreads them. An only one must not be lost with a target's node."""
    options: dict[str, object] = {"num_cpus": 0, "runtime_env": {"env_vars": _GATEWAY_ENVIRONMENT}}
    if bounds.most == 1:
        options["resources"] = {HEAD_NODE_RESOURCE: 0.001}
    else:
        options["memory"] = _GATEWAY_BYTES  # Ray puts an actor that reserves nothing on a random node
    return options


def gateway_autoscaling(given: Gateways, bounds: GatewayBounds) -> AutoscalingConfig:
    """The gateways scale by Serve's own policy, on the requests that they have in progress."""
    return AutoscalingConfig(
        min_replicas=bounds.least,
        max_replicas=bounds.most,
        target_ongoing_requests=given.target_requests,
        upscale_delay_s=given.upscale_delay_s,
        downscale_delay_s=given.downscale_delay_s,
        metrics_interval_s=REPORT_SECONDS,
        look_back_period_s=_REPORTS_TO_LOOK_BACK * REPORT_SECONDS,
    )


def pool_deployment(
    replica_class: type, config: Config, spec: DeploymentSpec, preferred_nodes: list[Node]
) -> Deployment:
    """The deployment of a pool of targets or of drafters, of the trainer, or of the registry."""
    pool = spec.pool
    deployment = serve.deployment(
        replica_class,
        name=spec.name,
        ray_actor_options=actor_options(spec, preferred_nodes),
        user_config=live_settings(config),
        max_ongoing_requests=_UNLIMITED_REQUESTS,
        health_check_period_s=_HEALTH_CHECK_SECONDS,
        health_check_timeout_s=_HEALTH_CHECK_TIMEOUT_SECONDS,
        graceful_shutdown_timeout_s=config.limits.drain_s if spec.is_target else _SHUTDOWN_SECONDS,
        graceful_shutdown_wait_loop_s=_DRAIN_POLL_SECONDS,
        max_constructor_retry_count=_MOST_FAILED_STARTS,
        logging_config={"enable_access_log": False},
        request_router_config={"request_router_class": NamedReplicaRouter},
    )
    if pool.min_replicas == pool.max_replicas:
        return deployment.options(num_replicas=pool.min_replicas)
    return deployment.options(autoscaling_config=autoscaling(pool))


def autoscaling(pool: Pool) -> AutoscalingConfig:
    """The bounds and the delays of a pool, with the policy that scales it."""
    return AutoscalingConfig(
        min_replicas=pool.min_replicas,
        max_replicas=pool.max_replicas,
        upscale_delay_s=pool.upscale_delay_s,
        downscale_delay_s=pool.downscale_delay_s,
        metrics_interval_s=REPORT_SECONDS,
        look_back_period_s=_REPORTS_TO_LOOK_BACK * REPORT_SECONDS,
        policy=AutoscalingPolicy(policy_function=ScalingPolicy),
    )
