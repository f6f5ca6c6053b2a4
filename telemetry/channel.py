"""Carry step reports from vLLM's processes to the replica, without ever blocking the step loop."""

import contextlib
import logging
import os
import threading
from collections.abc import Callable
from pathlib import Path

import msgspec
import zmq

from foredraft.telemetry.records import Step, StepCounts, StepTimes, join

# A variable rather than an engine argument, which would change the key of vLLM's compilation cache.
ADDRESS_VARIABLE = "FOREDRAFT_ROUNDS_ADDRESS"
_BACKLOG = 10_000  # steps

logger = logging.getLogger(__name__)


class StepWriter:
    """Use from one thread. Reports are dropped if the reader falls far behind."""

    def __init__(self) -> None:
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PUSH)
        self._socket.setsockopt(zmq.SNDHWM, _BACKLOG)
        self._socket.setsockopt(zmq.LINGER, 500)
        self._socket.connect(os.environ[ADDRESS_VARIABLE])
        self._encode = msgspec.msgpack.Encoder().encode

    def send(self, report: StepCounts | StepTimes) -> None:
        with contextlib.suppress(zmq.Again):
            self._socket.send(self._encode(report), zmq.NOBLOCK)


class RoundReader:
    """Calls `on_step` with each step's records, from a thread of its own."""

    def __init__(self, private_directory: Path, on_step: Callable[[Step], None]) -> None:
        self.address = f"ipc://{private_directory}/rounds"
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PULL)
        self._socket.bind(self.address)
        self._on_step = on_step
        self._unmatched: dict[int, StepCounts | StepTimes] = {}
        self._closing = False
        self._thread = threading.Thread(target=self._read, name="foredraft-rounds", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Return once everything that has arrived has been passed on."""
        self._closing = True
        self._thread.join()
        self._socket.close()

    def _read(self) -> None:
        decode = msgspec.msgpack.Decoder(StepCounts | StepTimes).decode
        while (waiting := self._socket.poll(200)) or not self._closing:
            if waiting:
                try:
                    self._join(decode(self._socket.recv()))
                except Exception:
                    logger.exception("Lost the records of one step")

    def _join(self, report: StepCounts | StepTimes) -> None:
        other = self._unmatched.pop(report.step, None)
        counts, times = (report, other) if isinstance(report, StepCounts) else (other, report)
        if isinstance(counts, StepCounts) and isinstance(times, StepTimes):
            self._on_step(join(counts, times))
            return
        self._unmatched[report.step] = report
        if len(self._unmatched) > _BACKLOG:
            del self._unmatched[next(iter(self._unmatched))]
