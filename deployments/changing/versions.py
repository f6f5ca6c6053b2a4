"""Read, build and deploy Serve's deployments with their versions, which decide whether replicas restart.

Serve has only private interfaces for that. As in `deployments/ray_internals.py`, each function says which
behaviour it relies on. `tests/served/test_rollouts.py` fails when an upgrade of Ray changes that.
"""

import copy
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from foredraft.cluster.policies.rollout import Rollout
from foredraft.deployments.ray_internals import serve_client, serve_controller

if TYPE_CHECKING:
    from ray import ObjectRef
    from ray.serve import Application
    from ray.serve._private.common import DeploymentID
    from ray.serve._private.config import DeploymentConfig, ReplicaConfig
    from ray.serve._private.deployment_info import DeploymentInfo
    from ray.serve.schema import ServeApplicationSchema

    from foredraft.cluster.config.live import Settings


@dataclass(frozen=True)
class ResourceDemand:
    """What an actor asks Ray for. It tells apart two pools that need as many GPUs, of different kinds."""

    resources: dict[str, float]
    label_values: dict[str, set[str]]  # those that its first selector names, by the label


def unmet_demands() -> list[ResourceDemand]:
    """Return the demand of each actor or task that waits because no node has room for it.

    Relies on the state that Ray keeps for its autoscaler, whether or not one runs. That leaves out an actor
    which holds its resources, and waits only for its process or its runtime environment. The implicit
    resource by which Serve enforces `max_replicas_per_node` is left out of each demand.
    """
    from ray.autoscaler.v2.sdk import get_cluster_resource_state
    from ray.experimental.internal_kv import internal_kv_get_gcs_client
    from ray.serve._private.deployment_scheduler import IMPLICIT_RESOURCE_PREFIX

    state = get_cluster_resource_state(internal_kv_get_gcs_client())
    demands = []
    for waiting in state.pending_resource_requests:
        selectors = waiting.request.label_selectors
        constraints = selectors[0].label_constraints if selectors else []
        label_values = {each.label_key: set(each.label_values) for each in constraints}
        bundle = waiting.request.resources_bundle
        resources = {name: bundle[name] for name in bundle if not name.startswith(IMPLICIT_RESOURCE_PREFIX)}
        demands += [ResourceDemand(resources, label_values)] * waiting.count
    return demands


def controller_runtime_env() -> dict[str, object]:
    """Return the runtime environment that Serve's build tasks and replicas inherit from its controller."""
    import ray

    def read(controller: object) -> dict[str, object]:
        return dict(ray.get_runtime_context().runtime_env)

    answer: ObjectRef[dict[str, object]] = serve_controller().__ray_call__.remote(read)
    return ray.get(answer)


@dataclass(frozen=True)
class VersionedDeployment:
    """A deployment as Serve's controller keeps it.

    Serve restarts a deployment's replicas when its `version` or its actor options change, and otherwise
    reconfigures them. Its public interfaces give no way to keep a version.
    """

    name: str
    version: str
    _config: "DeploymentConfig"
    _replica: "ReplicaConfig"

    @property
    def init_args(self) -> tuple[object, ...]:
        return tuple(self._replica.init_args or ())

    @property
    def user_config(self) -> "Settings | None":
        user_config: Settings | None = self._config.user_config
        return user_config

    @property
    def min_replicas(self) -> int:
        autoscaling = self._config.autoscaling_config
        return autoscaling.min_replicas if autoscaling else self._config.num_replicas or 0

    @property
    def max_replicas(self) -> int:
        autoscaling = self._config.autoscaling_config
        return autoscaling.max_replicas if autoscaling else self.min_replicas

    @property
    def rollout(self) -> Rollout:
        return Rollout(self._config.max_surge_percent, self._config.rolling_update_percentage)

    @property
    def resources(self) -> dict[str, float]:
        """What Ray reserves for each replica, such as `GPU`."""
        return dict(self._replica.resource_dict)

    @property
    def share_of_node(self) -> float:
        """What each replica takes of a node's `max_replicas_per_node`, which is nothing if that is unset."""
        most = self._replica.max_replicas_per_node
        return 1 / most if most else 0

    @property
    def demand(self) -> ResourceDemand:
        """What each replica asks for, as `unmet_demands` would list it."""
        resources = {name: amount for name, amount in self.resources.items() if amount}
        selector = self._replica.ray_actor_options.get("label_selector") or {}
        label_values = {label: _values_named(condition) for label, condition in selector.items()}
        return ResourceDemand(resources, label_values)

    def options_that_restart(self) -> dict[str, object]:
        """Return the options of which any change restarts the replicas, with the actor's among them."""
        replica = self._replica
        others = {
            "placement_group_bundles": replica.placement_group_bundles,
            "placement_group_strategy": replica.placement_group_strategy,
            "placement_group_bundle_label_selector": replica.placement_group_bundle_label_selector,
            "max_replicas_per_node": replica.max_replicas_per_node,
            "gang_scheduling_config": self._config.gang_scheduling_config,
        }
        return {**replica.ray_actor_options, **others}

    def options_in_place(self) -> dict[str, object]:
        """Return the options that change under running replicas, but for those of the rollout."""
        left_out = {
            "version",
            "user_configured_option_names",
            "max_surge_percent",
            "rolling_update_percentage",
        }
        return self._config.model_dump(exclude=left_out)

    def is_like(self, other: "VersionedDeployment") -> bool:
        """Return whether handing Serve one in place of the other would change nothing."""
        has_same_options = self.options_in_place() == other.options_in_place()
        return has_same_options and self.version == other.version and self.rollout == other.rollout

    def keeping_replicas_of(self, running: "VersionedDeployment") -> "VersionedDeployment":
        """Return this deployment with the version and the actor options of a running one."""
        replica = copy.copy(self._replica)
        replica.ray_actor_options = running._replica.ray_actor_options
        return replace(self, version=running.version, _replica=replica)

    def with_rollout(self, rollout: Rollout) -> "VersionedDeployment":
        options = {
            "max_surge_percent": rollout.surge_percent,
            "rolling_update_percentage": rollout.stop_share,
        }
        return replace(self, _config=self._config.model_copy(update=options))


