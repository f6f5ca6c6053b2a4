"""The line: a TCP connection on which a target sends one reply back to the gateway.

A call reaches its target through Serve, which counts it, drains it and reports its failure. But each message
of a streaming call costs Ray about a millisecond, so the reply takes a line of its own:

1. The gateway listens, and passes its address and a random ticket along with the call.
2. The target connects and shows that `Ticket`. The gateway answers `Pause`, or `End` if the call is over.
3. The target sends the reply's parts, and then `End`.
4. Meanwhile the gateway may send `Pause` again. It closes the line at `End`, or cancels with its own `End`.

The first `Pause` says how old the request is, so the target can time it without comparing two hosts' clocks.

A gateway's death ends its requests at once. A frame is a length of four bytes and then MessagePack.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import msgspec

from foredraft.deployments.messages import Body, Head, Part, Prefilled

_LENGTH_BYTES = 4


@dataclass(frozen=True, slots=True)
class LineAddress:
    """Where a gateway waits for one reply."""

    host: str
    port: int
    ticket: bytes


@dataclass(frozen=True, slots=True)
class ReplyTerms:
    """How a gateway wants one reply sent."""

    pause_seconds: float = 0  # for which a stream gathers events between two messages, until a `Pause` comes
    address: LineAddress | None = None  # without one, the reply goes through Serve
    age_ns: int = 0  # of the request as the call left, by the gateway's clock


class LineLostError(Exception):
    """A line broke before its reply had ended. That says nothing of the target's engine."""


class Ticket(msgspec.Struct, array_like=True, tag=0):
    """A line's first frame."""

    ticket: bytes


class HeadFrame(msgspec.Struct, array_like=True, tag=1):
    """A `Head`."""

    status: int
    headers: dict[str, str]


class PrefilledFrame(msgspec.Struct, array_like=True, tag=2):
    """A `Prefilled`."""


class BodyFrame(msgspec.Struct, array_like=True, tag=3):
    """A `Body`."""

    data: bytes
    tokens: Sequence[int]
    prompt_tokens: int


class End(msgspec.Struct, array_like=True, tag=4):
    """The reply is whole, or from the gateway, is no longer wanted."""


class Pause(msgspec.Struct, array_like=True, tag=5):
    """A new value for `ReplyTerms.pause_seconds`. The first also has a new one for `ReplyTerms.age_ns`."""

    seconds: float
    age_ns: int = 0


PartFrame = HeadFrame | PrefilledFrame | BodyFrame
Frame = Ticket | PartFrame | End | Pause

_ENCODER = msgspec.msgpack.Encoder()
_DECODER = msgspec.msgpack.Decoder(Frame)


def frame_of(part: Part) -> PartFrame:
    if isinstance(part, Body):
        return BodyFrame(part.data, part.tokens, part.prompt_tokens)
    if isinstance(part, Head):
        return HeadFrame(part.status, part.headers)
    return PrefilledFrame()


def part_of(frame: PartFrame) -> Part:
    if isinstance(frame, BodyFrame):
        return Body(frame.data, frame.tokens, frame.prompt_tokens)
    if isinstance(frame, HeadFrame):
        return Head(frame.status, frame.headers)
    return Prefilled()


class LineEnd(asyncio.Protocol):
    """What the two ends share. A peer that sends anything but frames is cut off."""

    most_frame_bytes = 1 << 32

    def __init__(self) -> None:
        self._unread = bytearray()

    def take(self, frame: Frame) -> None:
        """Act on a frame from the other end."""
        raise NotImplementedError

    def send(self, frame: Frame) -> None:
        """Send a frame, unless the line is closed. It never waits."""
        if not self.transport.is_closing():
            data = _ENCODER.encode(frame)
            self.transport.write(len(data).to_bytes(_LENGTH_BYTES) + data)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._unread += data
        while len(self._unread) >= _LENGTH_BYTES and not self.transport.is_closing():
            length = int.from_bytes(self._unread[:_LENGTH_BYTES])
            if length > self.most_frame_bytes:
                self.transport.abort()
                return
            end = _LENGTH_BYTES + length
            if len(self._unread) < end:
                return
            try:
                frame = _DECODER.decode(self._unread[_LENGTH_BYTES:end])
            except msgspec.DecodeError:
                self.transport.abort()
                return
            del self._unread[:end]
            self.take(frame)
