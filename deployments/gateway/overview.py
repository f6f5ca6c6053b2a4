"""The gateway's view of an application. It comes from Serve's controller, or by way of the lead gateway."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Mapping

from foredraft.deployments.background import FailureLog, SharedCall
from foredraft.deployments.gateway.serve_details import (
    ApplicationDetails,
    DeploymentDetails,
    HttpDetails,
    InstanceDetails,
)
from foredraft.deployments.ray_internals import fetch_running_replicas, fetch_serve_details

_FRESH_SECONDS = 0.5
_SECOND_HAND_FRESH_SECONDS = 2  # longer than passes between two answers of the lead
_WAIT_SECONDS = 1  # for a fetch, after which callers get what was last known
_FETCH_SECONDS = 5

FetchDetails = Callable[[], Awaitable[Mapping[str, object]]]


class Overview:
    """A cache of Serve's details of one application."""

    def __init__(self, app_name: str, fetch_details: FetchDetails | None = None) -> None:
        """`fetch_details` lets several overviews share their questions to the controller."""
        self.app_name = app_name
        self.http = HttpDetails()  # as of the last fetch
        self.last_known = ApplicationDetails()  # replaced only when it changes
        self.is_gone = False  # the controller says that there is no such application
        self.is_first_hand = False  # `last_known` is the controller's answer to the latest question
        self._fetch_details = fetch_details or fetch_serve_details
        self._fresh_until = -math.inf
        self._answered_at = time.monotonic()
        self._failures = FailureLog(f"Asking Serve's controller for the replicas of {app_name}")
        self._refresh = SharedCall(self._try_to_fetch)

    async def application(self) -> ApplicationDetails:
        """Return the application's details. Serving outlives the controller, so they may be stale."""
        if time.monotonic() > self._fresh_until:
            await self._refresh.wait(_WAIT_SECONDS)
        return self.last_known

    def take(self, application: ApplicationDetails) -> None:
        """Take details that another gateway has fetched, in place of asking the controller."""
        self.last_known = application
        self.is_first_hand = False
        self._answered_at = time.monotonic()
        self._fresh_until = self._answered_at + _SECOND_HAND_FRESH_SECONDS
        self._failures.succeeded()

    def distrust(self) -> None:
        """Ask the controller next time, unless the details have just come from there."""
        if not self.is_first_hand:
            self._fresh_until = -math.inf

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
        self.is_first_hand = self._failures.cause is None
        self._fresh_until = time.monotonic() + _FRESH_SECONDS

    async def _fetch(self) -> None:
        instance = InstanceDetails.model_validate(await self._fetch_details())
        self.is_gone = self.app_name not in instance.applications
        if self.is_gone:
            raise LookupError(f"it lists no application named {self.app_name!r}")
        application = ApplicationDetails.model_validate(instance.applications[self.app_name])
        if not application.deployments:
            running = await fetch_running_replicas(self.app_name)
            application.deployments = {
                name: DeploymentDetails.of_unlisted(replicas) for name, replicas in running.items()
            }
        if application != self.last_known:
            self.last_known = application
        self.http = instance.http_options or HttpDetails()