def _values_named(condition: str) -> set[str]:
    """Return the values in one of a label selector's conditions, such as `a`, `!a` or `!in(a, b)`."""
    listed = condition.removeprefix("!").removeprefix("in(").removesuffix(")")
    return {value.strip() for value in listed.split(",")}


def fetch_deployments(app_name: str) -> dict[str, VersionedDeployment]:
    """Return an application's deployments by name, as they were last deployed.

    Relies on the controller's `list_deployments_internal`, which has them even while a later config is being
    built or has been refused.
    """
    import ray

    answer: ObjectRef[dict[DeploymentID, tuple[DeploymentInfo, str | None]]]
    answer = serve_controller().list_deployments_internal.remote()
    everywhere = ray.get(answer)
    return {
        key.name: VersionedDeployment(
            key.name, info.version or "", info.deployment_config, info.replica_config
        )
        for key, (info, _) in everywhere.items()
        if key.app_name == app_name
    }


def is_removed(app_name: str, name: str) -> bool:
    """Return whether Serve has begun to remove a deployment, and so replaces none of its replicas any more.

    Relies on the controller's `get_deployment_status`, since the public status leaves such a deployment out.
    """
    import ray
    from ray.serve._private.common import DeploymentStatusInfo, DeploymentStatusTrigger
    from ray.serve.generated import serve_pb2

    answer: ObjectRef[bytes | None] = serve_controller().get_deployment_status.remote(name, app_name)
    encoded = ray.get(answer)
    if encoded is None:
        return True
    status = DeploymentStatusInfo.from_proto(serve_pb2.DeploymentStatusInfo.FromString(encoded))
    return status.status_trigger is DeploymentStatusTrigger.DELETING


def build_deployments(
    app: "Application", entry: "ServeApplicationSchema", runtime_env: Mapping[str, object]
) -> dict[str, VersionedDeployment]:
    """Return an application's deployments by name, under a new version, with a config entry's overrides.

    Relies on these being the steps of Serve's own build task, if that ran in `runtime_env`.
    """
    from ray.serve._private.application_state import override_deployment_info
    from ray.serve._private.build_app import build_app
    from ray.serve._private.config import ReplicaConfig
    from ray.serve._private.deployment_info import DeploymentInfo

    version = uuid.uuid4().hex
    built = build_app(app, name=entry.name, default_runtime_env=dict(runtime_env))
    infos = {}
    for each in built.deployments:
        # In its wire format, as in the controller, since copying a live handle would connect it.
        replica = ReplicaConfig.from_proto_bytes(each._replica_config.to_proto_bytes())
        infos[each.name] = DeploymentInfo(
            each._deployment_config, replica, start_time_ms=0, deployer_job_id=""
        )
    deployments = {}
    for name, info in override_deployment_info(infos, entry).items():
        config = info.deployment_config
        if config.logging_config is None and entry.logging_config:
            config.logging_config = entry.logging_config.model_dump()
        # Through Serve's wire format and back, so that it compares with what the controller holds.
        config = type(config).from_proto_bytes(config.to_proto_bytes())
        deployments[name] = VersionedDeployment(name, version, config, info.replica_config)
    return deployments


def deploy(entry: "ServeApplicationSchema", ingress: str, deployments: Iterable[VersionedDeployment]) -> None:
    """Make these deployments the application that a config entry names, and do not wait for them.

    Relies on the private client's `deploy_applications` keeping each deployment's version.
    """
    from ray.serve import Deployment
    from ray.serve._private.build_app import BuiltApplication

    app = BuiltApplication(
        name=entry.name,
        route_prefix=entry.route_prefix,
        logging_config=None,
        ingress_deployment_name=ingress,
        deployments=[
            Deployment(each.name, each._config, each._replica, each.version, _internal=True)
            for each in deployments
        ],
        deployment_handles={},
        external_scaler_enabled=entry.external_scaler_enabled,
    )
    serve_client().deploy_applications(
        [app], wait_for_ingress_deployment_creation=False, wait_for_applications_running=False
    )
    _forget_stored_config(entry.name)


def _forget_stored_config(app_name: str) -> None:
    """Take an application out of the config that Serve has stored, and leave the others as they are.

    A controller that restarts deploys that config again, which would undo whatever was deployed since.
    Relies on a config leaving alone the applications that were last deployed without one.
    """
    from ray.serve.schema import ServeDeploySchema

    client = serve_client()
    details = client.get_serve_details()
    stored = {
        name: app["deployed_app_config"]
        for name, app in details["applications"].items()
        if app.get("deployed_app_config") and app["status"] != "DELETING"
    }
    if app_name in stored:
        others = [stored[name] for name in stored if details["applications"][name]["source"] == "declarative"]
        client.deploy_apps(
            ServeDeploySchema(applications=others, target_capacity=details.get("target_capacity"))
        )
