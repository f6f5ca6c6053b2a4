"""A target's end of the line, on which it sends a reply to the gateway. See `deployments/line.py`."""

import asyncio
import logging
import socket
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from foredraft.deployments.line import (
    End,
    Frame,
    LineAddress,
    LineEnd,
    LineLostError,
    Pause,
    ReplyTerms,
    Ticket,
    frame_of,
)
from foredraft.deployments.messages import Part

# Makes a reply. It is given a function that says for how long a stream gathers events between two messages,
# and the time at which the request reached the gateway, by this machine's clock.
Answer = Callable[[Callable[[], float], int], AsyncGenerator[Part]]

_CONNECT_SECONDS = 3
_ANSWER_SECONDS = 10
_AVOID_SECONDS = 60  # for which a host that could not be reached gets its replies through Serve
# A node that is lost closes nothing. These make the kernel give up a line after 30 seconds without an answer.
_LIVENESS_OPTIONS = (
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 10),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5),
    (socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 30_000),
)

logger = logging.getLogger("ray.serve")


class Replier:
    """The sender of one target's replies. Each goes on a line if it can, and else through Serve."""

    def __init__(self) -> None:
        self._avoided_until: dict[str, float] = {}  # by host

    async def reply(self, terms: ReplyTerms, answer: Answer) -> AsyncGenerator[Part]:
        """Send a reply, and yield the parts that must go through Serve.

        Raises `LineLostError`, having closed the reply, if the line breaks without the gateway's `End`.
        """
        received_ns = time.time_ns() - terms.age_ns
        line = await self._connect(terms)
        if line is None:
            async with aclosing(answer(lambda: terms.pause_seconds, received_ns)) as parts:
                async for part in parts:
                    yield part
            return
        try:
            if not line.is_given_up:
                # Each estimate is late by one message's journey, and a call's through Serve may be long.
                received_ns = min(received_ns, line.received_ns)
                await line.carry(answer(lambda: line.pause_seconds, received_ns))
        finally:
            line.transport.close()

    async def _connect(self, terms: ReplyTerms) -> "_TargetEnd | None":
        address = terms.address
        if address is None or time.monotonic() < self._avoided_until.get(address.host, 0):
            return None
        loop = asyncio.get_running_loop()
        line = _TargetEnd(terms.pause_seconds)
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                await loop.create_connection(lambda: line, address.host, address.port)
        except OSError as error:
            self._avoid(address, error)
            return None
        connection = line.transport.get_extra_info("socket")
        for level, option, value in _LIVENESS_OPTIONS:
            connection.setsockopt(level, option, value)
        try:
            await line.show_ticket(address.ticket)
        except OSError as error:
            self._avoid(address, error)
            return None
        return line

    def _avoid(self, address: LineAddress, error: OSError) -> None:
        # A refusal costs no time, and the host may have other gateways.
        if isinstance(error, ConnectionRefusedError):
            logger.debug("The gateway at %s:%d refuses lines.", address.host, address.port)
            return
        self._avoided_until[address.host] = time.monotonic() + _AVOID_SECONDS
        logger.warning(
            "Could not connect to the gateway at %s:%d (%r), so replies go through Serve, which is slower.",
            address.host,
            address.port,
            error,
        )


class _TargetEnd(LineEnd):
    def __init__(self, pause_seconds: float) -> None:
        super().__init__()
        self.pause_seconds = pause_seconds
        self.received_ns = 0  # when the request reached the gateway, once that has answered
        self.is_given_up = False  # by the gateway, as when its client has left
        self._closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._answered: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def show_ticket(self, ticket: bytes) -> None:
        """Return once the gateway has answered. Raises `OSError` if no gateway seems to be there."""
        self.send(Ticket(ticket))
        outcomes = [self._answered, self._closed]
        try:
            await asyncio.wait(outcomes, timeout=_ANSWER_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            if not self._answered.done():
                raise ConnectionResetError("the ticket got no answer")
        except BaseException:
            self.transport.close()
            raise

    def take(self, frame: Frame) -> None:
        if not self._answered.done():
            self.received_ns = time.time_ns() - (frame.age_ns if isinstance(frame, Pause) else 0)
            self._answered.set_result(None)
        if isinstance(frame, Pause):
            self.pause_seconds = frame.seconds
        elif isinstance(frame, End):
            self.is_given_up = True
            self.transport.close()

    def connection_lost(self, error: Exception | None) -> None:
        self._closed.set_result(None)

    async def carry(self, parts: AsyncGenerator[Part]) -> None:
        """Send a whole reply, and wait until the gateway has it, since a drained replica exits at once."""
        sending = asyncio.create_task(self._send_all(parts))
        try:
            await asyncio.wait([sending, self._closed], return_when=asyncio.FIRST_COMPLETED)
        finally:
            sending.cancel()
            await asyncio.wait([sending])
        if sending.cancelled():
            if self.is_given_up:
                return
            raise LineLostError("the gateway hung up")
        sending.result()
        await asyncio.wait([self._closed])

    async def _send_all(self, parts: AsyncGenerator[Part]) -> None:
        async with aclosing(parts):
            async for part in parts:
                self.send(frame_of(part))
        self.send(End())
