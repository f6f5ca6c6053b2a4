"""The gateway's view of its application, from the Serve controller.

Relies on Serve's private client, the only source of replica nodes and of the HTTP address.
"""

import asyncio
import contextlib
import time
from typing import Any

from ray import serve
from ray.serve.config import HTTPOptions
from ray.serve.context import _get_global_client

from foredraft.cluster.pools import TARGET

_FRESH_SECONDS = 0.5


def listens_beyond_loopback(http_options: dict[str, Any]) -> bool:
    """Serve reports only the options that were set."""
    host = http_options.get("host", HTTPOptions().host)
    return host not in (None, "localhost", "::1") and not host.startswith("127.")


class Overview:
    def __init__(self) -> None:
        self.app_name: str = serve.get_replica_context().app_name
        self._details: dict[str, Any] = {}
        self._fetched = 0.0

    async def application(self) -> dict[str, Any]:
        """Serve's details of this application. Serving outlives the controller, so they may be stale."""
        if time.monotonic() - self._fetched > _FRESH_SECONDS:
            self._fetched = time.monotonic()
            with contextlib.suppress(Exception):
                controller = _get_global_client()._controller
                self._details = await asyncio.wait_for(controller.get_serve_instance_details.remote(), 2)
        application: dict[str, Any] = self._details.get("applications", {}).get(self.app_name, {})
        return application

    async def running(self) -> dict[str, int]:
        """How many replicas of each deployment can serve."""
        deployments = (await self.application()).get("deployments", {})
        return {
            name: sum(r["state"] == "RUNNING" for r in each["replicas"]) for name, each in deployments.items()
        }

    async def can_serve(self) -> bool:
        """A pool that has scaled to zero counts, since a request wakes it."""
        deployments = (await self.application()).get("deployments", {})
        return any(
            not each["target_num_replicas"] or any(r["state"] == "RUNNING" for r in each["replicas"])
            for name, each in deployments.items()
            if name.startswith(TARGET)
        )

    def is_exposed(self) -> bool:
        return listens_beyond_loopback(self._details.get("http_options") or {})

    async def url(self) -> str:
        prefix = (await self.application()).get("route_prefix") or ""
        http = self._details.get("http_options") or {}
        host = "127.0.0.1" if http.get("host") in (None, "0.0.0.0", "::") else http["host"]
        return f"http://{f'[{host}]' if ':' in host else host}:{http.get('port', 8000)}{prefix.rstrip('/')}"
