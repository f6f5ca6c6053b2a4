"""The Gateway deployment of one application: its way in, for HTTP and for the Python client."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.applications import Starlette

from foredraft.cluster.config import Config
from foredraft.cluster.config.live import Settings, with_settings
from foredraft.cluster.placement.pools import DeploymentSpec
from foredraft.deployments.gateway.announcer import Announcer
from foredraft.deployments.gateway.entrance import Entrance
from foredraft.deployments.gateway.http import build_http_app
from foredraft.deployments.gateway.overview import Overview
from foredraft.deployments.gateway.served_model import ServedModel
from foredraft.deployments.gateway.sharing.lead import Lead, offer
from foredraft.deployments.gateway.sharing.link import LeadLink
from foredraft.deployments.gateway.sharing.messages import Description
from foredraft.deployments.ray_internals import follow_autoscaling_config


@serve.ingress()
class Gateway(Entrance):
    """A gateway for the pools that it was built with. One of them leads the application's other gateways."""

    def __init__(
        self,
        config: Config,
        api_key_digest: bytes | None,
        specs: list[DeploymentSpec],
        handles: dict[str, DeploymentHandle[object]],
        base: Path,
    ) -> None:
        """A door reads these arguments too, in `following.py`."""
        Entrance.__init__(self, api_key_digest)
        self._handles = handles
        description = Description(config, specs, needs_key=bool(self.api_key_digest), base=base)
        overview = Overview(self.app_name)
        self._lead = Lead(description, overview)
        offer(self._lead)
        self._model = ServedModel(
            description, handles, overview, LeadLink(overview, self._lead).settle, self.shared
        )
        self._announcer = Announcer(description, overview, self.shared.identity.id)

    async def __serve_build_asgi_app__(self) -> Starlette:
        """Start the background tasks, and return the HTTP app. Serve calls this once, on its event loop."""
        await self._model.start()
        self._announcing = asyncio.create_task(self._announcer.run())
        return build_http_app(self)

    async def reconfigure(self, settings: Settings) -> None:
        """Take new live settings. Serve calls this after the constructor, and whenever they change."""
        description = replace(self._model.description, config=with_settings(self._model.config, settings))
        self._model.update(description, self._handles)
        self._lead.description = description
        follow_autoscaling_config()

    @property
    def models(self) -> Sequence[ServedModel]:
        return (self._model,)

    async def status(self) -> dict[str, object]:
        status = await self._model.status()
        return status.model_dump()
