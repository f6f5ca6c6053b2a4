"""The scheduler and the worker of `step_loop`, which vLLM loads by name in the engine's process."""

import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler

from foredraft.engine.core.scheduler import RecordingScheduler
from tests.engines.worker import Worker

_SCHEDULER = ("schedule", "_update_after_schedule", "update_from_output")
_RUNNER = ("execute_model", "prepare_inputs", "sample_tokens", "sample", "postprocess_sampled")
_REPLAYS = 300
_clock = SimpleNamespace(spent=0, steps=[], kept={}, replaying=None)


def _timed(function: Callable[..., Any], sign: int) -> Callable[..., Any]:
    """With `sign` -1 it is vLLM's own code, which a replay leaves out."""

    def call(*args: Any, **kwargs: Any) -> Any:
        began = time.perf_counter_ns()
        result = _clock.replaying if sign < 0 and _clock.replaying else function(*args, **kwargs)
        elapsed = time.perf_counter_ns() - began
        _clock.spent += sign * elapsed
        return result

    return call


_Theirs = type("_Theirs", (Scheduler,), {name: _timed(getattr(Scheduler, name), -1) for name in _SCHEDULER})
_Ours = type(
    "_Ours",
    (RecordingScheduler, _Theirs),
    {name: _timed(getattr(RecordingScheduler, name), 1) for name in _SCHEDULER},
)


class TimedScheduler(_Ours):
    def update_from_output(self, scheduled: Any, result: Any) -> Any:
        size = len(scheduled.num_scheduled_tokens)
        outputs = super().update_from_output(scheduled, result)
        if not (scheduled.scheduled_new_reqs or scheduled.finished_req_ids):
            _clock.steps.append((size, _clock.spent))
            _clock.kept[size] = (self, scheduled, result, dict(self.requests))
        _clock.spent = 0
        return outputs


def _timed_class(base: type, sign: int) -> type:
    return type(base.__name__, (base,), {name: _timed(getattr(base, name), sign) for name in _RUNNER})


class TimedWorker(Worker):
    """Its runner has clocks below and above Foredraft's subclass."""

    def init_device(self) -> None:
        super().init_device()
        self.model_runner.__class__ = _timed_class(type(self.model_runner), -1)  # which ours then extends

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        self.model_runner.__class__ = _timed_class(type(self.model_runner), 1)
        super().load_model(*args, **kwargs)

    def take_times(self, batch: int) -> list[float]:
        """Our microseconds in each step of this size since the last call."""
        steps, _clock.steps = _clock.steps, []
        return [spent / 1e3 for size, spent in steps if size == batch]

    def replay(self, batch: int) -> list[float]:
        """The same for one such step, over and over without vLLM's work in between."""
        scheduler, scheduled, result, requests = _clock.kept[batch]
        live, scheduler.requests, _clock.replaying = scheduler.requests, requests, scheduled
        scheduler._synced.update(requests)
        for _ in range(_REPLAYS):
            scheduler.schedule()
            scheduler._update_after_schedule(scheduled)
            self.model_runner.execute_model(scheduled)
            self.model_runner.prepare_inputs()
            self.model_runner.sample(None, None)
            self.model_runner.postprocess_sampled()
            self.model_runner.sample_tokens(None)
            scheduler.update_from_output(scheduled, result)
        scheduler.requests, _clock.replaying = live, None
        return self.take_times(batch)
