"""The gateway's view of its own application, which it fetches from Serve's controller."""

import asyncio
import math
import time

from foredraft.deployments.background import FailureLog, SharedCall
from foredraft.deployments.gateway.serve_details import (
    ApplicationDetails,
    DeploymentDetails,
    HttpDetails,
    InstanceDetails,
)
from foredraft.deployments.ray_internals import fetch_running_replicas, fetch_serve_details

_FRESH_SECONDS = 0.5
_WAIT_SECONDS = 1  # for a fetch, after which callers get what was last known
_FETCH_SECONDS = 5


class Overview:
    """A cache of Serve's details of one application."""

    def __init__(self, app_name: str) -> None:
        self.app_name = app_name
        self.http = HttpDetails()  # as of the last call of `application`
        self._application = ApplicationDetails()
        self._asked_at = -math.inf
        self._answered_at = time.monotonic()
        self._failures = FailureLog("Asking Serve's controller for the replicas")
        self._refresh = SharedCall(self._try_to_fetch)

    async def application(self) -> ApplicationDetails:
        """Return the application's details. Serving outlives the controller, so they may be stale."""
        if time.monotonic() - self._asked_at > _FRESH_SECONDS:
            await self._refresh.wait(_WAIT_SECONDS)
        return self._application

    def describe_staleness(self) -> str | None:
        """Return a sentence that says how old the details are and why, if they could not be fetched."""
        cause = self._failures.cause
        if cause is None:
            return None
        age = time.monotonic() - self._answered_at
        return f"The list of replicas is {age:.0f} s old, since asking Serve's controller fails ({cause})"

    async def _try_to_fetch(self) -> None:
        with self._failures.guard():
            await asyncio.wait_for(self._fetch(), _FETCH_SECONDS)
            self._answered_at = time.monotonic()
        self._asked_at = time.monotonic()

    async def _fetch(self) -> None:
        instance = InstanceDetails.model_validate(await fetch_serve_details())
        if self.app_name not in instance.applications:
            raise LookupError(f"it lists no application named {self.app_name!r}")
        application = ApplicationDetails.model_validate(instance.applications[self.app_name])
        if not application.deployments:
            running = await fetch_running_replicas(self.app_name)
            application.deployments = {
                name: DeploymentDetails.of_unlisted(replicas) for name, replicas in running.items()
            }
        self._application = application
        self.http = instance.http_options or HttpDetails()
