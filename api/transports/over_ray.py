"""Reach a gateway over Ray, and never wait on a dead cluster for longer than the caller allows.

A `GatewayLink` does the talking. This module chooses its kind, bounds the time that it takes to open,
notices when its cluster has gone, and opens another for the next call.
"""

import asyncio
import os
import threading
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future, wait
from contextlib import aclosing
from functools import partial
from typing import Any, Protocol, TypeVar

import httpx2
import ray

from foredraft.deployments.messages import Call, Head
from foredraft.errors import ForedraftError, TimedOutError, UnavailableError
from foredraft.threads import LoopThread, as_generator, run_in_thread
from foredraft.transports import CLOSED
from foredraft.transports.driver import DriverLink, find_head
from foredraft.transports.endpoint import Endpoint
from foredraft.transports.ray_client import RayClientConnection
from foredraft.transports.remote import RemoteLink

_JOINING_SECONDS = 60  # that a cluster which has answered gets at least, since it must start processes
_QUIET_SECONDS = 1  # after which a link that has requests in flight checks that its cluster is there

Item = TypeVar("Item")


class GatewayLink(Protocol):
    """An open way to one gateway. Its coroutines all run on one event loop, which they may block."""

    app: str
    endpoint: Endpoint  # once nothing listens here, no reply can come

    @property
    def is_lost(self) -> bool: ...
    def relay(self, call: Call) -> AsyncGenerator[Head | bytes]: ...
    async def status(self) -> dict[str, Any]: ...
    async def close(self) -> None: ...


# Opens a link, given the seconds in which the cluster must first answer. It blocks.
OpenLink = Callable[[str | None, float | None], GatewayLink]


class RayTransport:
    """The present link to one application, which is replaced if it has been lost."""

    def __init__(self, address: str, app: str | None, limits: httpx2.Timeout) -> None:
        self._open_link = _choose_link(address)
        self._lock = threading.RLock()
        self._is_closed = False
        self._reopening: Future[_WatchedLink] | None = None
        self._current = self._open(app, limits.connect)
        self.app = self._current.link.app

    async def relay(self, call: Call, limits: httpx2.Timeout) -> AsyncGenerator[Head | bytes]:
        current = await self._working_link(limits)
        async with aclosing(current.iterate(current.link.relay(call), limits.read)) as parts:
            async for part in parts:
                yield part

    async def status(self, limits: httpx2.Timeout) -> dict[str, Any]:
        current = await self._working_link(limits)
        (status,) = [each async for each in current.iterate(as_generator(current.link.status), limits.read)]
        return status

    def close(self) -> Future[None]:
        with self._lock:
            self._is_closed = True
            return self._current.close(CLOSED)

    async def _working_link(self, limits: httpx2.Timeout) -> "_WatchedLink":
        with self._lock:
            if self._is_closed:
                raise UnavailableError(CLOSED, 503)
            if self._reopening is None or self._reopening.done():
                if not self._current.is_lost:
                    return self._current
                self._current.close("the connection to the Ray cluster was lost")
                self._reopening = run_in_thread(partial(self._reopen, limits.connect))
            reopening = asyncio.wrap_future(self._reopening)
        try:
            return await asyncio.wait_for(reopening, limits.read)
        except TimeoutError:
            raise TimedOutError("the Ray cluster was lost, and could not be joined again in time") from None

    def _reopen(self, connect_seconds: float | None) -> "_WatchedLink":
        opened = self._open(self.app, connect_seconds)
        with self._lock:
            self._current = opened
            if self._is_closed:
                opened.close(CLOSED)
        return opened

    def _open(self, app: str | None, connect_seconds: float | None) -> "_WatchedLink":
        seconds = None if connect_seconds is None else max(connect_seconds, _JOINING_SECONDS)
        opening = run_in_thread(lambda: _WatchedLink(self._open_link(app, connect_seconds)))
        try:
            if not wait([opening], seconds).done:
                raise TimedOutError(f"the Ray cluster could not be joined in {seconds:g} s")
        except BaseException:
            opening.add_done_callback(_close_unwanted)
            raise
        try:
            return opening.result()
        except ForedraftError:
            raise
        except Exception as error:  # Ray raises many kinds, for versions that differ for example
            raise UnavailableError(f"the Ray cluster cannot be joined: {error}") from error


class _WatchedLink:
    """A link with the thread that runs it. Its requests fail as soon as its cluster is known to have gone."""

    def __init__(self, link: GatewayLink) -> None:
        self.link = link
        self._thread = LoopThread()
        self._closed = threading.Event()
        self._has_heard = False  # any part, since the last check
        run_in_thread(self._watch)

    @property
    def is_lost(self) -> bool:
        return self._closed.is_set() or self.link.is_lost

    async def iterate(self, source: AsyncGenerator[Item], seconds: float | None) -> AsyncGenerator[Item]:
        async with aclosing(self._thread.iterate(source, seconds)) as items:
            async for item in items:
                self._has_heard = True
                yield item

    def close(self, reason: str) -> Future[None]:
        self._closed.set()
        return self._thread.stop(reason, self.link.close)

    def _watch(self) -> None:
        while not self._closed.wait(_QUIET_SECONDS):
            if self._thread.is_busy and not self._has_heard and self.link.endpoint.is_closed():
                self.close(f"the Ray cluster has gone: nothing listens at {self.link.endpoint} any more")
            self._has_heard = False


def _close_unwanted(opening: Future[_WatchedLink]) -> None:
    if opening.exception() is None:
        opening.result().close(CLOSED)


def _choose_link(address: str) -> OpenLink:
    """Return how to open a link. A connection of the program's is used unless another `ray://` is named."""
    programs = RayClientConnection.of_program()
    if programs is None and address == "auto" and not ray.is_initialized():
        address = os.environ.get("RAY_ADDRESS") or address
    named = Endpoint.parse(address) if address.startswith("ray://") else None
    if programs is not None and named in (None, programs.endpoint):
        return partial(_open_on_programs_connection, programs)
    if named is not None:
        return partial(_open_remote, named)
    return partial(_open_driver, address)


def _open_on_programs_connection(
    connection: RayClientConnection, app: str | None, seconds: float | None
) -> GatewayLink:
    connection.endpoint.require_answer(seconds)
    if not connection.is_connected:
        raise UnavailableError(
            f"the program's connection to ray://{connection.endpoint} has ended; call ray.init again"
        )
    return RemoteLink(connection, app)


def _open_remote(endpoint: Endpoint, app: str | None, seconds: float | None) -> GatewayLink:
    endpoint.require_answer(seconds)
    return RemoteLink(RayClientConnection.open(endpoint), app)


def _open_driver(address: str, app: str | None, seconds: float | None) -> GatewayLink:
    find_head(address).require_answer(seconds)
    return DriverLink(address, app)
