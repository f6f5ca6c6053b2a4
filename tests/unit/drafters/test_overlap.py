"""Drafting ahead: its policy, and its bookkeeping around a model whose drafts show any wrong block."""

import random
import time

import pytest

from foredraft.cluster.policies.overlap import GuessCost, HitRates, Outcome, choose, likely_outcomes
from foredraft.drafters.service.batcher import Batcher
from foredraft.drafters.service.overlap import Guesser
from foredraft.drafters.wire.connection import Frame
from foredraft.drafters.wire.protocol import Ask, Update
from tests.support.drafting import SumModel, continuation


def test_outcomes_are_ranked_by_the_chance_of_reaching_and_then_leaving_the_proposal():
    chances = [{1: 0.5, 7: 0.3, 8: 0.001}, {2: 0.8, 9: 0.2}, {3: 0.9}]
    assert [(round(chance, 6), outcome) for chance, outcome in likely_outcomes([1, 2], chances)] == [
        (0.36, (2, 3)),
        (0.3, (0, 7)),
        (0.1, (1, 9)),
    ]


def test_a_batch_spends_its_outcomes_on_the_request_that_would_miss_and_none_if_one_surely_will():
    sure = [(0.9, Outcome(3, 1)), (0.08, Outcome(0, 2))]
    unsure = [(0.1, Outcome(0, token)) for token in range(5)]
    assert sorted(index for index, _ in choose([sure, unsure], 3)) == [0, 1, 1]
    assert choose([unsure] * 6, 12) == []


def test_hit_rates_learn_that_a_greedy_target_takes_the_favourite():
    rates, candidates = HitRates(), {1: 0.4, 2: 0.3}
    assert rates.chances(candidates) == candidates
    for round_ in range(400):
        rates.observe(candidates, 1 if round_ % 10 else 2)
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


class TimedModel(SumModel):
    """A step takes 10 ticks of its own clock, and one more for each request."""

    now = 0.0

    def draft(self, work, length):
        self.now += max(length, 1) * (10 + len(work))
        return super().draft(work, length)


def play(verify_ticks, requests=1, rounds=60, **limits):
    """Returns the batcher, and for how long guessing held the target's asks up in the later rounds."""
    model = TimedModel(**{"slots": 40, "blocks": 400, "context": 400, "pass_tokens": 80} | limits)
    batcher, chance, late = Batcher(model), random.Random(0), 0
    batcher.guesser = Guesser(model, batcher.state, lambda: model.now)
    tokens = [chance.choices(range(97), k=5 + number) for number in range(requests)]
    starts, waited = [0] * requests, 0
    for serial in range(rounds):
        updates = [Update(n, starts[n], tokens[n][starts[n] :], True) for n in range(requests)]
        arrived = time.time_ns() - int(waited * 1e9)
        batcher.accept("target", Frame(Ask(serial, 3, updates, []), memoryview(b""), arrived))
        batcher.run_pass()
        ((_, answer),) = batcher.answers()
        due = model.now + verify_ticks
        while batcher.guesser.run_pass():
            pass
        waited, model.now = max(model.now - due, 0), max(model.now, due)
        late += waited * (serial > rounds // 2)
        for number, drafts in enumerate(answer.proposals):
            assert drafts == continuation(tokens[number], 3)
            starts[number] = len(tokens[number]) - 1
            for draft in [*drafts, *continuation(tokens[number] + drafts, 1)]:
                tokens[number].append((draft + chance.choices([0, 1, 2, 50], [70, 20, 7, 3])[0]) % 97)
                if tokens[number][-1] != draft:
                    break
    held = {block for request in batcher.state.requests.values() for block in request.blocks}
    assert batcher.state.used_blocks == len(held)
    return batcher.guesser, late


@pytest.mark.parametrize("requests", [1, 3])
def test_drafts_made_ahead_are_those_that_would_have_been_made_in_turn(requests):
    guesser, late = play(verify_ticks=200, requests=requests)
    assert guesser.hits > 0.75 * (guesser.hits + guesser.misses)
    assert guesser.hits + guesser.misses == 59 * requests
    assert late == 0


def test_a_request_that_is_rolled_back_between_rounds_is_not_guessed_for():
    batcher = Batcher(model := TimedModel())
    batcher.guesser = Guesser(model, batcher.state, lambda: model.now)
    for update in (
        Update(0, 0, [1] * 12, True),
        Update(0, 11, [1, 2], True),
        Update(0, 12, [5, 6, 7], False),
    ):
        model.now += 500 * update.wants_drafts
        batcher.accept("target", Frame(Ask(0, 3, [update], []), memoryview(b""), time.time_ns()))
        batcher.run_pass()
        assert len(list(batcher.answers())) == 1
        if update.start == 11:
            assert batcher.guesser.run_pass()
    assert not batcher.guesser.run_pass()


def test_the_fan_out_follows_the_idle_time():
    (roomy, _), (tight, late), (busy, _) = play(200), play(65), play(20)
    assert roomy.fan_out > tight.fan_out > busy.fan_out == busy.hits == 0
    assert late == 0


@pytest.mark.parametrize("limits", [{"slots": 3}, {"blocks": 20}])
def test_forks_take_only_the_memory_that_is_free(limits):
    guesser, _ = play(200, rounds=16, **limits)
    assert guesser.hits > 0
    assert guesser.fan_out < play(200, rounds=16)[0].fan_out
