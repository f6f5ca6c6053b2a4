"""A worker that can be made to take no step for a while, in each of the ways that a real one does."""

import inspect
import time

from vllm.v1.engine.core import EngineCore

from tests.engines.worker import Worker


class StallingWorker(Worker):
    """Its methods are called through `collective_rpc`."""

    _long_rows = float("inf")

    def lengthen_steps(self, rows, seconds, computes):
        """From now on, a step of at least `rows` rows takes `seconds`, in which it computes or sleeps."""
        self._long_rows = rows
        self._seconds = seconds
        self._computes = computes

    def wedge_scheduler(self):
        """Make the step loop turn without scheduling anything. It must run in this process."""
        callers = [caller.frame.f_locals.get("self") for caller in inspect.stack(context=0)]
        core = next(caller for caller in callers if isinstance(caller, EngineCore))
        core.scheduler.max_num_scheduled_tokens = 0

    def count_requests(self):
        return len(self.model_runner.req_states.req_id_to_index)

    def execute_model(self, scheduled, *args, **kwargs):
        if scheduled.total_num_scheduled_tokens >= self._long_rows:
            end = time.monotonic() + self._seconds
            while time.monotonic() < end:
                if not self._computes:
                    time.sleep(0.1)
        return super().execute_model(scheduled, *args, **kwargs)
