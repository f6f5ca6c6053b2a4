"""How the Python client reaches a gateway. Every way carries a `Call`, and brings a `Head` and then bytes.

- `http.py` sends it to a URL.
- `over_ray.py` sends it through a link, which it watches and replaces. `driver.py` is the link of a process
  on one of the cluster's nodes. `remote.py` is the link over `ray://`, whose far end is `relay_actor.py`.

Only `over_ray.py` and what it imports load Ray.
"""

from collections.abc import AsyncGenerator
from concurrent.futures import Future
from typing import Any, Protocol

import httpx2

from foredraft.deployments.messages import Call, Head

CLOSED = "the client is closed"


class Transport(Protocol):
    """A way to one gateway. It can be used from any event loop, blocks none, and raises `ForedraftError`s."""

    @property
    def app(self) -> str | None:
        """The application's name, if the transport has had to find it."""

    def relay(self, call: Call, limits: httpx2.Timeout) -> AsyncGenerator[Head | bytes]:
        """Yield the parts of the reply. Leaving early cancels the request."""

    async def status(self, limits: httpx2.Timeout) -> dict[str, Any]: ...

    def close(self) -> Future[None]:
        """Begin to cancel what is in flight and to disconnect. On a frozen cluster that may never end."""


def open_transport(address: str, app: str | None, api_key: str | None, limits: httpx2.Timeout) -> Transport:
    """Return the transport that an address calls for. One over Ray connects now."""
    if address.lower().startswith(("http://", "https://")):
        from foredraft.transports.http import HttpTransport

        return HttpTransport(address, api_key)

    from foredraft.transports.over_ray import RayTransport

    return RayTransport(address, app, limits)
