"""Time verifying and drafting, without making the step loop wait for a device."""

import queue
import threading
import time
from collections.abc import Callable
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import torch

from foredraft.telemetry.channel import StepWriter
from foredraft.telemetry.records import Interval, RemoteDraft, StepTimes

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.input_batch import InputBatch

Report = Callable[[list[int]], StepTimes]  # from the times of a step's marks


class HostClock:
    """For a CPU, where work is done when its call returns."""

    def __init__(self) -> None:
        self._writer = StepWriter()

    def mark(self) -> Any:
        return time.time_ns()

    def resolve(self, marks: list[Any], report: Report) -> None:
        self._writer.send(report(marks))


class DeviceClock:
    """For a GPU: marks are events on its stream, and a thread of our own waits for them."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pending: queue.SimpleQueue[tuple[list[Any], Report]] = queue.SimpleQueue()
        threading.Thread(target=self._wait, name="foredraft-clock", daemon=True).start()

    def mark(self) -> Any:
        event = torch.cuda.Event(enable_timing=True, blocking=True)
        event.record()
        return event

    def resolve(self, marks: list[Any], report: Report) -> None:
        self._pending.put((marks, report))

    def _wait(self) -> None:
        torch.cuda.set_device(self._device)
        writer, previous, ended = StepWriter(), None, 0
        while True:
            marks, report = self._pending.get()
            last = marks[-1]
            last.synchronize()
            # This thread may wake late, so prefer the device's own account, allowing its clock to drift.
            now = time.time_ns()
            ended = now if previous is None else min(now, ended + int(previous.elapsed_time(last) * 1.001e6))
            previous = last
            writer.send(report([ended - int(mark.elapsed_time(last) * 1e6) for mark in marks]))


def _proposals(requests: list[str], inputs: torch.Tensor, starts: torch.Tensor) -> dict[str, list[int]]:
    tokens = inputs.tolist()
    return {
        name: tokens[start + 1 : end]
        for name, (start, end) in zip(requests, pairwise(starts.tolist()), strict=False)
    }


class StepTimer:
    """Marks a step's start, the start of its drafting if it has any, and its end."""

    def __init__(self, device: torch.device, capture_proposals: bool) -> None:
        self._capture_proposals = capture_proposals
        self._clock = HostClock() if device.type == "cpu" else DeviceClock(device)
        self._step: int | None = None  # None for vLLM's own warm-up and profiling runs
        self._marks: list[Any] = []
        self._verified: tuple[list[str], torch.Tensor, torch.Tensor] | None = None

    def begin(self, step: int | None) -> None:
        self._step, self._marks, self._verified = step, [], None
        self.mark()

    def mark(self) -> None:
        if self._step is not None:
            self._marks.append(self._clock.mark())

    def note_proposals(self, batch: "InputBatch") -> None:
        """The copies are done by the time of the last mark."""
        if self._capture_proposals and self._step is not None:
            inputs = batch.input_ids[batch.logits_indices].to("cpu", non_blocking=True)
            starts = batch.cu_num_logits.to("cpu", non_blocking=True, copy=True)
            self._verified = (batch.req_ids, inputs, starts)

    def end(self, remote: RemoteDraft | None) -> None:
        step, verified = self._step, self._verified
        if step is None:
            return
        self.mark()
        self._step = None

        def report(times: list[int]) -> StepTimes:
            draft = Interval(*times[1:]) if len(times) == 3 else None
            proposals = _proposals(*verified) if verified else {}
            return StepTimes(step, Interval(*times[:2]), draft, remote, proposals)

        self._clock.resolve(self._marks, report)
