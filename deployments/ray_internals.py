"""The private interfaces of Ray and of Serve that building and serving an application need.

`changing/versions.py` has those that only `foredraft apply` needs, and `api/transports/ray_client.py` those
of the client. `gateway_router.py` has its own, since it runs where Foredraft may not be installed. No other
module imports any.

Each function says which behaviour it relies on, and a test fails when an upgrade of Ray changes that. Each
imports what it needs when it is called, so importing this module costs nothing.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ray.actor import ActorHandle
    from ray.serve._private.client import ServeControllerClient
    from ray.serve._private.replica import ReplicaActor
    from ray.serve.handle import DeploymentHandle
    from ray.util.metrics import Counter

    from foredraft.cluster.config.live import Settings

# Ray gives this resource to the head node alone, so an actor that asks for some of it runs there.
HEAD_NODE_RESOURCE = "node:__internal_head__"
# The namespace in which Serve names its actors.
SERVE_NAMESPACE = "serve"


@dataclass(frozen=True)
class MachineResources:
    """What Ray would offer of this machine if it started a cluster here."""

    resources: dict[str, float]
    labels: dict[str, str]
    gpus: int
    cpus: int


@dataclass(frozen=True)
class RunningReplica:
    """A replica to which Serve's handles send requests."""

    id: str
    node_id: str | None
    node_ip: str | None
    actor_name: str | None = None


def find_cluster_address(address: str | None) -> str | None:
    """Return the address that `ray.init(address)` would join, or None if it would start a new cluster.

    Relies on `ray.init` using the same lookup: `RAY_ADDRESS`, then the cluster that was last started on this
    machine. Raises `ConnectionError` if the address is "auto" and there is no cluster.
    """
    from ray._private.services import get_ray_address_from_environment

    found: str | None = get_ray_address_from_environment(address, None)  # type: ignore[arg-type]
    return found


def detect_machine_resources() -> MachineResources:
    """Return this machine's resources and labels, without starting Ray.

    Relies on `ResourceAndLabelSpec.resolve` being the detection that a starting node runs.
    """
    from ray._private.resource_and_label_spec import ResourceAndLabelSpec

    spec = ResourceAndLabelSpec().resolve(is_head=True, node_ip_address="127.0.0.1")
    return MachineResources(
        resources=spec.to_resource_dict(),
        labels=spec.labels or {},
        gpus=int(spec.num_gpus or 0),
        cpus=int(spec.num_cpus or 0),
    )


def free_resources_by_node() -> dict[str, dict[str, float]]:
    """Return what is not in use on each node of the connected cluster, by the node's id.

    Relies on the keys being the ids that `ray.nodes()` gives. A resource that is used up is left out.
    """
    from ray._private.state import available_resources_per_node

    free: dict[str, dict[str, float]] = available_resources_per_node()
    return free


def started_own_cluster() -> bool:
    """Return whether this process's `ray.init` started the cluster, rather than joining a running one.

    Relies on the driver's node object being marked as the head only in the process that started it.
    """
    from ray._private.worker import global_worker

    node = global_worker.node
    return node is not None and bool(node.head)


def store_get(key: str) -> bytes | None:
    """Return a value from the cluster's key-value store, or None if the key is not there.

    Relies on every process of a cluster seeing one store, whichever job it belongs to.
    """
    from ray.experimental.internal_kv import _internal_kv_get

    value: bytes | None = _internal_kv_get(key)
    return value


def store_put(key: str, value: bytes, overwrite: bool = True) -> None:
    """Put a value in the cluster's key-value store.

    Without `overwrite`, relies on the first value being kept when several processes put the same key.
    """
    from ray.experimental.internal_kv import _internal_kv_put

    _internal_kv_put(key, value, overwrite=overwrite)


def add_to_counter(counter: "Counter", amount: float, tags: dict[str, str] | None = None) -> None:
    """Add an amount to a counter, which exports it even if the amount is zero.

    `Counter.inc` refuses zero. Relies on `Counter._record`, which `inc` calls after that check.
    """
    counter._record(amount, tags)


def starting_user_config() -> "Settings":
    """Return the `user_config` of the replica whose constructor is running.

    Serve passes it to `reconfigure` only after the constructor. Relies on the replica's context holding its
    deployment's config from the start.
    """
    from ray import serve

    user_config: Settings | None = serve.get_replica_context()._deployment_config.user_config
    return user_config or {}


