"""The Gateway deployment of a door, which serves several applications from one endpoint."""

import asyncio
import math
import time
from collections.abc import Mapping, Sequence

from ray import serve
from starlette.applications import Starlette

from foredraft.cluster.config.door import DoorConfig, with_door_settings
from foredraft.cluster.config.live import Settings
from foredraft.cluster.config.model_names import describe_clashes
from foredraft.cluster.status import DoorStatus
from foredraft.deployments.background import BackgroundTasks, SharedCall
from foredraft.deployments.gateway.announcer import announce_door
from foredraft.deployments.gateway.entrance import Entrance
from foredraft.deployments.gateway.following import Follower
from foredraft.deployments.gateway.http import build_http_app
from foredraft.deployments.gateway.overview import Overview
from foredraft.deployments.gateway.pacing import uses_haproxy
from foredraft.deployments.gateway.serve_details import ApplicationDetails, InstanceDetails
from foredraft.deployments.gateway.served_model import ServedModel
from foredraft.deployments.messages import GATEWAY
from foredraft.deployments.ray_internals import fetch_serve_details, follow_autoscaling_config

_FIRST_LOOK_SECONDS = 10  # for which a new gateway takes no request, until it has found the running models
_SHARED_DETAILS_SECONDS = 1
_LEAST_SEARCH_SECONDS = 1
_MOST_SEARCHES_PER_SECOND = 10  # over all of a door's gateways


@serve.ingress()
class Door(Entrance):
    """A gateway that calls other applications' targets directly. It follows each one's lead."""

    def __init__(self, config: DoorConfig, api_key_digest: bytes | None) -> None:
        Entrance.__init__(self, api_key_digest)
        self._config = config
        self._followers: dict[str, Follower] = {}  # by application, in the config's order
        self._leaving = BackgroundTasks()
        self._details = _SharedDetails()

    async def __serve_build_asgi_app__(self) -> Starlette:
        """Start the background tasks, and return the HTTP app. Serve calls this once, on its event loop."""
        overview = Overview(self.app_name, self._details.fetch)
        announcing = announce_door(overview, self.shared.identity.id, self._ready_names, self._needs_key)
        self._announcing = asyncio.create_task(announcing)
        return build_http_app(self)

    async def reconfigure(self, settings: Settings) -> None:
        """Take new live settings. Serve calls this after the constructor, and whenever they change."""
        self._config = with_door_settings(self._config, settings)
        follow_autoscaling_config()
        before = self._followers
        self._followers = {app: before.get(app) or self._follow(app) for app in self._config.applications}
        for app in before.keys() - self._followers.keys():
            self._leaving.start(before[app].stop())
        if not before:  # Serve sends no request meanwhile, so a later change must not wait
            first_looks = [asyncio.create_task(each.has_looked.wait()) for each in self._followers.values()]
            await asyncio.wait(first_looks, timeout=_FIRST_LOOK_SECONDS)

    @property
    def models(self) -> Sequence[ServedModel]:
        return [follower.model for follower in self._followers.values() if follower.model is not None]

    @property
    def absent_applications(self) -> Sequence[str]:
        return [app for app, follower in self._followers.items() if follower.model is None]

    @property
    def is_unsure(self) -> bool:
        return any(follower.is_unsure for follower in self._followers.values())

    async def status(self) -> dict[str, object]:
        models = self.models
        absent = {app: each.absence for app, each in self._followers.items() if each.model is None}
        statuses = await asyncio.gather(*[model.status() for model in models])
        status = DoorStatus(
            app=self.app_name,
            ready=any(each.ready for each in statuses),
            applications={each.app: each for each in statuses},
            absent=absent,
            warnings=self._describe_warnings(models),
        )
        return status.model_dump()

    @property
    def _needs_key(self) -> bool:
        return bool(self.api_key_digest)

    def _ready_names(self) -> list[str]:
        return [name for model in self.models if model.is_ready for name in model.names]

    def _follow(self, app: str) -> Follower:
        return Follower(Overview(app, self._details.fetch), self.shared, self._search_seconds)

    def _search_seconds(self) -> float:
        """Each gateway asks Serve's controller for an absent application, so many of them ask less often."""
        door = self._details.last_of(self.app_name)
        return max(len(door.deployment(GATEWAY).replicas) / _MOST_SEARCHES_PER_SECOND, _LEAST_SEARCH_SECONDS)

    def _describe_warnings(self, models: Sequence[ServedModel]) -> list[str]:
        warnings = describe_clashes({model.app: model.names for model in models})
        for model in models:
            if model.description.needs_key and not self._needs_key:
                warnings.append(f"{model.app} needs an API key, but anyone can reach it through this door")
            # HAProxy has every gateway listen on a port, even one that has no route.
            has_a_way_in = model.overview.last_known.route_prefix is not None or uses_haproxy()
            if self._needs_key and not model.description.needs_key and has_a_way_in:
                warnings.append(f"{model.app} needs no API key, and can be reached without this door")
        return warnings


class _SharedDetails:
    """Serve's details of all applications, which the overviews of one door share."""

    def __init__(self) -> None:
        self._details: Mapping[str, object] = {}
        self._fetched_at = -math.inf
        self._fetching = SharedCall(fetch_serve_details)

    async def fetch(self) -> Mapping[str, object]:
        if time.monotonic() - self._fetched_at > _SHARED_DETAILS_SECONDS:
            self._details = await self._fetching.result()
            self._fetched_at = time.monotonic()
        return self._details

    def last_of(self, app: str) -> ApplicationDetails:
        """Return an application's details as they were last fetched."""
        applications = InstanceDetails.model_validate(self._details).applications
        return ApplicationDetails.model_validate(applications.get(app, {}))
