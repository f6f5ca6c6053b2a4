"""The options that Serve gets for each deployment: its resources, its nodes, its scaling and its timeouts."""

from ray import serve
from ray.serve import Deployment
from ray.serve.config import AutoscalingConfig, AutoscalingPolicy

from foredraft.cluster.config import Config, Pool
from foredraft.cluster.placement.hardware import Hardware, Node, selectors
from foredraft.cluster.placement.pools import DeploymentSpec
from foredraft.deployments.autoscaling import REPORT_SECONDS, ScalingPolicy
from foredraft.deployments.messages import GATEWAY
from foredraft.deployments.ray_internals import HEAD_NODE_RESOURCE
from foredraft.deployments.router import NamedReplicaRouter

LabelSelector = dict[str, str]  # Ray's: a condition on each of some node labels

_NODE_ID_LABEL = "ray.io/node-id"
_MOST_RANKED_NODES = 64  # any further ones share the last rank

_UNLIMITED_REQUESTS = 1_000_000  # the gateway bounds the queue, where Serve would let it grow unseen
_HEALTH_CHECK_SECONDS = 2
_DRAFTER_SHUTDOWN_SECONDS = 20
_DRAIN_POLL_SECONDS = 0.2
_REPORTS_TO_LOOK_BACK = 5

# The gateway never blocks, so its messages need not cross between threads.
_ONE_EVENT_LOOP = {
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
}


def gateway_deployment(gateway_class: type, config: Config) -> Deployment:
    """The gateway's deployment, which is one replica on the head node.

    It holds every stream's state, so it must not be lost with a target's node.
    """
    actor_options = {
        "num_cpus": 0,
        "resources": {HEAD_NODE_RESOURCE: 0.001},
        "runtime_env": {"env_vars": _ONE_EVENT_LOOP},
    }
    return serve.deployment(
        gateway_class,
        name=GATEWAY,
        ray_actor_options=actor_options,
        max_ongoing_requests=_UNLIMITED_REQUESTS,
        graceful_shutdown_timeout_s=config.limits.drain_s,
        graceful_shutdown_wait_loop_s=_DRAIN_POLL_SECONDS,
    )


def pool_deployment(
    replica_class: type, config: Config, spec: DeploymentSpec, preferred_nodes: list[Node]
) -> Deployment:
    """The deployment of a pool of targets or of drafters."""
    pool = spec.pool
    deployment = serve.deployment(
        replica_class,
        name=spec.name,
        ray_actor_options=_actor_options(spec, preferred_nodes),
        max_ongoing_requests=_UNLIMITED_REQUESTS,
        health_check_period_s=_HEALTH_CHECK_SECONDS,
        graceful_shutdown_timeout_s=_DRAFTER_SHUTDOWN_SECONDS if spec.is_drafter else config.limits.drain_s,
        graceful_shutdown_wait_loop_s=_DRAIN_POLL_SECONDS,
        max_constructor_retry_count=max(pool.min_replicas, 1),
        logging_config={"enable_access_log": False},
        request_router_config={"request_router_class": NamedReplicaRouter},
    )
    if pool.min_replicas == pool.max_replicas:
        return deployment.options(num_replicas=pool.min_replicas)
    return deployment.options(autoscaling_config=_autoscaling(pool, config.slo.attainment))


def _autoscaling(pool: Pool, attainment: float) -> AutoscalingConfig:
    return AutoscalingConfig(
        min_replicas=pool.min_replicas,
        max_replicas=pool.max_replicas,
        upscale_delay_s=pool.upscale_delay_s,
        downscale_delay_s=pool.downscale_delay_s,
        metrics_interval_s=REPORT_SECONDS,
        look_back_period_s=_REPORTS_TO_LOOK_BACK * REPORT_SECONDS,
        policy=AutoscalingPolicy(policy_function=ScalingPolicy, policy_kwargs={"attainment": attainment}),
    )


def _actor_options(spec: DeploymentSpec, preferred_nodes: list[Node]) -> dict[str, object]:
    """A replica's resources and nodes. One actor holds all of its GPUs, which keeps its ranks on one node."""
    options: dict[str, object] = {"num_cpus": spec.pool.cpus or 0, "num_gpus": spec.gpus}
    if spec.gpus:
        node_ids = [node.id for node in preferred_nodes if node.id]
        fallbacks = _fallback_selectors(spec.hardware, node_ids)
        options["label_selector"] = _first_selector(spec.hardware, node_ids)
        options["fallback_strategy"] = [{"label_selector": selector} for selector in fallbacks]
    return options


def _first_selector(hardware: Hardware, node_ids: list[str]) -> LabelSelector:
    """The selector for the first of these nodes, or for one of this kind that joins later.

    Ray fails a replica, where it should wait, if its first selector names a node that is gone or too small.
    So this one names the other nodes, to exclude them.
    """
    selector = dict(_selectors_of_kind(hardware)[0])
    others = node_ids[1:]
    if others:
        selector[_NODE_ID_LABEL] = f"!in({','.join(others)})"
    return selector


def _fallback_selectors(hardware: Hardware, node_ids: list[str]) -> list[LabelSelector]:
    """The selectors for each of these nodes in turn, and then for any node of this kind."""
    fallbacks = [{_NODE_ID_LABEL: node_id} for node_id in node_ids[:_MOST_RANKED_NODES]]
    if len(node_ids) > _MOST_RANKED_NODES:
        fallbacks.append({_NODE_ID_LABEL: f"in({','.join(node_ids)})"})
    return fallbacks + _selectors_of_kind(hardware)


def _selectors_of_kind(hardware: Hardware) -> list[LabelSelector]:
    any_node: LabelSelector = {}
    return selectors(hardware) or [any_node]
