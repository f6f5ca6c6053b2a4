"""The gateway's ends of the lines on which targets send their replies. See `deployments/line.py`."""

import asyncio
import contextlib
import logging
import os
import secrets
from collections.abc import Callable, Iterator

from foredraft.deployments.gateway.assignment import PendingReply
from foredraft.deployments.line import (
    End,
    Frame,
    LineAddress,
    LineEnd,
    LineLostError,
    Pause,
    ReplyTerms,
    Ticket,
    part_of,
)
from foredraft.deployments.messages import Part

_LOOPBACK = "127.0.0.1"
_TICKET_BYTES = 16
_MOST_TICKET_FRAME_BYTES = 64
_TICKET_SECONDS = 10
_BACKLOG = 4096
_PAUSE_TOLERANCE = 0.1  # a target is told of a new pause once that differs by this share
_TLS_VARIABLE = "RAY_USE_TLS"

logger = logging.getLogger("ray.serve")


class IncomingReply:
    """One reply, whether its parts come on a line or through Serve. It is a `PendingReply`."""

    def __init__(
        self, address: LineAddress | None, pause: Callable[[], float], age_ns: Callable[[], int]
    ) -> None:
        self._pause = pause
        self._age_ns = age_ns
        self._told_pause = pause()
        self.terms = ReplyTerms(self._told_pause, address, age_ns())
        self._arrivals: asyncio.Queue[Part | BaseException] = asyncio.Queue()
        self._line: LineEnd | None = None
        self._call: PendingReply | None = None

    @property
    def has_line(self) -> bool:
        """Whether its target has connected."""
        return self._line is not None

    def follow(self, call: PendingReply) -> None:
        """Take the call that asks for this reply. Its failure is the reply's."""
        self._call = call
        self._following = asyncio.create_task(self._read_call(call))

    async def __anext__(self) -> Part:
        arrival = await self._arrivals.get()
        if isinstance(arrival, BaseException):
            raise arrival
        return arrival

    def cancel(self) -> None:
        if self._call is not None:
            self._following.cancel()
            self._call.cancel()

    def connect(self, line: LineEnd) -> None:
        self._line = line
        line.send(Pause(self._told_pause, self._age_ns()))

    def take(self, frame: Frame) -> None:
        """Take a frame of the line."""
        if isinstance(frame, End):
            self._arrivals.put_nowait(StopAsyncIteration())
            self.hang_up()
        elif not isinstance(frame, Ticket | Pause):
            self._arrivals.put_nowait(part_of(frame))
            self._update_pause()

    def give_up(self) -> None:
        """Close the line, and tell a target that is still sending that this is no fault."""
        if self._line is not None:
            self._line.send(End())
        self.hang_up()

    def hang_up(self) -> None:
        if self._line is not None:
            self._line.transport.close()

    def _update_pause(self) -> None:
        pause = self._pause()
        if self._line is not None and abs(pause - self._told_pause) > _PAUSE_TOLERANCE * self._told_pause:
            self._told_pause = pause
            self._line.send(Pause(pause))

    async def _read_call(self, call: PendingReply) -> None:
        came_through_serve = False
        try:
            while True:
                self._arrivals.put_nowait(await call.__anext__())
                came_through_serve = True
        except StopAsyncIteration as end:
            # With a line, the call ends only after that has closed. So `End` is ahead of this, or was lost.
            self._arrivals.put_nowait(end if came_through_serve else LineLostError("its end never came"))
        except BaseException as error:  # Serve ends a call that its replica cannot take with `CancelledError`
            self._arrivals.put_nowait(error)


class Lines:
    """The sockets on which one gateway listens, and the replies that it expects there."""

    def __init__(self, node: str, node_host: str) -> None:
        self._node = node
        self._node_host = node_host
        # A line is not encrypted, so a cluster that encrypts its own traffic gets none between its nodes.
        self._may_cross_nodes = os.environ.get(_TLS_VARIABLE, "0").lower() not in ("1", "true")
        self._servers: list[asyncio.Server] = []
        self._ports: dict[str, int | None] = {}  # by host; None if it cannot listen there
        self._opening = asyncio.Lock()
        self._expected: dict[bytes, IncomingReply] = {}  # by ticket

    async def address_for(self, target_node: str | None) -> LineAddress | None:
        """Return a new address for a target. Only one on another node opens a port beyond loopback."""
        is_local = target_node == self._node
        if not is_local and not self._may_cross_nodes:
            return None
        host = _LOOPBACK if is_local else self._node_host
        async with self._opening:
            if host not in self._ports:
                self._ports[host] = await self._listen(host)
        port = self._ports[host]
        return None if port is None else LineAddress(host, port, secrets.token_bytes(_TICKET_BYTES))

    async def _listen(self, host: str) -> int | None:
        loop = asyncio.get_running_loop()
        try:
            server = await loop.create_server(lambda: _GatewayEnd(self._expected), host, 0, backlog=_BACKLOG)
        except OSError as error:  # as when Ray knows the node by a translated address
            logger.warning("Could not listen on %s (%s), so replies come through Serve.", host, error)
            return None
        self._servers.append(server)
        port: int = server.sockets[0].getsockname()[1]
        return port

    @contextlib.contextmanager
    def expect(
        self, address: LineAddress | None, pause: Callable[[], float], age_ns: Callable[[], int] = lambda: 0
    ) -> Iterator[IncomingReply]:
        """Admit one line at this address, until the `with` block ends. `age_ns` gives its request's age."""
        reply = IncomingReply(address, pause, age_ns)
        if address is not None:
            self._expected[address.ticket] = reply
        try:
            yield reply
        finally:
            reply.give_up()
            if address is not None:
                self._expected.pop(address.ticket, None)


class _GatewayEnd(LineEnd):
    """One line. Until it has shown a ticket, its peer may be anyone."""

    def __init__(self, expected: dict[bytes, IncomingReply]) -> None:
        super().__init__()
        self.most_frame_bytes = _MOST_TICKET_FRAME_BYTES
        self._expected = expected
        self._reply: IncomingReply | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._ticket_timer = asyncio.get_running_loop().call_later(_TICKET_SECONDS, transport.close)

    def connection_lost(self, error: Exception | None) -> None:
        """Leave the reply waiting. The target notices too, and its call then fails with the cause."""
        self._ticket_timer.cancel()

    def take(self, frame: Frame) -> None:
        if self._reply is not None:
            self._reply.take(frame)
            return
        self._reply = self._expected.pop(frame.ticket, None) if isinstance(frame, Ticket) else None
        if self._reply is None:
            self.send(End())
            self.transport.close()
            return
        self._ticket_timer.cancel()
        self.most_frame_bytes = LineEnd.most_frame_bytes
        self._reply.connect(self)
