"""Carry step reports from vLLM's processes to the replica, without ever blocking the step loop.

Waking another thread costs a step more than all the rest of its report. So the channel is a bare socket,
and while steps come quickly its reader polls it and does not wait on it.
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

from foredraft.telemetry.records import Step, StepCounts, StepTimes, join

# A variable rather than an engine argument, which would change the key of vLLM's compilation cache.
ADDRESS_VARIABLE = "FOREDRAFT_ROUNDS_ADDRESS"
_BACKLOG, _BACKLOG_BYTES = 10_000, 64 << 20  # steps that are half reported, and reports that are unsent
_POLL_SECONDS, _POLLS = 0.02, 3

logger = logging.getLogger(__name__)
_decode = msgspec.msgpack.Decoder(StepCounts | StepTimes).decode


class StepWriter:
    """Use from one thread. Reports are dropped if the reader falls far behind."""

    def __init__(self) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
        self._socket.connect(os.environ[ADDRESS_VARIABLE])
        self._socket.setblocking(False)
        self._encode, self._unsent = msgspec.msgpack.Encoder().encode, bytearray()

    def send(self, report: StepCounts | StepTimes) -> None:
        data, unsent = self._encode(report), self._unsent
        if len(unsent) < _BACKLOG_BYTES:
            unsent += len(data).to_bytes(4) + data
        try:
            del unsent[: self._socket.send(unsent)]
        except OSError:  # the reader is behind, or gone
            return


class RoundReader:
    """Calls `on_step` with each step's records, from a thread of its own."""

    def __init__(self, private_directory: Path, on_step: Callable[[Step], None]) -> None:
        (path := private_directory / "rounds").unlink(missing_ok=True)
        self.address = str(path)
        self._listener = socket.create_server(self.address, family=socket.AF_UNIX)
        self._unread: dict[socket.socket, bytearray] = {}
        self._on_step = on_step
        self._unmatched: dict[int, StepCounts | StepTimes] = {}
        self._closing = False
        self._thread = threading.Thread(target=self._read, name="foredraft-rounds", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Return once everything that has arrived has been passed on."""
        self._closing = True
        self._thread.join()
        for each in (self._listener, *self._unread):
            each.close()

    def _read(self) -> None:
        polls = 0
        with selectors.DefaultSelector() as selector:
            selector.register(self._listener, selectors.EVENT_READ)
            while (ready := selector.select(0 if polls else 0.2)) or not self._closing:
                for key, _ in ready:
                    if key.fileobj is self._listener:
                        self._unread[writer := self._listener.accept()[0]] = bytearray()
                        selector.register(writer, selectors.EVENT_READ, writer)
                    elif not self._receive(key.data):
                        selector.unregister(key.data)
                if polls := _POLLS if ready else max(polls - 1, 0):
                    time.sleep(_POLL_SECONDS)

    def _receive(self, writer: socket.socket) -> bool:
        """Whether the writer is still there."""
        data, unread = writer.recv(1 << 20), self._unread[writer]
        unread += data
        while len(unread) >= (end := 4 + int.from_bytes(unread[:4])):
            report, unread[:end] = unread[4:end], b""
            try:
                self._join(_decode(report))
            except Exception:
                logger.exception("Lost the records of one step")
        return bool(data)

    def _join(self, report: StepCounts | StepTimes) -> None:
        other = self._unmatched.pop(report.step, None)
        counts, times = (report, other) if isinstance(report, StepCounts) else (other, report)
        if isinstance(counts, StepCounts) and isinstance(times, StepTimes):
            self._on_step(join(counts, times))
            return
        self._unmatched[report.step] = report
        if len(self._unmatched) > _BACKLOG:
            del self._unmatched[next(iter(self._unmatched))]
