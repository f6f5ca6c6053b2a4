"""Time verifying and drafting, without making the step loop wait for a device.

Relies on the runner's `execute_model` and `sample_tokens` being called in turn for each step, with the
speculator's `propose` inside the second.
"""

import queue
import threading
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch

from foredraft.telemetry.channel import StepWriter
from foredraft.telemetry.records import Interval, StepTimes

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
    def __init__(self, runner: Any, capture_proposals: bool) -> None:
        self._capture_proposals = capture_proposals
        self._verified: Any = None
        self._clock = HostClock() if runner.device.type == "cpu" else DeviceClock(runner.device)
        self._speculator = runner.speculator
        self._step: int | None = None  # None for vLLM's own warm-up and profiling runs
        self._marks: list[Any] = []
        self._execute, runner.execute_model = runner.execute_model, self.execute_model
        self._sample, runner.sample_tokens = runner.sample_tokens, self.sample_tokens
        if runner.speculator is not None:
            self._propose, runner.speculator.propose = runner.speculator.propose, self.propose

    def execute_model(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        self._step = getattr(scheduler_output, "foredraft_step", None)
        self._marks = []
        self._mark()
        return self._execute(scheduler_output, *args, **kwargs)

    def propose(self, *args: Any, **kwargs: Any) -> Any:
        if (
            self._capture_proposals and self._step is not None
        ):  # the copies are done by the time of the last mark
            batch = args[0]
            copies = (
                each.to("cpu", non_blocking=True, copy=True)
                for each in (batch.input_ids[batch.logits_indices], batch.cu_num_logits)
            )
            self._verified = (batch.req_ids, *copies)
        self._mark()
        return self._propose(*args, **kwargs)

    def sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        output = self._sample(*args, **kwargs)
        self._mark()
        if (step := self._step) is not None:
            remote = getattr(self._speculator, "last_exchange", None)
            verified, self._verified = self._verified, None

            def report(times: list[int]) -> StepTimes:
                draft = Interval(*times[1:]) if len(times) == 3 else None
                return StepTimes(
                    step, Interval(*times[:2]), draft, remote, _proposals(*verified) if verified else {}
                )

            self._clock.resolve(self._marks, report)
        self._step = None
        return output

    def _mark(self) -> None:
        if self._step is not None:
            self._marks.append(self._clock.mark())
