"""vLLM's schedulers, following the planned proposal length and reporting each step's token counts.

Relies on `update_from_output` seeing every step once, on a request having no output tokens until its
prefill ends and one list of them, and on attributes of a SchedulerOutput travelling with it to the workers.
"""

import hashlib
import os
from itertools import count, repeat
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler

from foredraft.engine.core.resuming import Resumptions
from foredraft.engine.length_table import UNSET, open_plan
from foredraft.telemetry.channel import StepWriter
from foredraft.telemetry.records import ENGINE_SHIFT, StepCounts

# At length 0 a drafter still reads every token, to be ready. Once that is no mere probe, it reads only
# prompts.
_STEPS_UNTIL_REST = 6
_output = attrgetter("_output_token_ids")
_GONE = SimpleNamespace(_output_token_ids=[0])  # a request that has ended: past its prefill, and not growing


def _scope(request: Any) -> int:
    """What, beside its tokens, decides whether a request may use another's cached blocks on a drafter."""
    media = [item.identifier for item in request.mm_features]
    parts = (request.cache_salt, request.lora_request and request.lora_request.lora_name, media)
    if request.prompt_embeds is not None:
        parts = (request.request_id, None, [])
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest()) if any(parts) else 0


class RecordingScheduler(Scheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._writer = StepWriter()
        self._steps = count(os.getpid() << ENGINE_SHIFT)
        self._resumptions = Resumptions()
        self._plan, self._steps_at_zero = open_plan(), 0
        self._rests: str = self.vllm_config.additional_config["foredraft"]["rests"]
        self._synced: set[str] = set()  # requests of which the drafter has seen every token

    def add_request(self, request: Any) -> None:
        self._resumptions.admit(request)
        super().add_request(request)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        scheduled = super().schedule(*args, **kwargs)
        if scheduled.total_num_scheduled_tokens:
            scheduled.foredraft_step = next(self._steps)
        for new in scheduled.scheduled_new_reqs:
            new.foredraft_scope = _scope(self.requests[new.req_id])
        return scheduled

    def _update_after_schedule(self, scheduled: Any) -> None:
        if requests := scheduled.num_scheduled_tokens:
            drafts = sum(map(len, scheduled.scheduled_spec_decode_tokens.values()))
            # Every row beyond a request's first and its drafts belongs to a prefill.
            prefill = (
                scheduled.total_num_scheduled_tokens
                - drafts
                - len(requests)
                + len(scheduled.scheduled_new_reqs)
            )
            planned, unsynced = self._plan[len(requests)], frozenset[str]()
            length = scheduled.num_spec_tokens_to_schedule if planned == UNSET else planned
            if self._rests == "with gaps":
                if scheduled.finished_req_ids or scheduled.scheduled_new_reqs:
                    self._synced -= scheduled.finished_req_ids
                    self._synced.update(new.req_id for new in scheduled.scheduled_new_reqs)
                if not self._synced.issuperset(requests):
                    unsynced = frozenset(requests.keys() - self._synced)
                    length *= len(unsynced) < len(requests)
            self._steps_at_zero = 0 if length else self._steps_at_zero + 1
            scheduled.foredraft_rest = (
                self._rests != "never" and self._steps_at_zero > _STEPS_UNTIL_REST and not prefill
            )
            if scheduled.foredraft_rest:
                self._synced.clear()
            scheduled.num_spec_tokens_to_schedule = length
            scheduled.foredraft_counts = (
                length,
                prefill,
                len(self.waiting),
                unsynced if drafts else frozenset(),
            )
        super()._update_after_schedule(scheduled)

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        if not scheduler_output.total_num_scheduled_tokens:
            return super().update_from_output(scheduler_output, model_runner_output)
        result, drafts = model_runner_output, scheduler_output.scheduled_spec_decode_tokens
        names, resumed = result.req_ids if result.sampled_token_ids else [], self._resumptions.unreported
        proposed = result.num_verified_tokens_per_req or [*map(len, map(drafts.get, names, repeat(())))]
        # Read before the update, which frees finished requests and cuts their tokens at a stop.
        sampled = [*map(len, result.sampled_token_ids or ())]
        tokens = [*map(_output, map(self.requests.get, names, repeat(_GONE)))]
        had = [*map(len, tokens)]
        if resumed:
            had = [0 if name in resumed else size for name, size in zip(names, had, strict=True)]
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        if resumed:
            self._resumptions.report(outputs, self.requests)
        columns = (names, proposed, sampled, had, [*map(len, tokens)])
        self._writer.send(
            StepCounts(scheduler_output.foredraft_step, *columns, *scheduler_output.foredraft_counts)
        )
        return outputs


class AsyncRecordingScheduler(RecordingScheduler, AsyncScheduler):
    pass


def scheduler_class(async_scheduling: bool) -> str:
    """Naming a scheduler bypasses vLLM's own choice between its two, so make that choice here."""
    chosen = AsyncRecordingScheduler if async_scheduling else RecordingScheduler
    return f"{chosen.__module__}.{chosen.__name__}"
