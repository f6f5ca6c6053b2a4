"""Decide which steps the drafter skips, and keep track of the requests whose tokens it has missed.

At proposal length 0 a drafter still reads every token, so that it is ready to draft again. Once the length
has stayed at 0 for longer than a probe lasts, that is wasted work, and it reads only the steps with prompts.
One that can read them later, as `backlog.py` arranges, need not read even those.
"""

from typing import TYPE_CHECKING

from foredraft.cluster.engine_settings import DrafterSkips

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput

_STEPS_BEFORE_SKIPPING = 6
NO_REQUESTS: frozenset[str] = frozenset()


class SkipTracker:
    """The scheduler's account of what the drafter skips. Ask it both questions, in order, for every step."""

    def __init__(self, skips: DrafterSkips) -> None:
        self._may_skip = skips is not DrafterSkips.NOTHING
        self._misses_tokens = skips is DrafterSkips.STEPS_FOR_GOOD
        self._steps_at_zero = 0
        self._synced: set[str] = set()  # the requests of which the drafter has seen every token

    def unsynced_requests(self, step: "SchedulerOutput") -> frozenset[str]:
        """The requests of `step` of which the drafter has missed tokens for good."""
        if not self._misses_tokens:
            return NO_REQUESTS
        if step.finished_req_ids:
            self._synced -= step.finished_req_ids
        for request in step.scheduled_new_reqs:
            self._synced.add(request.req_id)
        if self._synced.issuperset(step.num_scheduled_tokens):
            return NO_REQUESTS
        return frozenset(step.num_scheduled_tokens.keys() - self._synced)

    def skips_step(self, proposal_length: int, prefill_tokens: int) -> bool:
        """Count a step, and say whether the drafter skips it."""
        if proposal_length:
            self._steps_at_zero = 0
            return False
        self._steps_at_zero += 1
        if not self._may_skip or prefill_tokens or self._steps_at_zero <= _STEPS_BEFORE_SKIPPING:
            return False
        self._synced.clear()
        return True
