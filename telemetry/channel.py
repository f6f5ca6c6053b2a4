"""Carry step reports from vLLM's processes to the replica, without ever blocking the step loop.

The scheduler and the worker each hold a `StepWriter`, and the replica holds the `RoundReader`. Between them
is a Unix socket. On it, each report is its length in four bytes, and then its msgpack encoding.

Waking another thread costs a step more than all the rest of its report. So the channel is a bare socket,
and while steps come quickly its reader polls it and does not wait on it. Two libraries were measured
beside it on two shared CPU cores. These are the microseconds to send the two reports of a step, as the range
of three runs' medians over 1,000 steps:

                                  batch 1    batch 64
    this socket                   9 to 23    22 to 27
    pyzmq, PUSH and PULL          20 to 32   47 to 68
    multiprocessing.connection    11 to 25   26 to 33

pyzmq never blocks either, but it wakes an I/O thread, and was slower in every run.
`multiprocessing.connection` has no send that does not block: at batch 64, it stopped the sender 41 steps
after its reader had stalled.
"""

import logging
import os
import selectors
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from foredraft.telemetry.guard import Guard
from foredraft.telemetry.records import ENGINE_SHIFT, Step, StepCounts, StepTimes, join

# A variable rather than an engine argument, which would change the key of vLLM's compilation cache.
ADDRESS_VARIABLE = "FOREDRAFT_ROUNDS_ADDRESS"

_HEADER_BYTES = 4  # a report's length
_SOCKET_BUFFER_BYTES = 4 << 20
_MAX_UNSENT_BYTES = 64 << 20  # past this, a writer drops its reports
_RECEIVE_BYTES = 1 << 20
_MAX_UNMATCHED_STEPS = 10_000  # past this, the reader forgets the oldest step that has only one report

_POLL_SECONDS = 0.02
_EMPTY_POLLS = 3  # after this many in a row, the reader goes back to waiting on the socket
_WAIT_SECONDS = 0.2  # the longest that it then takes to notice `close`
_CLOSE_SECONDS = 5

logger = logging.getLogger(__name__)
_decode = msgspec.msgpack.Decoder(StepCounts | StepTimes).decode


class StepWriter:
    """The sending end of the channel. Use it from one thread."""

    def __init__(self) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER_BYTES)
        self._socket.connect(os.environ[ADDRESS_VARIABLE])
        self._socket.setblocking(False)
        self._encode = msgspec.msgpack.Encoder().encode
        self._unsent = bytearray()

    def send(self, report: StepCounts | StepTimes) -> None:
        """Send a report without blocking.

        What the socket does not take now goes with the next report. If the reader falls far behind, whole
        reports are dropped.
        """
        if len(self._unsent) < _MAX_UNSENT_BYTES:
            payload = self._encode(report)
            self._unsent += len(payload).to_bytes(_HEADER_BYTES) + payload
        try:
            sent = self._socket.send(self._unsent)
        except OSError:  # the reader is behind, or gone
            return
        del self._unsent[:sent]


class RoundReader:
    """The receiving end of the channel. It calls `on_step` with each step, from a thread of its own.

    Writers find it by `address`, which its owner puts in the environment as `ADDRESS_VARIABLE`.
    """

    def __init__(self, private_directory: Path, on_step: Callable[[Step], None]) -> None:
        path = private_directory / "rounds"
        path.unlink(missing_ok=True)
        self.address = str(path)
        # The number of each data-parallel engine's last step, by the scheduler's report alone.
        self.latest_steps: dict[int, int] = {}
        self._on_step = on_step
        self._step_guard = Guard(logger, "Lost the records of a step")
        self._socket_guard = Guard(logger, "Could not read the engine's reports")
        self._listener = socket.create_server(self.address, family=socket.AF_UNIX)
        self._buffers: dict[socket.socket, bytearray] = {}  # each writer's bytes that are not decoded yet
        self._unmatched: dict[int, StepCounts | StepTimes] = {}  # the report that came first, by step
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="foredraft-rounds", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Stop reading, once everything that has arrived has been passed on."""
        self._closing = True
        self._thread.join(_CLOSE_SECONDS)
        self._listener.close()
        for connection in list(self._buffers):
            connection.close()

    def _run(self) -> None:
        polls_left = 0
        with selectors.DefaultSelector() as selector:
            selector.register(self._listener, selectors.EVENT_READ)
            while True:
                ready = selector.select(timeout=0 if polls_left else _WAIT_SECONDS)
                if ready:
                    polls_left = _EMPTY_POLLS
                elif self._closing:
                    return
                elif polls_left:
                    polls_left -= 1

                for key, _ in ready:
                    with self._socket_guard:
                        if key.fileobj is self._listener:
                            self._accept(selector)
                        else:
                            self._receive(selector, connection=key.data)
                if polls_left:
                    time.sleep(_POLL_SECONDS)

    def _accept(self, selector: selectors.BaseSelector) -> None:
        connection, _ = self._listener.accept()
        self._buffers[connection] = bytearray()
        selector.register(connection, selectors.EVENT_READ, data=connection)

    def _receive(self, selector: selectors.BaseSelector, connection: socket.socket) -> None:
        """Read what a writer has sent, and handle each report that is now whole."""
        data = connection.recv(_RECEIVE_BYTES)
        if not data:  # the writer has gone
            selector.unregister(connection)
            del self._buffers[connection]
            connection.close()
            return

        buffer = self._buffers[connection]
        buffer += data
        while len(buffer) >= _HEADER_BYTES:
            end = _HEADER_BYTES + int.from_bytes(buffer[:_HEADER_BYTES])
            if len(buffer) < end:
                return
            payload = buffer[_HEADER_BYTES:end]
            del buffer[:end]
            with self._step_guard:
                self._match(_decode(payload))

    def _match(self, report: StepCounts | StepTimes) -> None:
        """Pass the step on if this is its second report, and otherwise keep the report until that comes."""
        if isinstance(report, StepCounts):
            self.latest_steps[report.step >> ENGINE_SHIFT] = report.step
        earlier = self._unmatched.pop(report.step, None)
        if isinstance(report, StepCounts) and isinstance(earlier, StepTimes):
            self._on_step(join(report, earlier))
        elif isinstance(report, StepTimes) and isinstance(earlier, StepCounts):
            self._on_step(join(earlier, report))
        else:
            self._unmatched[report.step] = report
            if len(self._unmatched) > _MAX_UNMATCHED_STEPS:
                oldest = next(iter(self._unmatched))
                del self._unmatched[oldest]
                self._step_guard.count_failure()
