"""vLLM's schedulers, with the proposal length taken from the length table and each step's counts reported.

Before a step, `_update_after_schedule` chooses the proposal length and marks the step for the workers. After
it, `update_from_output` reports how many tokens each request was proposed and committed.

Relies on `update_from_output` seeing every step once, and on a request having one list of output tokens,
which is empty until its prefill ends.
"""

import hashlib
import math
from itertools import count, islice, repeat
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, NamedTuple

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from foredraft.cluster.engine_settings import DrafterSkips, EngineSettings
from foredraft.cluster.ladder import proposal_widths
from foredraft.engine.core.backlog import backlogs_for
from foredraft.engine.core.resuming import Resumptions
from foredraft.engine.core.skipping import NO_REQUESTS, SkipTracker
from foredraft.engine.length_table import (
    READS_EVERY_STEP,
    READS_NOTHING,
    READS_PROMPTS_LATER,
    UNSET,
    ZERO_LENGTHS,
    open_length_table,
    read_prices,
    read_shape,
)
from foredraft.engine.marks import StepMarks, TokenRange, attach_marks, marks_of
from foredraft.telemetry.channel import StepWriter
from foredraft.telemetry.records import ENGINE_SHIFT, NO_ADAPTER, StepCounts

_SCOPE_BYTES = 7
_output_tokens_of = attrgetter("_output_token_ids")
_adapter_of = attrgetter("lora_request")
# Stands in for a request that has ended: it is past its prefill, and its output does not grow.
_ENDED_REQUEST = SimpleNamespace(_output_token_ids=[0], lora_request=None)


class _DraftersPart(NamedTuple):
    """What the drafter does in a step. See the like fields of `StepMarks`."""

    length: int
    skips: bool
    unsynced: frozenset[str]
    catch_up: dict[str, TokenRange]


