"""Frames over a non-blocking TCP socket, and the handshake that opens one.

A plain socket rather than ZeroMQ: it needs no I/O thread between the step loop and the wire, it shows at
once when the peer has gone, and it can hold an unknown peer to a few hundred bytes.
"""

import hmac
import secrets
import select
import socket
import struct
import time
from collections import deque
from dataclasses import dataclass

import numpy as np

from foredraft.drafters.wire import protocol
from foredraft.drafters.wire.protocol import HEADER, Hello, Message, Proof, ProtocolError

_HANDSHAKE_SECONDS = 5
_HANDSHAKE_BYTES = 512
_SO_TIMESTAMPNS = 35
_TIMESPEC = struct.Struct("qq")
_NOTHING = memoryview(b"")


@dataclass(slots=True)
class Frame:
    message: Message
    payload: memoryview
    arrived_ns: int  # by the kernel's clock, however long the frame then waited to be read


class Connection:
    """No call waits longer than it is told to. All raise ConnectionError once the peer is gone."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # notices a node that has vanished
        for option, value in ((socket.TCP_KEEPIDLE, 10), (socket.TCP_KEEPINTVL, 5), (socket.TCP_KEEPCNT, 3)):
            sock.setsockopt(socket.IPPROTO_TCP, option, value)
        self.socket = sock
        self.peer: Hello | None = None
        self._limit = _HANDSHAKE_BYTES
        self._unsent: deque[memoryview] = deque()
        self._header = memoryview(bytearray(HEADER.size))
        self._frame = self._body = self._payload = _NOTHING
        self._unfilled = self._header
        self._poller = select.poll()

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    def send(self, message: Message, payload: memoryview = _NOTHING) -> None:
        """What does not fit in the socket now goes out during later calls."""
        self._unsent.append(memoryview(protocol.encode(message, len(payload))))
        if payload:
            self._unsent.append(payload)
        self.flush()

    def flush(self) -> None:
        try:
            while self._unsent:
                sent = self.socket.send(self._unsent[0])
                if rest := self._unsent.popleft()[sent:]:
                    self._unsent.appendleft(rest)
        except BlockingIOError:
            pass
        except OSError as error:
            raise ConnectionError(error.strerror) from None

    def receive(self, seconds: float = 0) -> Frame | None:
        """The next frame, or None if it is not complete in time."""
        deadline = time.monotonic() + seconds
        while True:
            self.flush()
            if frame := self._read():
                return frame
            if (left := deadline - time.monotonic()) <= 0:
                return None
            self._poller.register(self.socket, select.POLLIN | (select.POLLOUT if self._unsent else 0))
            self._poller.poll(1e3 * left)

    def close(self) -> None:
        self.socket.close()

    def authenticate(self, secret: bytes, replica: str, node: str, as_drafter: bool) -> None:
        """Each end proves that it knows the secret, which never travels, by signing both ends' nonces."""
        self.send(ours := Hello(secrets.token_bytes(32), replica, node))
        theirs = self._expect(Hello)
        assert isinstance(theirs, Hello)

        def sign(by_drafter: bool, own: Hello, other: Hello) -> bytes:
            return hmac.digest(
                secret, bytes([by_drafter]) + protocol.encode(own) + protocol.encode(other), "sha256"
            )

        self.send(Proof(sign(as_drafter, ours, theirs)))
        proof = self._expect(Proof)
        if not (
            isinstance(proof, Proof) and hmac.compare_digest(proof.digest, sign(not as_drafter, theirs, ours))
        ):
            raise ProtocolError("the peer does not hold this application's secret")
        self.peer, self._limit = theirs, protocol.MAX_BODY_BYTES + protocol.MAX_PAYLOAD_BYTES

    def _expect(self, kind: type[Message]) -> Message:
        frame = self.receive(_HANDSHAKE_SECONDS)
        if frame is None or not isinstance(frame.message, kind):
            raise ProtocolError("the peer did not complete the handshake")
        return frame.message

    def _read(self) -> Frame | None:
        while True:
            try:
                count, ancillary, _, _ = self.socket.recvmsg_into(
                    [self._unfilled], socket.CMSG_SPACE(_TIMESPEC.size)
                )
            except BlockingIOError:
                return None
            except OSError as error:
                raise ConnectionError(error.strerror) from None
            if not count:
                raise ConnectionError("the peer closed the connection")
            self._unfilled = self._unfilled[count:]
            if self._unfilled:
                continue
            if not self._frame:
                self._begin_frame()
                continue
            seconds, nanoseconds = _TIMESPEC.unpack(ancillary[0][2]) if ancillary else (0, time.time_ns())
            frame = Frame(protocol.decode(self._body), self._payload, seconds * 10**9 + nanoseconds)
            self._frame, self._unfilled = _NOTHING, self._header
            return frame

    def _begin_frame(self) -> None:
        body_bytes, payload_bytes = protocol.decode_header(self._header, self._limit)
        padding = -body_bytes % 16  # aligns the payload
        self._frame = np.empty(padding + body_bytes + payload_bytes, np.uint8).data[padding:]
        self._unfilled, self._body, self._payload = (
            self._frame,
            self._frame[:body_bytes],
            self._frame[body_bytes:],
        )