def follow_autoscaling_config() -> None:
    """Make this replica report to the scaling policy if its pool now scales, and stop if it does not.

    Serve decides that only when a replica starts, so a fixed pool that is given bounds would never report.
    Relies on the replica's actor keeping its metrics manager, which has the new autoscaling config by the
    time that `reconfigure` is called.
    """
    import ray

    def follow(actor: "ReplicaActor") -> None:
        metrics = actor._replica_impl._metrics_manager
        if metrics._autoscaling_config is None:
            metrics._event_loop.call_soon_threadsafe(metrics._metrics_pusher.stop_tasks)
        else:
            metrics._event_loop.call_soon_threadsafe(metrics.start_metrics_pusher)

    ray.get_runtime_context().current_actor.__ray_call__.remote(follow)


def serve_client() -> "ServeControllerClient":
    """Return Serve's private client. Relies on it raising if there is no controller."""
    from ray.serve.context import _get_global_client

    client = _get_global_client()
    assert client is not None
    return client


def serve_controller() -> "ActorHandle[object]":
    """Return Serve's controller. Relies on the private client keeping its handle."""
    controller: ActorHandle[object] = serve_client()._controller
    return controller


async def fetch_serve_details() -> Mapping[str, object]:
    """Return what Serve's controller knows of every application, as `ServeInstanceDetails` in a dictionary.

    The public `serve.status()` blocks, and has neither the replicas' nodes nor the HTTP address. Relies on
    the controller's `get_serve_instance_details`, which leaves out the fields that were never set.
    """
    details: Mapping[str, object] = await serve_controller().get_serve_instance_details.remote()
    return details


async def fetch_running_replicas(app_name: str) -> dict[str, list[RunningReplica]]:
    """Return the running replicas of each deployment of an application, by the deployment's name.

    Relies on the controller's `_all_running_replicas`. That is the state which handles follow, so it has the
    replicas even while Serve's details list no deployment.
    """
    everywhere = await serve_controller()._all_running_replicas.remote()
    running: dict[str, list[RunningReplica]] = {}
    for deployment, replicas in everywhere.items():
        if deployment.app_name == app_name:
            running[deployment.name] = [
                RunningReplica(
                    replica.replica_id.unique_id, replica.node_id, replica.node_ip, replica.actor_name
                )
                for replica in replicas
            ]
    return running


def is_serve_running() -> bool:
    """Return whether the connected cluster has Serve's controller. Relies on the private client's lookup.

    Serve would keep the client of a controller that has been shut down. It also keeps one of an earlier
    cluster, if this process had the same job id there. Such a client is dropped.
    """
    import ray
    from ray.serve._private.constants import SERVE_CONTROLLER_NAME
    from ray.serve.context import _disconnect, _get_global_client

    try:
        controller = ray.get_actor(SERVE_CONTROLLER_NAME, SERVE_NAMESPACE)
    except ValueError:
        return False
    client = _get_global_client(raise_if_no_controller_running=False)
    if client is not None and client._controller._actor_id != controller._actor_id:
        _disconnect()
        client = _get_global_client(raise_if_no_controller_running=False)
    return client is not None


def has_ended(actor: "ActorHandle[object]") -> bool:
    """Return whether an actor is dead and will not restart. It asks no other process.

    Relies on Ray telling this process the state of each actor that it has called.
    """
    from ray.core.generated.gcs_pb2 import ActorTableData  # type: ignore[attr-defined]

    return bool(actor._get_local_state() == ActorTableData.DEAD)


def plain_handle(handle: "DeploymentHandle[object]") -> "DeploymentHandle[object]":
    """Return a handle that works on any thread and for calls of any size, whatever the environment says.

    `RAY_SERVE_THROUGHPUT_OPTIMIZED` would tie it to an event loop, and to gRPC's 4 MiB. Relies on `_init`,
    which may be called only once, and on the option `_by_reference`.
    """
    if not handle.is_initialized:
        handle._init(_run_router_in_separate_loop=True)
    return handle.options(_by_reference=True)


def read_arguments(app_name: str, deployment: str) -> tuple[Sequence[object], "Settings"]:
    """Return what a deployment's replicas are constructed with, and its `user_config`. It blocks.

    Relies on the private client's `get_deployment_info`.
    """
    info, _ = serve_client().get_deployment_info(deployment, app_name)
    return info.replica_config.init_args or (), info.deployment_config.user_config or {}


def drain_proxy(node_id: str) -> bool:
    """Make a node's HTTP proxy fail its health route, and return whether it has no request left.

    Serve never drains the head's. Relies on the proxy's `update_draining` and `is_drained`. The latter also
    waits for 30 seconds, in which a load balancer can notice.
    """
    import ray

    proxy = serve_client().get_serve_details().get("proxies", {}).get(node_id)
    if proxy is None:
        return True
    actor = ray.get_actor(proxy["actor_name"], SERVE_NAMESPACE)
    ray.get(actor.update_draining.remote(True))
    return bool(ray.get(actor.is_drained.remote()))
