import random

import pytest

from foredraft.cluster.policies.gate import (
    Probation,
    Replay,
    acceptance_of,
    baseline,
    judge_candidate,
    judge_live,
    replay,
    with_latest,
)
from foredraft.cluster.versions import FirstDrafts, HeldOutAcceptance


def replays(*rounds):
    """Replies of 100 tokens, each in so many rounds."""
    return [Replay(count, (100 - count,)) for count in rounds]


def drafts(rate, requests=40):
    return FirstDrafts(requests=requests, made=60 * requests, right=rate * 60 * requests)


def test_a_replay_begins_each_round_after_the_tokens_that_the_last_committed():
    # The rounds begin at tokens 0, 3, 4 and 8.
    result = replay([2, 3, 3, 0, 3, 1, 1, 1, 1, 0], length=3)
    assert result == Replay(rounds=4, accepted=(3, 2, 1))
    assert acceptance_of([result, result]).mean_accepted_length == 2.5


@pytest.mark.parametrize(
    ("candidate", "in_use", "reason"),
    [
        ([40] * 7, [80] * 7, "only 7 of the 8"),
        ([90] * 8, [100] * 8, "too little to beat plain decoding"),
        ([50] * 8, [50] * 8, "is not 1% more"),
        ([60] * 8, [50] * 8, "1.67 against 2.00"),
        ([10] + [50] * 7, [50] * 8, "may be chance"),
    ],
)
def test_a_candidate_is_not_promoted_without_a_gain_that_is_sure(candidate, in_use, reason):
    decision = judge_candidate(replays(*candidate), replays(*in_use), min_gain=0.01)
    assert not decision.promotes
    assert reason in decision.reason


def test_a_small_gain_on_every_request_is_promoted_however_the_requests_differ():
    in_use = [30, 40, 50, 60, 70, 80, 90, 95]
    assert judge_candidate(replays(*(count - 2 for count in in_use)), replays(*in_use), 0.01).promotes


def test_a_drafter_that_is_no_better_is_seldom_promoted():
    rng = random.Random(0)

    def sample():
        return replays(*(round(rng.gauss(50, 6)) for _ in range(16)))

    assert sum(judge_candidate(sample(), sample(), 0.01).promotes for _ in range(400)) < 0.05 * 400


@pytest.mark.parametrize(
    ("live", "before", "expected"),
    [
        (drafts(0.0, requests=7), drafts(0.6), Probation.GOES_ON),
        (drafts(0.3, requests=8), drafts(0.6), Probation.FAILED),
        (drafts(0.55, requests=8), drafts(0.6), Probation.GOES_ON),
        (drafts(0.57), drafts(0.6), Probation.PASSED),
        (drafts(0.45), drafts(0.6), Probation.FAILED),
        (drafts(0.01), FirstDrafts(), Probation.FAILED),
        (drafts(0.2), FirstDrafts(), Probation.PASSED),
    ],
)
def test_probation_fails_a_version_whose_live_drafts_are_surely_worse(live, before, expected):
    assert judge_live(live, before, seconds=200).probation is expected


@pytest.mark.parametrize(
    ("rate", "expected"), [(0.6, Probation.GOES_ON), (0.45, Probation.GOES_ON), (0.25, Probation.FAILED)]
)
def test_the_first_seconds_of_a_busy_fleet_only_fail_a_version_that_is_far_worse(rate, expected):
    assert judge_live(drafts(rate, requests=900), drafts(0.6), seconds=2).probation is expected


def test_the_baseline_follows_a_change_of_traffic_or_else_is_the_replay():
    latest = drafts(0.7, requests=5000)
    for _ in range(120):
        latest = with_latest(latest, drafts(0.3, requests=1))
    held_out = HeldOutAcceptance(requests=20, rounds=900, survival=[0.5, 0.2])
    assert baseline(latest, held_out).rate == pytest.approx(0.3, abs=0.02)
    assert baseline(drafts(0.9, requests=1), held_out).rate == 0.5
