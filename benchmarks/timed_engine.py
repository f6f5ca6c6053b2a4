"""The scheduler and the worker of `step_loop`, which vLLM loads by name in the engine's process."""

import time
from collections.abc import Callable
from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler

from foredraft.engine.extension import WorkerExtension
from foredraft.engine.scheduler import RecordingScheduler
from tests.engines.worker import Worker

_SCHEDULER = ("schedule", "_update_after_schedule", "update_from_output")
_spent, _steps = [0], list[tuple[int, int]]()


def _timed(function: Callable[..., Any], sign: int) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        began = time.perf_counter_ns()
        result = function(*args, **kwargs)
        elapsed = time.perf_counter_ns() - began
        _spent[0] += sign * elapsed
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
        outputs = super().update_from_output(scheduled, result)
        if not scheduled.scheduled_new_reqs:
            _steps.append((len(scheduled.num_scheduled_tokens), _spent[0]))
        _spent[0] = 0
        return outputs


class TimedWorker(Worker):
    def init_device(self) -> None:
        super().init_device()
        extend = WorkerExtension.init_worker_extension

        def between_clocks(worker: Any) -> None:
            self._wrap(-1)
            extend(worker)
            self._wrap(1)

        WorkerExtension.init_worker_extension = between_clocks  # vLLM calls it next

    def take_times(self) -> list[tuple[int, int]]:
        steps, _steps[:] = list(_steps), []
        return steps

    def _wrap(self, sign: int) -> None:
        runner = self.model_runner
        for owner, name in (
            (runner, "execute_model"),
            (runner, "sample_tokens"),
            (runner.speculator, "propose"),
        ):
            setattr(owner, name, _timed(getattr(owner, name), sign))
