"""Frames over a non-blocking TCP socket, and the handshake that opens one.

It is a plain socket rather than ZeroMQ for three reasons: it needs no I/O thread between the step loop and
the wire, it shows at once when the peer has gone, and it can hold an unknown peer to a few hundred bytes.
"""

import hmac
import secrets
import select
import socket
import struct
import time
from collections import deque
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from foredraft.drafters.wire import protocol
from foredraft.drafters.wire.protocol import HEADER, NO_PAYLOAD, Hello, Message, Proof, ProtocolError

# What a peer is allowed for each frame until it has proved that it holds the secret.
_HANDSHAKE_SECONDS = 5
_HANDSHAKE_BYTES = 512

# TCP's keep-alive probes notice a node that has vanished.
_KEEPALIVE_IDLE_SECONDS = 10
_KEEPALIVE_INTERVAL_SECONDS = 5
_KEEPALIVE_PROBES = 3

_SO_TIMESTAMPNS = 35  # Linux's option to report when received bytes arrived, which `socket` does not name
_TIMESPEC = struct.Struct("qq")  # seconds, nanoseconds
_TIMESTAMP_SPACE = socket.CMSG_SPACE(_TIMESPEC.size)

_PAYLOAD_ALIGNMENT = 16  # bytes

_HandshakeMessage = TypeVar("_HandshakeMessage", Hello, Proof)


@dataclass(slots=True)
class Frame:
    """A message that has been received, with its payload."""

    message: Message
    payload: memoryview
    arrived_ns: int  # by the kernel's clock, however long the frame then waited to be read


class Connection:
    """One end of the connection between a target and a drafter.

    No call waits longer than it is told to. All raise ConnectionError once the peer is gone.
    """

    def __init__(self, sock: socket.socket) -> None:
        _configure(sock)
        self.socket = sock
        self.peer: Hello | None = None  # once it is authenticated
        self._reader = _FrameReader(sock, limit=_HANDSHAKE_BYTES)
        self._unsent: deque[memoryview] = deque()
        self._poller = select.poll()

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    def send(self, message: Message, payload: memoryview = NO_PAYLOAD) -> None:
        """Send a frame without waiting. What does not fit in the socket now goes out during later calls."""
        self._unsent.append(memoryview(protocol.encode(message, len(payload))))
        if payload:
            self._unsent.append(payload)
        self._flush()

    def receive(self, seconds: float = 0) -> Frame | None:
        """The next frame, or None if it is not complete within `seconds`."""
        deadline = time.monotonic() + seconds
        while True:
            self._flush()
            frame = self._reader.read()
            if frame is not None:
                return frame
            seconds_left = deadline - time.monotonic()
            if seconds_left <= 0:
                return None
            self._wait_for_socket(seconds_left)

    def close(self) -> None:
        self.socket.close()

    def authenticate(self, secret: bytes, replica: str, node: str, as_drafter: bool) -> None:
        """Run the handshake under our own `replica` and `node`. Raises unless the peer holds the secret.

        The secret never travels. Each end proves that it knows it by signing both ends' nonces.
        """
        ours = Hello(secrets.token_bytes(protocol.NONCE_BYTES), replica, node)
        self.send(ours)
        theirs = self._expect(Hello)

        self.send(Proof(_sign(secret, signer=ours, other=theirs, by_drafter=as_drafter)))
        expected = _sign(secret, signer=theirs, other=ours, by_drafter=not as_drafter)
        if not hmac.compare_digest(self._expect(Proof).digest, expected):
            raise ProtocolError("the peer does not hold this application's secret")

        self.peer = theirs
        self._reader.limit = protocol.MAX_FRAME_BYTES

    def _expect(self, kind: type[_HandshakeMessage]) -> _HandshakeMessage:
        frame = self.receive(_HANDSHAKE_SECONDS)
        if frame is None or not isinstance(frame.message, kind):
            raise ProtocolError("the peer did not complete the handshake")
        return frame.message

    def _flush(self) -> None:
        """Send as much of what is unsent as the socket takes now."""
        try:
            while self._unsent:
                sent = self.socket.send(self._unsent[0])
                remainder = self._unsent.popleft()[sent:]
                if remainder:
                    self._unsent.appendleft(remainder)
        except BlockingIOError:
            pass
        except OSError as error:
            raise ConnectionError(error.strerror) from None

    def _wait_for_socket(self, seconds: float) -> None:
        """Wait until there is something to read, or room for what is unsent."""
        events = select.POLLIN
        if self._unsent:
            events |= select.POLLOUT
        self._poller.register(self.socket, events)
        self._poller.poll(1e3 * seconds)


class _FrameReader:
    """Puts frames together from a socket's bytes, in whatever pieces those arrive.

    It fills the header first, and then one buffer of the size that the header names. The payload is a view
    of that buffer, so it is never copied.
    """

    def __init__(self, sock: socket.socket, limit: int) -> None:
        self.limit = limit  # on the bytes of a frame's body and payload together
        self._socket = sock
        self._header = memoryview(bytearray(HEADER.size))
        self._contents: memoryview | None = None  # the body and the payload, once the header is whole
        self._body_bytes = 0
        self._unfilled = self._header  # where the next bytes go

    def read(self) -> Frame | None:
        """The next frame, or None if the socket runs dry before its end."""
        while True:
            try:
                count, ancillary, _, _ = self._socket.recvmsg_into([self._unfilled], _TIMESTAMP_SPACE)
            except BlockingIOError:
                return None
            except OSError as error:
                raise ConnectionError(error.strerror) from None
            if count == 0:
                raise ConnectionError("the peer closed the connection")

            self._unfilled = self._unfilled[count:]
            if self._unfilled:
                continue
            if self._contents is not None:
                return self._end_frame(self._contents, _arrival_ns(ancillary))
            self._begin_contents()

    def _begin_contents(self) -> None:
        body_bytes, payload_bytes = protocol.decode_header(self._header, self.limit)
        padding = -body_bytes % _PAYLOAD_ALIGNMENT  # it goes before the body, and aligns the payload
        buffer = np.empty(padding + body_bytes + payload_bytes, np.uint8)
        self._contents = buffer.data[padding:]
        self._body_bytes = body_bytes
        self._unfilled = self._contents

    def _end_frame(self, contents: memoryview, arrived_ns: int) -> Frame:
        message = protocol.decode(contents[: self._body_bytes])
        self._contents = None
        self._unfilled = self._header
        return Frame(message, contents[self._body_bytes :], arrived_ns)


def _configure(sock: socket.socket) -> None:
    sock.setblocking(False)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_IDLE_SECONDS)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _KEEPALIVE_INTERVAL_SECONDS)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, _KEEPALIVE_PROBES)


def _arrival_ns(ancillary: list[tuple[int, int, bytes]]) -> int:
    """When the kernel received the bytes that came with this ancillary data, or now if it does not say."""
    if not ancillary:
        return time.time_ns()
    _level, _kind, timespec = ancillary[0]
    seconds, nanoseconds = _TIMESPEC.unpack(timespec)
    return int(seconds * 10**9 + nanoseconds)


def _sign(secret: bytes, signer: Hello, other: Hello, by_drafter: bool) -> bytes:
    """One end's proof. It covers that end's role, so that no proof can be sent back to its maker."""
    role = b"\x01" if by_drafter else b"\x00"
    return hmac.digest(secret, role + protocol.encode(signer) + protocol.encode(other), "sha256")
