"""Which steps the scheduler lets the drafter skip."""

from types import SimpleNamespace

import pytest

from foredraft.cluster.engine_settings import DrafterSkips
from foredraft.engine.core.skipping import SkipTracker


def stand_in_step(running=(), new=(), finished=()):
    """The fields of vLLM's `SchedulerOutput` that the tracker reads."""
    return SimpleNamespace(
        num_scheduled_tokens=dict.fromkeys([*running, *new], 1),
        scheduled_new_reqs=[SimpleNamespace(req_id=request_id) for request_id in new],
        finished_req_ids=set(finished),
    )


def skips_at_length_zero(tracker, steps):
    return [tracker.skips_step(proposal_length=0, prefill_tokens=0) for _ in range(steps)]


@pytest.mark.parametrize("skips", [DrafterSkips.STEPS_UNTIL_NEEDED, DrafterSkips.STEPS_FOR_GOOD])
def test_skipping_begins_after_six_steps_at_length_zero_and_ends_with_a_proposal(skips):
    tracker = SkipTracker(skips)
    assert skips_at_length_zero(tracker, 8) == [False] * 6 + [True] * 2
    assert not tracker.skips_step(proposal_length=1, prefill_tokens=0)
    assert skips_at_length_zero(tracker, 7) == [False] * 6 + [True]


def test_a_step_with_a_prompt_is_never_skipped():
    tracker = SkipTracker(DrafterSkips.STEPS_UNTIL_NEEDED)
    skips_at_length_zero(tracker, 10)
    assert not tracker.skips_step(proposal_length=0, prefill_tokens=5)
    assert skips_at_length_zero(tracker, 1) == [True]


def test_a_drafter_that_skips_nothing_takes_every_step():
    assert not any(skips_at_length_zero(SkipTracker(DrafterSkips.NOTHING), 20))


@pytest.mark.parametrize(
    ("skips", "unsynced"), [(DrafterSkips.STEPS_FOR_GOOD, {"old"}), (DrafterSkips.STEPS_UNTIL_NEEDED, set())]
)
def test_a_skipped_step_leaves_its_requests_unsynced_unless_the_drafter_catches_up(skips, unsynced):
    tracker = SkipTracker(skips)
    assert not tracker.unsynced_requests(stand_in_step(new=["old"]))
    skips_at_length_zero(tracker, 7)
    assert tracker.unsynced_requests(stand_in_step(running=["old"], new=["young"])) == unsynced
    assert not tracker.unsynced_requests(stand_in_step(running=["young"], finished=["old"]))
