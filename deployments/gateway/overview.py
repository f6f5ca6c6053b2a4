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

from foredraft.cluster.placement.pools import TARGET

_FRESH_SECONDS = 0.5


def listens_beyond_loopback(http_options: dict[str, Any]) -> bool:
    """Serve reports only the options that were set."""
    host = http_options.get("host", HTTPOptions().host)
    return host not in (None, "localhost", "::1") and not host.startswith("127.")


async def _unlisted_deployments(controller: Any, app_name: str) -> dict[str, Any]:
    """The application's deployments in the form of Serve's details, from the state that its handles follow.

    While a new config is being built, and after that has failed, Serve lists none, though their replicas run
    on and are replaced if they die. Only running replicas can be seen this way.
    """
    running = await controller._all_running_replicas.remote()
    deployments = {}
    for deployment, replicas in running.items():
        if deployment.app_name != app_name:
            continue
        deployments[deployment.name] = {
            "status": "UPDATING",
            "message": "",
            # Serve does not scale meanwhile, so a pool at zero cannot be woken, and must not count as asleep.
            "target_num_replicas": max(len(replicas), 1),
            "replicas": [
                {
                    "replica_id": replica.replica_id.unique_id,
                    "state": "RUNNING",
                    "node_id": replica.node_id,
                    "node_ip": replica.node_ip,
                }
                for replica in replicas
            ],
        }
    return deployments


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
                self._details = await asyncio.wait_for(self._fetch(), 2)
        application: dict[str, Any] = self._details.get("applications", {}).get(self.app_name, {})
        return application

    async def _fetch(self) -> dict[str, Any]:
        controller = _get_global_client()._controller
        details: dict[str, Any] = await controller.get_serve_instance_details.remote()
        application = details["applications"].get(self.app_name)
        if application is not None and not application["deployments"]:
            application["deployments"] = await _unlisted_deployments(controller, self.app_name)
        return details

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