class RecordingScheduler(Scheduler):
    """The scheduler of every target. It follows the length table, and reports each step to the replica."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._writer = StepWriter()
        engine = self.vllm_config.parallel_config.data_parallel_index
        self._step_numbers = count(engine << ENGINE_SHIFT)
        self._resumptions = Resumptions()
        self._length_table = open_length_table()
        self._settings = EngineSettings.of(self.vllm_config)
        skips = self._settings.drafter_skips
        self._backlogs = backlogs_for(self) if skips is DrafterSkips.STEPS_FOR_GOOD else None
        self._skip_tracker = SkipTracker(skips if self._backlogs is None else DrafterSkips.STEPS_UNTIL_NEEDED)
        slots = self.vllm_config.num_speculative_tokens
        self._longest_draft = self._settings.longest_draft or slots
        self._priced_widths = len(proposal_widths(slots, self._longest_draft))

    def add_request(self, request: Request) -> None:
        self._resumptions.admit(request)
        super().add_request(request)

    def _update_after_schedule(self, scheduler_output: SchedulerOutput) -> None:
        """Set the step's proposal length, before the asynchronous scheduler reserves slots for it."""
        if self._backlogs is not None:
            self._backlogs.begin(scheduler_output)
        if scheduler_output.total_num_scheduled_tokens:
            marks = self._decide_step(scheduler_output)
            scheduler_output.num_spec_tokens_to_schedule = marks.width
            attach_marks(scheduler_output, marks)
        super()._update_after_schedule(scheduler_output)

    def _decide_step(self, step: SchedulerOutput) -> StepMarks:
        """Choose the shape of the proposals that `step` makes, and whether the drafter takes part in it."""
        batch_size = len(step.num_scheduled_tokens)
        draft_rows = sum(map(len, step.scheduled_spec_decode_tokens.values()))
        # A running request decodes in one row and those of its drafts. Every other row belongs to a prefill.
        running_requests = batch_size - len(step.scheduled_new_reqs)
        prefill_tokens = step.total_num_scheduled_tokens - draft_rows - running_requests

        width, planned_length = read_shape(self._length_table, batch_size)
        if width == UNSET:
            width = step.num_spec_tokens_to_schedule
        if prefill_tokens and self._puts_off_prompts(step):
            planned_length = READS_NOTHING
        looks_up = self._settings.looks_up
        length = min(planned_length, width, self._longest_draft) if looks_up else width
        if planned_length in ZERO_LENGTHS:
            length = 0

        part = self._part_of_drafter(step, length, planned_length, prefill_tokens)
        if not looks_up:
            width = part.length

        cache_scopes = {}
        for new in step.scheduled_new_reqs:
            cache_scopes[new.req_id] = _cache_scope(self.requests[new.req_id])

        return StepMarks(
            number=next(self._step_numbers),
            width=width,
            draft_length=part.length,
            prices=read_prices(self._length_table, batch_size, self._priced_widths),
            skips_drafter=part.skips,
            prefill_tokens=prefill_tokens,
            waiting_requests=len(self.waiting),
            unsynced=part.unsynced if draft_rows else NO_REQUESTS,
            cache_scopes=cache_scopes,
            catch_up=part.catch_up,
        )

    def _puts_off_prompts(self, step: SchedulerOutput) -> bool:
        """Whether the drafter can read prompts later, and will be idle at the batch size that is coming."""
        if self._backlogs is None:
            return False
        _, planned_length = read_shape(self._length_table, self._coming_batch(step))
        return planned_length == READS_PROMPTS_LATER

    def _coming_batch(self, step: SchedulerOutput) -> int:
        """The batch size once those requests run that wait only for their turn to prefill."""
        batch_size = len(step.num_scheduled_tokens)
        if 2 * step.total_num_scheduled_tokens < self.max_num_scheduled_tokens:  # so they wait for more
            return batch_size
        free_blocks = self.kv_cache_manager.block_pool.get_num_free_blocks()
        groups = self.kv_cache_config.kv_cache_groups
        for request in islice(self.waiting, max(self.max_num_active_reqs - batch_size, 0)):
            free_blocks -= sum(math.ceil(request.num_tokens / group.block_size) for group in groups)
            if free_blocks < 0:
                break
            batch_size += 1
        return batch_size

    def _part_of_drafter(
        self, step: SchedulerOutput, length: int, planned_length: int, prefill_tokens: int
    ) -> _DraftersPart:
        """Decide what the drafter does in a step for which the table gives it this `length`."""
        backlogs = self._backlogs
        batch_size = len(step.num_scheduled_tokens)
        unsynced = self._skip_tracker.unsynced_requests(step) if backlogs is None else backlogs.unsynced(step)
        requests_behind = len(unsynced)
        catch_up = {}
        if backlogs is not None and length and unsynced:
            catch_up = backlogs.catch_up(step)
            requests_behind = len(backlogs.unsynced(step))
        if requests_behind == batch_size:  # the drafter could draft well for none of them
            length = 0

        keeps_ready = length > 0 or planned_length == READS_EVERY_STEP
        # A KV connector may expect every layer of a prompt, the drafter's too.
        skips_prompts = planned_length == READS_NOTHING and self.connector is None
        skips = self._skip_tracker.skips_step(
            proposal_length=int(keeps_ready),
            prefill_tokens=0 if skips_prompts else prefill_tokens,
        )
        if backlogs is not None and not keeps_ready:
            is_mostly_behind = 2 * requests_behind > batch_size
            skips = skips or is_mostly_behind or skips_prompts
            if skips:
                backlogs.skip(step)
        return _DraftersPart(length, skips, unsynced, catch_up)

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        """Let vLLM commit the step's tokens, and report the counts.

        This runs in every step, so each column is built by `map`, whose loop over the batch runs in C.
        """
        marks = marks_of(scheduler_output)
        if marks is None:
            return super().update_from_output(scheduler_output, model_runner_output)

        # Read these before the update, which frees finished requests and cuts their tokens at a stop.
        sampled_tokens = model_runner_output.sampled_token_ids or ()
        request_ids = model_runner_output.req_ids if sampled_tokens else []
        proposed = model_runner_output.num_verified_tokens_per_req
        if not proposed:
            proposals = map(scheduler_output.scheduled_spec_decode_tokens.get, request_ids, repeat(()))
            proposed = list(map(len, proposals))
        sampled = list(map(len, sampled_tokens))
        requests = map(self.requests.get, request_ids, repeat(_ENDED_REQUEST))
        output_tokens = list(map(_output_tokens_of, requests))  # the lists that the update extends
        sizes_before = list(map(len, output_tokens))
        adapters = self._adapter_names(request_ids) if self.lora_config else []
        resumed = self._resumptions.unreported
        if resumed:  # to the front end, a resumed request's earlier tokens come with this prefill
            for index, request_id in enumerate(request_ids):
                if request_id in resumed:
                    sizes_before[index] = 0
        proposals_by_id = scheduler_output.scheduled_spec_decode_tokens
        if self.num_spec_tokens and len(proposals_by_id) < len(request_ids):
            for request_id, had, committed in zip(request_ids, sizes_before, sampled, strict=True):
                if had and committed and request_id not in proposals_by_id:
                    self._count_plain_round(request_id)

        outputs = super().update_from_output(scheduler_output, model_runner_output)

        if resumed:
            self._resumptions.report(outputs.values(), self.requests)
        counts = StepCounts(
            step=marks.number,
            requests=request_ids,
            proposed=proposed,
            sampled=sampled,
            had=sizes_before,
            has=list(map(len, output_tokens)),
            length=marks.draft_length,
            prefill_tokens=marks.prefill_tokens,
            waiting=marks.waiting_requests,
            unsynced=marks.unsynced,
            adapters=adapters,
            width=marks.width,
            skips_drafter=marks.skips_drafter,
            catches_up=bool(marks.catch_up),
        )
        self._writer.send(counts)
        return outputs

    def _count_plain_round(self, request_id: str) -> None:
        """Add a round without drafts to a reply's counts, lest its mean accepted length leave those out."""
        request = self.requests.get(request_id)
        if request is not None and request.spec_decode_metrics is not None:
            is_detailed = self.spec_decode_metrics_level == "detailed"
            request.spec_decode_metrics.observe(0, 0, 0, detailed=is_detailed)

    def _adapter_names(self, request_ids: list[str]) -> list[str]:
        requests = map(self.requests.get, request_ids, repeat(_ENDED_REQUEST))
        adapters = map(_adapter_of, requests)  # None for a request to the target itself
        return list(map(getattr, adapters, repeat("lora_name"), repeat(NO_ADAPTER)))


class AsyncRecordingScheduler(RecordingScheduler, AsyncScheduler):
    """The same scheduler for asynchronous scheduling, where a step is scheduled while the last one runs."""


def scheduler_class(async_scheduling: bool) -> str:
    """The name by which vLLM loads the right one of the two schedulers.

    Naming a scheduler bypasses vLLM's choice between its own two, so that choice is made here.
    """
    chosen = AsyncRecordingScheduler if async_scheduling else RecordingScheduler
    return f"{chosen.__module__}.{chosen.__name__}"


def _cache_scope(request: Request) -> int:
    """A hash of what, beside its tokens, decides whose cached blocks a request may use on a drafter.

    It is 0 for a request that has nothing but tokens.
    """
    adapter = request.lora_request.lora_name if request.lora_request else None
    media = [item.identifier for item in request.mm_features]
    parts = (request.cache_salt, adapter, media)
    if request.prompt_embeds is not None:  # its tokens do not tell its prompt, so it shares with none
        parts = (request.request_id, None, [])
    if not any(parts):
        return 0
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=_SCOPE_BYTES).digest()
    return int.from_bytes(digest)
