"""Reach a gateway at its URL, without Ray."""

import contextlib
import os
from collections.abc import AsyncGenerator, Iterator, Mapping
from concurrent.futures import Future
from typing import Any

import httpx2

from foredraft.deployments.messages import Call, Head
from foredraft.errors import RequestError, TimedOutError, UnavailableError
from foredraft.replies import Reply, is_header_value
from foredraft.threads import LoopThread, silence_error
from foredraft.transports import CLOSED

_STATUS_PATH = "/foredraft/status"
# The caller bounds its own concurrency, and the gateway has the queue.
_POOL_SIZE = httpx2.Limits(max_connections=None, max_keepalive_connections=100)
_HIGHEST_PORT = 65535


class HttpTransport:
    """A pool of connections to one application's URL. It connects when it is first used."""

    app = None  # the URL's route prefix chooses it

    def __init__(self, address: str, api_key: str | None) -> None:
        self._root = _application_url(address)
        self.shown_url = self._root.copy_with(userinfo=b"")  # errors must not hold a password
        self._headers = {"content-type": "application/json"}
        if api_key is None:
            api_key = os.environ.get("FOREDRAFT_API_KEY", "")
        api_key = api_key.strip()
        if not is_header_value(api_key):
            raise RequestError("api_key: HTTP cannot carry this key; use printable ASCII")
        if api_key:
            self._headers["authorization"] = f"Bearer {api_key}"
        self._thread = LoopThread()
        self._pools: dict[int, httpx2.AsyncClient] = {}  # by process id, so a forked child shares no socket

    def relay(self, call: Call, limits: httpx2.Timeout) -> AsyncGenerator[Head | bytes]:
        return self._thread.iterate(self._send(call.http_method, call.path, call.body, call.headers, limits))

    def post(self, path: str, body: bytes, limits: httpx2.Timeout) -> AsyncGenerator[Head | bytes]:
        """Yield the parts of the reply from one of the gateway's own routes."""
        return self._thread.iterate(self._send("POST", path, body, {}, limits))

    async def status(self, limits: httpx2.Timeout) -> dict[str, Any]:
        reply = Reply()
        async for part in self._thread.iterate(self._send("GET", _STATUS_PATH, b"", {}, limits)):
            reply.feed(part)
        return reply.json()

    def close(self) -> Future[None]:
        return self._thread.stop(CLOSED, self._close_pool)

    async def _send(
        self, method: str, path: str, body: bytes, headers: Mapping[str, str], limits: httpx2.Timeout
    ) -> AsyncGenerator[Head | bytes]:
        url = self._root.copy_with(path=self._root.path.rstrip("/") + path)
        with self._translating_errors(limits):
            request = self._pool().stream(method, url, content=body, headers=headers, timeout=limits)
            async with request as response:
                yield Head(response.status_code, dict(response.headers))
                async for piece in response.aiter_bytes():
                    yield piece

    def _pool(self) -> httpx2.AsyncClient:
        process_id = os.getpid()
        if process_id not in self._pools:
            self._pools[process_id] = httpx2.AsyncClient(headers=self._headers, limits=_POOL_SIZE)
        return self._pools[process_id]

    async def _close_pool(self) -> None:
        pool = self._pools.pop(os.getpid(), None)
        if pool is not None:
            await pool.aclose()

    @contextlib.contextmanager
    def _translating_errors(self, limits: httpx2.Timeout) -> Iterator[None]:
        try:
            yield
        except httpx2.ReadTimeout as error:
            raise silence_error(limits.read) from error
        except httpx2.ConnectTimeout as error:
            raise TimedOutError(f"{self.shown_url} took no connection in time") from error
        except httpx2.TimeoutException as error:
            raise TimedOutError(f"{self.shown_url} did not take the request in time") from error
        except httpx2.ConnectError as error:
            raise UnavailableError(f"cannot connect to {self.shown_url}: {error}", 503) from error
        except httpx2.HTTPError as error:
            cause = str(error) or type(error).__name__
            raise UnavailableError(f"the connection to {self.shown_url} broke: {cause}", 503) from error


def _application_url(address: str) -> httpx2.URL:
    """Return the URL of the application itself, without the `/v1` that OpenAI's clients are given."""
    remedy = "give one such as http://127.0.0.1:8000"
    try:
        url = httpx2.URL(address)
    except httpx2.InvalidURL as error:
        raise RequestError(f"address: {address!r} is no URL ({error}); {remedy}") from None
    if not url.host or not 0 <= (url.port or 0) <= _HIGHEST_PORT:
        raise RequestError(f"address: {address!r} has no valid host and port; {remedy}")
    return url.copy_with(path=url.path.rstrip("/").removesuffix("/v1"))
