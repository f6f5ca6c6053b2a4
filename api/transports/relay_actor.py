"""The far end of a `ray://` link: an actor that holds the streaming handles which Ray Client cannot.

The client gives orders with `submit`, and fetches the replies with `collect`. One call of either serves all
of its requests, so many streams cost no more round trips than one.
"""

import asyncio
import contextlib
import time
from dataclasses import dataclass

from foredraft.deployments.messages import Call, Head
from foredraft.errors import UnavailableError
from foredraft.transports.handles import GatewayHandles

_COLLECT_SECONDS = 1  # the longest that `collect` waits
# Ray keeps a vanished client's actors for 30 s, in case it comes back. Its requests end sooner.
_LEASE_SECONDS = 10


@dataclass(frozen=True, slots=True)
class StartOrder:
    """An order to send a call to the gateway, or to ask for its status if there is no call."""

    request_id: int
    call: Call | None


@dataclass(frozen=True, slots=True)
class CancelOrder:
    """An order to cancel a request."""

    request_id: int


@dataclass(frozen=True, slots=True)
class RequestEnd:
    """The last that the client hears of a request."""

    failure: str | None = None


@dataclass(frozen=True, slots=True)
class Delivery:
    """The next part of a request's reply. A status is one part, which is a dictionary."""

    request_id: int
    part: Head | bytes | dict[str, object] | RequestEnd


class RelayActor:
    """The requests of one client. It cancels them if the client stops collecting their replies."""

    def __init__(self) -> None:
        self._requests: dict[int, asyncio.Task[None]] = {}
        self._deliveries: list[Delivery] = []
        self._has_deliveries = asyncio.Event()
        self._heard_at = time.monotonic()

    async def open(self, app: str | None) -> str:
        """Find the application, and return its name. This comes before any other call."""
        self._handles = await asyncio.to_thread(GatewayHandles, app)
        self._lease = asyncio.create_task(self._watch_lease())
        return self._handles.app

    async def submit(self, orders: list[StartOrder | CancelOrder]) -> None:
        """Carry out orders. Those that cancel have been passed on to Ray by the time that it returns."""
        self._heard_at = time.monotonic()
        cancelled = []
        for order in orders:
            if isinstance(order, StartOrder):
                self._requests[order.request_id] = asyncio.create_task(self._carry(order))
            elif order.request_id in self._requests:
                cancelled.append(self._cancel(order.request_id))
        await asyncio.gather(*cancelled, return_exceptions=True)

    async def collect(self) -> list[Delivery]:
        """Return what has come since the last call. If nothing has, wait a little for it."""
        self._heard_at = time.monotonic()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._has_deliveries.wait(), _COLLECT_SECONDS)
        self._has_deliveries.clear()
        deliveries = self._deliveries
        self._deliveries = []
        return deliveries

    async def _carry(self, order: StartOrder) -> None:
        end = RequestEnd()
        try:
            if order.call is None:
                self._deliver(Delivery(order.request_id, await self._handles.status()))
            else:
                async for part in self._handles.relay(order.call):
                    self._deliver(Delivery(order.request_id, part))
        except UnavailableError as error:
            end = RequestEnd(str(error))
        except Exception as error:
            end = RequestEnd(f"the gateway did not answer: {error!r}")
        self._requests.pop(order.request_id, None)
        self._deliver(Delivery(order.request_id, end))

    def _deliver(self, delivery: Delivery) -> None:
        self._deliveries.append(delivery)
        self._has_deliveries.set()

    def _cancel(self, request_id: int) -> asyncio.Task[None]:
        request = self._requests.pop(request_id)
        request.cancel()
        return request

    async def _watch_lease(self) -> None:
        end = RequestEnd(
            f"the cluster heard nothing from this client for {_LEASE_SECONDS} s, and cancelled its requests"
        )
        while True:
            await asyncio.sleep(_COLLECT_SECONDS)
            if time.monotonic() - self._heard_at > _LEASE_SECONDS:
                for request_id in list(self._requests):
                    self._cancel(request_id)
                    self._deliver(Delivery(request_id, end))
