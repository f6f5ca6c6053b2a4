"""Time verifying and drafting, without making the step loop wait for a device.

The `StepTimer` takes a timestamp at a step's start, at the start of its drafting if it has any, and at its
end. A clock turns those into times of day, and sends the step's report to the replica.
"""

import logging
import queue
import threading
import time
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from foredraft.telemetry.channel import StepWriter
from foredraft.telemetry.guard import Guard
from foredraft.telemetry.records import Interval, LookupProspects, RemoteDraft, StepTimes

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.input_batch import InputBatch

    from foredraft.engine.worker.proposer import Composition

_NS_PER_MS = 1e6
_LONGEST_DEVICE_MS_IN_NS = 1.001e6  # the device's clock may run slow by a thousandth
_MAX_UNREPORTED_STEPS = 1000  # past this, a GPU's clock drops a step's times

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class _CapturedProposals:
    """The inputs that a step verified, on their way to the host. They have arrived once the step ends."""

    request_ids: list[str]
    inputs: Tensor  # [rows]: each request's last token, then its drafts
    starts: Tensor  # [requests + 1]: the first row of each request

    def by_request(self) -> dict[str, list[int]]:
        inputs = self.inputs.tolist()
        bounds = pairwise(self.starts.tolist())
        return {
            request_id: inputs[start + 1 : end]
            for request_id, (start, end) in zip(self.request_ids, bounds, strict=False)
        }


@dataclass(slots=True)
class _CapturedSources:
    """What a `Proposer` knows of a step, on its way to the host in the same way."""

    verdicts: Tensor  # [requests, 2]
    prospects: Tensor | None  # [requests, slots]
    passes: int | None

    def add_to(self, report: StepTimes) -> None:
        report.copied, report.first_drafts = self.verdicts.T.tolist()
        report.passes = self.passes
        if self.prospects is not None:
            survival = self.prospects.numpy()
            report.prospects = LookupProspects(
                float((survival[:, 0] > 0).mean()), survival.mean(axis=0).tolist()
            )


@dataclass(slots=True)
class _TimedStep:
    """All of a step's report but its times."""

    number: int
    proposals: _CapturedProposals | None = None
    remote: RemoteDraft | None = None
    sources: _CapturedSources | None = None

    def report(self, times: list[int]) -> StepTimes:
        """The report, given the time of each of the step's timestamps, in nanoseconds since the epoch."""
        has_drafted = len(times) == 3
        report = StepTimes(
            step=self.number,
            verify=Interval(times[0], times[1]),
            draft=Interval(times[1], times[2]) if has_drafted else None,
            remote=self.remote,
            proposals={} if self.proposals is None else self.proposals.by_request(),
        )
        if self.sources is not None:
            self.sources.add_to(report)
        return report


class HostClock:
    """The clock of a CPU, where work is done when its call returns."""

    def __init__(self) -> None:
        self._writer = StepWriter()
        self._times: list[int] = []

    def start(self) -> None:
        """Take the first timestamp of a step."""
        self._times = [time.time_ns()]

    def stamp(self) -> None:
        """Take one more timestamp."""
        self._times.append(time.time_ns())

    def send(self, step: _TimedStep) -> None:
        """Report `step`, with the timestamps since `start`."""
        self._writer.send(step.report(self._times))


class DeviceClock:
    """The clock of a GPU. Its timestamps are events on the stream, and a thread of its own waits for them."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._events: list[torch.cuda.Event] = []
        self._unreported: queue.SimpleQueue[tuple[_TimedStep, list[torch.cuda.Event]]] = queue.SimpleQueue()
        self._writer = StepWriter()
        self._previous_end: torch.cuda.Event | None = None  # of the last step that was reported
        self._previous_end_ns = 0
        self._guard = Guard(logger, "Lost the times of a step")
        threading.Thread(target=self._report_steps, name="foredraft-clock", daemon=True).start()

    def start(self) -> None:
        """Take the first timestamp of a step."""
        self._events = []
        self.stamp()

    def stamp(self) -> None:
        """Take one more timestamp."""
        event = torch.cuda.Event(enable_timing=True, blocking=True)
        event.record()
        self._events.append(event)

    def send(self, step: _TimedStep) -> None:
        """Report `step`, with the timestamps since `start`, once the device has reached them."""
        if self._unreported.qsize() < _MAX_UNREPORTED_STEPS:
            self._unreported.put((step, self._events))
        else:
            self._guard.count_failure()

    def _report_steps(self) -> None:
        with self._guard:
            torch.cuda.set_device(self._device)
        while True:
            step, events = self._unreported.get()
            with self._guard:
                self._writer.send(step.report(self._times_of(events)))

    def _times_of(self, events: list[torch.cuda.Event]) -> list[int]:
        """Wait for the device to reach a step's events, and return when it reached each."""
        end = events[-1]
        previous_end = self._previous_end
        self._previous_end = None  # so that an event which fails spoils no later step
        end.synchronize()
        end_ns = time.time_ns()
        if previous_end is not None:
            # This thread may have woken late, so prefer the device's own account of the time since.
            elapsed_ns = int(previous_end.elapsed_time(end) * _LONGEST_DEVICE_MS_IN_NS)
            end_ns = min(end_ns, self._previous_end_ns + elapsed_ns)
        self._previous_end = end
        self._previous_end_ns = end_ns
        return [end_ns - int(event.elapsed_time(end) * _NS_PER_MS) for event in events]


class StepTimer:
    """Times each step on one rank, and reports it. With `capture_text`, a report has the proposals too."""

    def __init__(self, device: torch.device, capture_text: bool) -> None:
        self.capture_text = capture_text
        self._clock = HostClock() if device.type == "cpu" else DeviceClock(device)
        self._step: _TimedStep | None = None

    def begin_step(self, number: int | None) -> None:
        """Start to time a step. One without a `number` is part of vLLM's warm-up, and is not reported."""
        if number is None:
            self._step = None
            return
        self._step = _TimedStep(number)
        self._clock.start()

    def capture_proposals(self, batch: "InputBatch") -> None:
        """If text is captured, start to copy the proposals that `batch` verifies to the host."""
        if self.capture_text and self._step is not None:
            inputs = batch.input_ids[batch.logits_indices].to("cpu", non_blocking=True)
            starts = batch.cu_num_logits.to("cpu", non_blocking=True, copy=True)
            self._step.proposals = _CapturedProposals(batch.req_ids, inputs, starts)

    def capture_sources(self, composition: "Composition") -> None:
        """Start to copy to the host which source proposed, and how both have fared."""
        if self._step is None:
            return
        prospects = composition.prospects
        self._step.sources = _CapturedSources(
            verdicts=composition.verdicts.to("cpu", non_blocking=True),
            prospects=None if prospects is None else prospects.to("cpu", non_blocking=True),
            passes=composition.passes,
        )

    def begin_drafting(self) -> None:
        """Note that verifying has ended, and that drafting begins."""
        if self._step is not None:
            self._clock.stamp()

    def end_step(self, remote: RemoteDraft | None) -> None:
        """Report the step. `remote` tells how its exchange with a remote drafter went."""
        if self._step is None:
            return
        self._clock.stamp()
        self._step.remote = remote
        self._clock.send(self._step)
        self._step = None
