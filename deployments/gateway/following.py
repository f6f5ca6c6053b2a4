"""How a door keeps up with one application, which may start, change or be deleted at any time."""

import asyncio
import contextvars
from collections.abc import Callable
from pathlib import Path

from ray import serve
from ray.serve.handle import DeploymentHandle

from foredraft.cluster.config import Config
from foredraft.cluster.config.application import is_of_this_release
from foredraft.cluster.config.live import with_settings
from foredraft.deployments.background import BackgroundTasks, FailureLog
from foredraft.deployments.gateway.overview import Overview
from foredraft.deployments.gateway.serve_details import ApplicationDetails
from foredraft.deployments.gateway.served_model import ServedModel, SharedParts
from foredraft.deployments.gateway.sharing.link import LeadLink
from foredraft.deployments.gateway.sharing.messages import Description
from foredraft.deployments.gateway.status import describe_failures
from foredraft.deployments.messages import GATEWAY
from foredraft.deployments.ray_internals import read_arguments

_POLL_SECONDS = 0.25


class Follower:
    """A task that keeps `model` as the application's lead describes it, or None while that is not running."""

    def __init__(self, overview: Overview, shared: SharedParts, search_seconds: Callable[[], float]) -> None:
        """`search_seconds` gives the time between two looks for an application that is not running."""
        self.model: ServedModel | None = None
        self.has_looked = asyncio.Event()
        self._overview = overview
        self._shared = shared
        self._search_seconds = search_seconds
        self._link = LeadLink(overview)
        self._handles: dict[str, DeploymentHandle[object]] = {}
        self._closing = BackgroundTasks()
        self._failures = FailureLog(f"Following the application {overview.app_name}")
        self._task = asyncio.create_task(self._run(), context=contextvars.Context())

    @property
    def absence(self) -> str:
        """Why there is no model."""
        application = self._overview.last_known
        if self._overview.is_gone:
            return "Serve has no application of this name"
        if self._is_deleted:
            return "it is being deleted"
        if application.applications_behind:
            return "it is a door itself; list the applications behind it instead"
        if application.deployments and not application.has_targets:
            return "it is not one of Foredraft's applications"
        causes = [*describe_failures(application), self._failures.cause]
        return next((cause for cause in causes if cause), "it is starting")

    @property
    def is_unsure(self) -> bool:
        """Whether the application may well be serving, though its model is not known yet."""
        if self.model is not None or self._is_deleted:
            return False
        application = self._overview.last_known
        has_no_details = not application.status
        return has_no_details or (application.has_targets and application.can_serve)

    async def stop(self) -> None:
        """Stop following, and return once the model's last request has ended."""
        self._task.cancel()
        self._close_model()
        await self._closing.wait()

    @property
    def _is_deleted(self) -> bool:
        return self._overview.is_gone or self._overview.last_known.status == "DELETING"

    async def _run(self) -> None:
        while True:
            with self._failures.guard():
                await self._look()
            if not self.is_unsure:
                self.has_looked.set()
            await asyncio.sleep(self._search_seconds() if self.model is None else _POLL_SECONDS)

    async def _look(self) -> None:
        application = await self._overview.application()
        if self._is_deleted:
            self._close_model()
        elif self.model is None:
            await self._open_model(application)
        elif self._link.view is not None and self._link.view.description is not self.model.description:
            description = self._link.view.description
            await self._fetch_handles(description)
            self.model.update(description, self._handles)

    async def _open_model(self, application: ApplicationDetails) -> None:
        if not application.has_targets:
            return
        description = await asyncio.to_thread(_read_description, self._overview.app_name)
        await self._fetch_handles(description)
        model = ServedModel(description, self._handles, self._overview, self._link.settle, self._shared)
        await model.start()
        self.model = model

    async def _fetch_handles(self, description: Description) -> None:
        for spec in description.specs:
            if spec.name not in self._handles:
                app = self._overview.app_name
                self._handles[spec.name] = await asyncio.to_thread(
                    serve.get_deployment_handle, spec.name, app
                )

    def _close_model(self) -> None:
        if self.model is None:
            return
        self._closing.start(self.model.close())
        self.model = None
        self._link = LeadLink(self._overview)


def _read_description(app: str) -> Description:
    """Return what the application's gateways are built with, even if none is running. It blocks."""
    arguments, settings = read_arguments(app, GATEWAY)
    match arguments:
        case (Config() as config, api_key_digest, list() as specs, _, Path() as base) if is_of_this_release(
            config
        ):
            return Description(with_settings(config, settings), specs, bool(api_key_digest), base)
    raise LookupError("its gateway is not one of this release of Foredraft")
