"""A running application as Serve has it: what each deployment was built from, and how its replicas stand."""

import asyncio
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from foredraft.cluster.config import Config
from foredraft.cluster.config.application import takes_every_setting
from foredraft.cluster.config.live import with_settings
from foredraft.cluster.errors import DeployError
from foredraft.cluster.placement.pools import DeploymentSpec
from foredraft.cluster.policies.rollout import RolloutProgress
from foredraft.deployments import ray_internals
from foredraft.deployments.changing import versions
from foredraft.deployments.changing.versions import VersionedDeployment
from foredraft.deployments.gateway.serve_details import (
    ApplicationDetails,
    DeploymentDetails,
    InstanceDetails,
    ReplicaDetails,
)
from foredraft.deployments.launch import Launch, with_absolute_trace_directory
from foredraft.deployments.messages import GATEWAY


@dataclass(frozen=True)
class RunningApplication:
    """One of Foredraft's applications, as it was last deployed."""

    details: ApplicationDetails
    deployments: dict[str, VersionedDeployment]

    @property
    def specs(self) -> list[DeploymentSpec]:
        return [launch.spec for launch in self._launches()]

    @property
    def base(self) -> Path:
        """What its config's relative paths are relative to."""
        return self._launches()[0].base

    @property
    def config(self) -> Config:
        """The gateway's config. Its live settings are current, but what only a pool reads may not be."""
        return with_absolute_trace_directory(config_of(self.deployments[GATEWAY]), self.base)

    @property
    def runtime_env(self) -> object:
        """The runtime environment of its pools."""
        return self.deployments[self.specs[0].name].options_that_restart().get("runtime_env") or {}

    @property
    def api_key_digest(self) -> bytes | None:
        return api_key_digest_of(self.deployments[GATEWAY])

    def _launches(self) -> list[Launch]:
        launches = [launch_of(deployment) for deployment in self.deployments.values()]
        return [launch for launch in launches if launch is not None]


def read_instance() -> InstanceDetails:
    """Return what Serve's controller knows of every application. It waits for one that is restarting."""
    return InstanceDetails.model_validate(asyncio.run(ray_internals.fetch_serve_details()))


def read_details(app_name: str) -> ApplicationDetails:
    """Return Serve's details of an application, which are empty if there is none of this name."""
    return ApplicationDetails.model_validate(read_instance().applications.get(app_name, {}))


def foredraft_applications() -> list[str]:
    """Return the names of the running applications that are Foredraft's."""
    if not ray_internals.is_serve_running():
        return []
    return [name for name in read_instance().applications if _is_foredrafts(versions.fetch_deployments(name))]


def read_application(name: str) -> RunningApplication | None:
    """Return the application of this name, or None if none has replicas to keep.

    Raises `DeployError` if there is one that cannot be changed from here.
    """
    if not ray_internals.is_serve_running():
        return None
    details = read_details(name)
    if details.status == "DELETING":
        raise DeployError(f"{name} is being deleted; try again when `serve status` no longer lists it")
    if details.status == "DEPLOYING" and not details.deployments:
        raise DeployError(f"Serve is still building another config of {name}; try again when it has finished")
    deployments = versions.fetch_deployments(name)
    if not deployments:
        return None

    if not _is_foredrafts(deployments):
        raise DeployError(f"the running application {name} is not Foredraft's; choose another name")
    if not takes_every_setting(cast(Config, deployments[GATEWAY].init_args[0])):
        raise DeployError(
            f"{name} runs an earlier release of Foredraft, whose replicas cannot work with new ones; "
            "run `serve shutdown`, which stops every application, and apply the config again"
        )
    if details.deployments:  # which leave out a pool that has been removed and still drains
        deployments = {pool: deployments[pool] for pool in details.deployments}
    else:  # Serve lists none after it has refused a config, though they run on
        running = asyncio.run(ray_internals.fetch_running_replicas(name))
        details.deployments = {
            pool: DeploymentDetails.of_unlisted(replicas) for pool, replicas in running.items()
        }
    return RunningApplication(details, deployments)


def launch_of(deployment: VersionedDeployment) -> Launch | None:
    """Return what a pool's next replica would start from, or None for the gateway."""
    first_argument = deployment.init_args[0]
    if not isinstance(first_argument, Launch):
        return None
    return first_argument.with_settings(deployment.user_config or {})


def config_of(deployment: VersionedDeployment) -> Config:
    """Return the config that a deployment's replicas follow."""
    launch = launch_of(deployment)
    if launch is not None:
        return launch.config
    config = deployment.init_args[0]
    assert isinstance(config, Config)
    return with_settings(config, deployment.user_config or {})


def api_key_digest_of(gateway: VersionedDeployment) -> bytes | None:
    """Return the digest of the key that a gateway was built to require."""
    _, digest, *_ = gateway.init_args
    return digest if isinstance(digest, bytes) else None


def _is_foredrafts(deployments: Mapping[str, VersionedDeployment]) -> bool:
    arguments = deployments[GATEWAY].init_args if GATEWAY in deployments else ()
    return bool(arguments) and isinstance(arguments[0], Config)


def progress_of(deployment: DeploymentDetails) -> RolloutProgress:
    """Count a deployment's replicas by how far its latest change has come."""
    # One on a draining node takes no part. Serve neither updates nor counts it, and starts its replacement.
    replicas = [replica for replica in deployment.replicas if replica.state != "PENDING_MIGRATION"]
    stages = Counter(_stage(replica, deployment.target_version) for replica in replicas)
    return RolloutProgress(wanted=deployment.target_num_replicas, **stages)


def _stage(replica: ReplicaDetails, target_version: str | None) -> str:
    """Return the field of `RolloutProgress` that counts this replica."""
    if replica.state == "STOPPING":
        return "stopping"
    if replica.state == "STARTING":
        return "loading" if replica.node_id else "unplaced"
    has_settled = replica.state not in ("UPDATING", "RECOVERING")
    return "current" if has_settled and replica.version == target_version else "outdated"
