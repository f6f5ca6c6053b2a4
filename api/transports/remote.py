"""The link of a process outside the cluster, which reaches the gateway over `ray://` through a relay actor.

Every call of Ray Client blocks, so one thread submits the orders and another collects the replies.
"""

import asyncio
import contextlib
import itertools
import queue
import threading
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import Any, cast

from ray.exceptions import RayTaskError

from foredraft.deployments.messages import Call, Head
from foredraft.deployments.ray_internals import HEAD_NODE_RESOURCE
from foredraft.errors import UnavailableError
from foredraft.threads import run_in_thread
from foredraft.transports.ray_client import RayClientConnection
from foredraft.transports.relay_actor import CancelOrder, Delivery, RelayActor, RequestEnd, StartOrder

# On a worker node, the actor would keep that node from being scaled down, or be lost with it.
_ON_THE_HEAD = {HEAD_NODE_RESOURCE: 0.001}
_FAREWELL_SECONDS = 2  # the longest that closing waits for the last cancellations to be sent


class RemoteLink:
    """The requests that are in flight through one relay actor."""

    def __init__(self, connection: RayClientConnection, app: str | None) -> None:
        """Start the actor. It blocks on the cluster, and needs a thread of its own."""
        self.endpoint = connection.endpoint
        self._connection = connection
        self._actor = None
        self._request_ids = itertools.count()
        self._orders: queue.SimpleQueue[StartOrder | CancelOrder | None] = queue.SimpleQueue()  # None ends it
        self._receivers: dict[int, Callable[[Delivery], object]] = {}  # by request id
        self._changed = threading.Condition()  # guards `_receivers` and `_failure`
        self._failure: str | None = None

        connection.attach()
        try:
            self._actor = connection.start_actor(RelayActor, _ON_THE_HEAD)
            self.app: str = connection.get(self._actor.open.remote(app))
        except Exception as error:
            self._disconnect()
            raise _opening_error(error) from error
        self._submitting = run_in_thread(self._submit_orders)
        run_in_thread(self._collect_replies)

    @property
    def is_lost(self) -> bool:
        # While requests are in flight, Ray Client is given its chance to reconnect.
        is_idle_and_cut_off = not self._receivers and not self._connection.is_connected
        return self._failure is not None or is_idle_and_cut_off

    def relay(self, call: Call) -> AsyncGenerator[Head | bytes]:
        return cast("AsyncGenerator[Head | bytes]", self._request(call))

    async def status(self) -> dict[str, Any]:
        (status,) = [part async for part in self._request(None)]
        return cast("dict[str, Any]", status)

    async def close(self) -> None:
        self._orders.put(None)
        await asyncio.wait([asyncio.wrap_future(self._submitting)], timeout=_FAREWELL_SECONDS)
        self._fail("the link is closed")
        await asyncio.wrap_future(run_in_thread(self._disconnect))

    async def _request(self, call: Call | None) -> AsyncGenerator[object]:
        loop = asyncio.get_running_loop()
        deliveries: asyncio.Queue[Delivery] = asyncio.Queue()
        request_id = next(self._request_ids)
        with self._changed:
            if self._failure is not None:
                raise UnavailableError(self._failure, 503)
            self._receivers[request_id] = lambda each: loop.call_soon_threadsafe(deliveries.put_nowait, each)
            self._changed.notify()
        self._orders.put(StartOrder(request_id, call))
        try:
            while True:
                part = (await deliveries.get()).part
                if isinstance(part, RequestEnd):
                    break
                yield part
        except BaseException:
            self._orders.put(CancelOrder(request_id))
            raise
        finally:
            with self._changed:
                del self._receivers[request_id]
        if part.failure is not None:
            raise UnavailableError(part.failure, 503)

    def _submit_orders(self) -> None:
        """Send the orders in their order, as many at a time as are waiting."""
        with self._using_the_actor() as actor:
            while True:
                waiting = [self._orders.get()]
                while not self._orders.empty():
                    waiting.append(self._orders.get())
                orders = [order for order in waiting if order is not None]
                self._connection.get(actor.submit.remote(orders))
                if None in waiting:
                    return

    def _collect_replies(self) -> None:
        """Fetch replies for as long as any request is in flight, which also tells the actor that we live."""
        with self._using_the_actor() as actor:
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._receivers or self._failure)
                    if self._failure is not None:
                        return
                for delivery in self._connection.get(actor.collect.remote()):
                    self._hand_over(delivery)

    @contextlib.contextmanager
    def _using_the_actor(self) -> Iterator[Any]:
        self._connection.attach()
        try:
            yield self._actor
        except Exception as error:  # Ray Client raises plain exceptions, as well as gRPC's and its own
            self._fail(f"the connection to ray://{self.endpoint} broke: {error}")

    def _hand_over(self, delivery: Delivery) -> None:
        with self._changed:
            receiver = self._receivers.get(delivery.request_id)
            if receiver is not None:
                receiver(delivery)

    def _fail(self, failure: str) -> None:
        with self._changed:
            self._failure = failure
            self._changed.notify()
            for request_id, receiver in self._receivers.items():
                receiver(Delivery(request_id, RequestEnd(failure)))

    def _disconnect(self) -> None:
        with self._using_the_actor() as actor:
            self._connection.close(actor)


def _opening_error(error: Exception) -> UnavailableError:
    if isinstance(error, RayTaskError) and isinstance(error.cause, UnavailableError):
        return UnavailableError(str(error.cause), error.cause.status)
    return UnavailableError(
        f"the client's relay did not start on the head node, which needs this release of Foredraft: {error}"
    )
