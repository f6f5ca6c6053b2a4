"""The scheduler and the worker of `step_loop`, which vLLM loads by name in the engine's process.

Each of Foredraft's hooks is wrapped in a clock that adds its time, and the method of vLLM that the hook calls
is wrapped in one that takes its time off again. What remains is Foredraft's own.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from foredraft.engine.core.scheduler import RecordingScheduler
from tests.engines.worker import Worker

_SCHEDULER_HOOKS = ("_update_after_schedule", "update_from_output")
_RUNNER_HOOKS = ("execute_model", "prepare_inputs", "sample_tokens", "sample", "postprocess_sampled")
_REPLAYS = 300

Method = Callable[..., object]


@dataclass
class _KeptStep:
    """All that it takes to replay a step."""

    scheduler: RecordingScheduler
    scheduled: SchedulerOutput
    result: ModelRunnerOutput
    requests: dict[str, Request]


@dataclass
class _Clock:
    """What the scheduler and the worker, which share a process, have measured."""

    step_ns: int = 0  # of the current step, so far
    steps: list[tuple[int, int]] = field(default_factory=list)  # the batch size and the nanoseconds of each
    kept: dict[int, _KeptStep] = field(default_factory=dict)  # the latest step of each batch size
    is_replaying: bool = False


_clock = _Clock()


def _adding_time(hook: Method) -> Method:
    def call(*args: object, **kwargs: object) -> object:
        began = time.perf_counter_ns()
        result = hook(*args, **kwargs)
        elapsed = time.perf_counter_ns() - began
        _clock.step_ns += elapsed
        return result

    return call


def _subtracting_time(vllm_method: Method) -> Method:
    """Wrap a method of vLLM's own. A replay does not call it at all."""

    def call(*args: object, **kwargs: object) -> object:
        began = time.perf_counter_ns()
        result = None if _clock.is_replaying else vllm_method(*args, **kwargs)
        elapsed = time.perf_counter_ns() - began
        _clock.step_ns -= elapsed
        return result

    return call


def _wrapped(base: type, names: Sequence[str], wrap: Callable[[Method], Method], *later_bases: type) -> type:
    """A subclass of `base` in which the methods with these `names` are wrapped."""
    methods = {name: wrap(getattr(base, name)) for name in names}
    return type(base.__name__, (base, *later_bases), methods)


_VllmScheduler = _wrapped(Scheduler, _SCHEDULER_HOOKS, _subtracting_time)
_OurScheduler = _wrapped(RecordingScheduler, _SCHEDULER_HOOKS, _adding_time, _VllmScheduler)


class TimedScheduler(_OurScheduler):
    """A scheduler with clocks below and above Foredraft's subclass. It ends each step's measurement."""

    def update_from_output(
        self, scheduled: SchedulerOutput, result: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        batch = len(scheduled.num_scheduled_tokens)
        requests = dict(self.requests)  # before the update drops those that end
        outputs = super().update_from_output(scheduled, result)
        is_steady = not scheduled.scheduled_new_reqs and not scheduled.finished_req_ids
        if is_steady:
            _clock.steps.append((batch, _clock.step_ns))
            _clock.kept[batch] = _KeptStep(self, scheduled, result, requests)
        _clock.step_ns = 0
        return outputs


class TimedWorker(Worker):
    """A worker whose runner has clocks below and above Foredraft's subclass."""

    def init_device(self) -> None:
        super().init_device()
        vllm_runner = self.model_runner  # Foredraft's runner then extends its class
        vllm_runner.__class__ = _wrapped(type(vllm_runner), _RUNNER_HOOKS, _subtracting_time)

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        our_runner = self.model_runner
        our_runner.__class__ = _wrapped(type(our_runner), _RUNNER_HOOKS, _adding_time)
        super().load_model(*args, **kwargs)

    def take_times(self, batch: int) -> list[float]:
        """Foredraft's microseconds in each step of this batch size since the last call."""
        times = [step_ns / 1e3 for size, step_ns in _clock.steps if size == batch]
        _clock.steps = []
        return times

    def replay(self, batch: int) -> list[float]:
        """The same for one such step, run over and over without vLLM's work in between."""
        step = _clock.kept[batch]
        scheduler = step.scheduler
        scheduler.requests.update(step.requests)  # in place, since the backlogs share it
        scheduler._skip_tracker._synced.update(step.requests)
        had_empty_slots = self.model_runner._has_empty_slots
        self.model_runner._has_empty_slots = False  # a replay has no inputs in which to fill them
        _clock.is_replaying = True
        for _ in range(_REPLAYS):
            scheduler._update_after_schedule(step.scheduled)
            self.model_runner.execute_model(step.scheduled)
            self.model_runner.prepare_inputs()
            self.model_runner.sample(None, None, None)
            self.model_runner.postprocess_sampled()
            self.model_runner.sample_tokens(None)
            scheduler.update_from_output(step.scheduled, step.result)
        _clock.is_replaying = False
        self.model_runner._has_empty_slots = had_empty_slots
        for request_id in step.requests:
            del scheduler.requests[request_id]
            scheduler._backlogs._close(request_id)
        return self.take_times(batch)
