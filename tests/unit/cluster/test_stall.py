"""When a silent engine stalls its target, when it is hung, and which requests it keeps."""

import pytest

from foredraft.cluster.policies.stall import (
    Activity,
    Health,
    Look,
    Silence,
    WaitingRequest,
    after_look,
    judge,
    may_stay,
    suspects,
)

STALL_S = 60
OWING = Silence(by_engine=(0,))


def after(seconds, silence=OWING, stall_s=STALL_S, has_work=True, **seen):
    """The silence after a look in each of so many seconds."""
    for _ in range(seconds):
        silence = after_look(silence, Look(seconds=1, has_work=has_work, **seen), stall_s)
    return silence


def health(silence, stall_s=STALL_S):
    return judge(silence, stall_s).health


def test_an_idle_engine_owes_nothing_and_its_silence_begins_with_its_work():
    idle = after(1000, Silence(by_engine=(None,)), has_work=False)
    assert suspects(idle, STALL_S) == []
    assert health(after(60, idle)) is Health.WELL
    assert health(after(61, idle)) is Health.STALLED


def test_an_engine_is_probed_halfway_and_a_step_clears_it():
    assert suspects(after(29), STALL_S) == []
    assert suspects(after(30), STALL_S) == [0]
    stalled = after(119, activity=Activity.HALTED)
    assert after(1, stalled, stepped=frozenset({0})) == OWING


def test_the_silence_goes_on_when_the_clients_have_left():
    assert health(after(50, after(10), has_work=False)) is Health.STALLED


@pytest.mark.parametrize(
    ("activity", "seconds", "reason"),
    [
        (Activity.HALTED, 120, "none is under way"),
        (Activity.QUIET, 300, "no sign of work for 300 s"),
        (Activity.WORKING, 1800, "computing or compiling"),
    ],
)
def test_the_wait_before_a_replacement_depends_on_what_the_engine_does(activity, seconds, reason):
    assert health(after(59, activity=activity)) is Health.WELL
    assert health(after(60, activity=activity)) is Health.STALLED
    assert health(after(seconds - 1, activity=activity)) is Health.STALLED
    diagnosis = judge(after(seconds, activity=activity), STALL_S)
    assert diagnosis.health is Health.HUNG
    assert reason in diagnosis.reason


def test_a_small_limit_does_not_cut_a_compilation_short():
    assert health(after(1000, stall_s=8, activity=Activity.WORKING), stall_s=8) is Health.STALLED


def test_a_compilation_may_pause_but_not_for_good():
    compiled = after(600, activity=Activity.WORKING)
    assert health(after(299, compiled)) is Health.STALLED
    assert health(after(300, compiled)) is Health.HUNG


def test_a_debugger_that_stops_a_compiling_engine_now_and_then_costs_no_replica():
    silence = after(200, activity=Activity.WORKING)
    for _ in range(20):
        silence = after(5, silence, activity=Activity.HALTED)
        assert health(silence) is Health.STALLED
        silence = after(20, silence, activity=Activity.WORKING)


def test_the_time_for_which_the_replica_itself_was_frozen_does_not_count():
    thawed = after_look(after(10), Look(seconds=3600, has_work=True), STALL_S)
    assert thawed.seconds == 12


def test_one_silent_engine_of_several_stalls_the_target():
    silence = after(60, Silence(by_engine=(0, 0, 0)), stepped=frozenset({0, 2}))
    assert suspects(silence, STALL_S) == [1]
    assert health(silence) is Health.STALLED


REQUESTS = {
    "decoding": WaitingRequest(seconds_here=90, was_moved=False, has_first_token=True),
    "prefilling": WaitingRequest(seconds_here=60.5, was_moved=False, has_first_token=False),
    "came later": WaitingRequest(seconds_here=20, was_moved=False, has_first_token=False),
    "moved before": WaitingRequest(seconds_here=20, was_moved=True, has_first_token=True),
}


@pytest.mark.parametrize(
    ("activity", "kept"),
    [
        (Activity.HALTED, set()),
        (Activity.QUIET, {"moved before"}),
        (Activity.WORKING, {"moved before", "prefilling"}),
    ],
)
def test_a_stalled_target_keeps_only_the_requests_that_a_move_would_not_help(activity, kept):
    silence = after(60, activity=activity)
    assert {name for name, request in REQUESTS.items() if may_stay(request, silence, STALL_S)} == kept
