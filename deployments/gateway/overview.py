"""The gateway's view of its own application, which it fetches from Serve's controller."""

import asyncio
import contextlib
import math
import time

from foredraft.deployments.gateway.serve_details import (
    ApplicationDetails,
    DeploymentDetails,
    HttpDetails,
    InstanceDetails,
    ReplicaDetails,
)
from foredraft.deployments.ray_internals import RunningReplica, fetch_running_replicas, fetch_serve_details

_FRESH_SECONDS = 0.5
_FETCH_SECONDS = 2


class Overview:
    """A cache of Serve's details of one application."""

    def __init__(self, app_name: str) -> None:
        self.app_name = app_name
        self.http = HttpDetails()  # as of the last call of `application`
        self._application = ApplicationDetails()
        self._fetched_at = -math.inf

    async def application(self) -> ApplicationDetails:
        """Return the application's details. Serving outlives the controller, so they may be stale."""
        if time.monotonic() - self._fetched_at > _FRESH_SECONDS:
            self._fetched_at = time.monotonic()
            with contextlib.suppress(Exception):
                await asyncio.wait_for(self._fetch(), _FETCH_SECONDS)
        return self._application

    async def _fetch(self) -> None:
        instance = InstanceDetails.model_validate(await fetch_serve_details())
        application = ApplicationDetails.model_validate(instance.applications.get(self.app_name, {}))
        if self.app_name in instance.applications and not application.deployments:
            # While a new config is being built, and after that has failed, Serve lists no deployment,
            # though their replicas run on and are replaced if they die.
            running = await fetch_running_replicas(self.app_name)
            application.deployments = {name: _unlisted(replicas) for name, replicas in running.items()}
        self._application = application
        self.http = instance.http_options or HttpDetails()


def _unlisted(running: list[RunningReplica]) -> DeploymentDetails:
    """Return the details of a deployment of which only the running replicas can be seen."""
    replicas = [
        ReplicaDetails(replica_id=each.id, state="RUNNING", node_id=each.node_id, node_ip=each.node_ip)
        for each in running
    ]
    # Serve does not scale meanwhile, so a pool at zero cannot be woken, and must not count as scaled to zero.
    return DeploymentDetails(status="UPDATING", target_num_replicas=max(len(replicas), 1), replicas=replicas)
