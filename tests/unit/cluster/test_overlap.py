"""The policy of overlap: which outcomes of a round to draft for, and how many."""

import pytest

from foredraft.cluster.policies.overlap import GuessCost, HitRates, Outcome, choose, likely_outcomes


def test_outcomes_are_ranked_by_the_chance_of_reaching_and_then_leaving_the_proposal():
    chances = [{1: 0.5, 7: 0.3, 8: 0.001}, {2: 0.8, 9: 0.2}, {3: 0.9}]
    assert likely_outcomes([1, 2], chances) == [
        (pytest.approx(0.5 * 0.8 * 0.9), Outcome(accepted=2, token=3)),
        (pytest.approx(0.3), Outcome(accepted=0, token=7)),
        (pytest.approx(0.5 * 0.2), Outcome(accepted=1, token=9)),
    ]


def test_a_batch_spends_its_outcomes_on_the_request_that_would_miss_and_none_if_one_surely_will():
    sure = [(0.9, Outcome(3, 1)), (0.08, Outcome(0, 2))]
    unsure = [(0.1, Outcome(0, token)) for token in range(5)]
    assert sorted(index for index, _ in choose([sure, unsure], 3)) == [0, 1, 1]
    assert choose([unsure] * 6, 12) == []


def test_hit_rates_learn_that_a_greedy_target_takes_the_favourite():
    rates = HitRates()
    candidates = {1: 0.4, 2: 0.3}
    assert rates.chances(candidates) == candidates
    for taken in ([2] + [1] * 9) * 40:
        rates.observe(candidates, taken)
    assert rates.chances(candidates) == pytest.approx({1: 0.9, 2: 0.1}, abs=0.02)


def test_one_slow_spell_does_not_end_the_guessing():
    cost = GuessCost()
    cost.observe_answer(3, 0.06)
    for _ in range(20):
        cost.observe_survey(1.0)
    assert cost.affordable(0.1, 3, surveyed=False) == 0
    for _ in range(500):
        cost.observe_unused_idle_time()
    assert cost.affordable(0.1, 3, surveyed=False) > 0
