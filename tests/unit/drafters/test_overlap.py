"""Drafting ahead, around a stand-in model whose drafts show any wrong block and whose clock is its own."""

import random
import time
from dataclasses import dataclass

import pytest

from foredraft.drafters.service.batcher import Batcher
from foredraft.drafters.service.overlap import Guesser
from foredraft.drafters.wire.protocol import Update
from tests.support.drafting import SumModel, continuation
from tests.unit.drafters import peers
from tests.unit.drafters.peers import LENGTH, VOCAB, frame_of

ROOMY = {"slots": 40, "blocks": 400, "context": 400, "pass_tokens": 80}
# How far the target's token is above the draft, and how often. `SumModel` expects the first three.
OFFSET_WEIGHTS = {0: 70, 1: 20, 2: 7, 50: 3}


class TimedModel(SumModel):
    """A drafting step takes 10 ticks of its clock, and one more for each request."""

    now = 0.0

    def draft(self, work, length, prices=None):
        self.now += max(length, 1) * (10 + len(work))
        return super().draft(work, length)


@dataclass
class Played:
    """What `play` found."""

    guesser: Guesser
    late_ticks: float  # for which guessing held the target's asks up, in the later half of the rounds


def batcher_with_overlap(model):
    batcher = Batcher(model)
    batcher.guesser = Guesser(model, batcher.state, clock=lambda: model.now)
    return batcher


def answer_to(batcher, updates, waited=0):
    arrived_ns = time.time_ns() - int(waited * 1e9)
    batcher.accept("target", frame_of(*updates, arrived_ns=arrived_ns))
    batcher.run_pass()
    return dict(batcher.answers())["target"]


def verify(tokens, drafts, rng):
    """The tokens that a target commits: drafts up to the first that it disagrees with, then its own."""
    committed = []
    for expected in [*drafts, *continuation(tokens + drafts, 1)]:
        (offset,) = rng.choices(list(OFFSET_WEIGHTS), list(OFFSET_WEIGHTS.values()))
        committed.append((expected + offset) % VOCAB)
        if offset:
            break
    return committed


def play(verify_ticks, requests=1, rounds=60, **limits):
    """Play a target that takes `verify_ticks` over each round. Fails for a wrong draft or a leaked block."""
    model = TimedModel(**(ROOMY | limits))
    batcher = batcher_with_overlap(model)
    rng = random.Random(0)
    tokens = [rng.choices(range(VOCAB), k=5 + number) for number in range(requests)]
    starts = [0] * requests
    waited = 0
    late_ticks = 0
    for round_ in range(rounds):
        updates = [Update(number, start, tokens[number][start:], True) for number, start in enumerate(starts)]
        answer = answer_to(batcher, updates, waited)

        next_ask_at = model.now + verify_ticks
        while batcher.guesser.run_pass():
            pass
        waited = max(model.now - next_ask_at, 0)
        model.now = max(model.now, next_ask_at)
        if round_ > rounds // 2:
            late_ticks += waited

        for number, drafts in enumerate(answer.proposals):
            assert drafts == continuation(tokens[number], LENGTH)
            starts[number] = len(tokens[number]) - 1
            tokens[number] += verify(tokens[number], drafts, rng)

    held = {block for request in batcher.state.requests.values() for block in request.blocks}
    assert batcher.state.used_blocks == len(held)
    return Played(batcher.guesser, late_ticks)


@pytest.mark.parametrize("requests", [1, 3])
def test_drafts_made_ahead_are_those_that_would_have_been_made_in_turn(requests):
    played = play(verify_ticks=200, requests=requests, rounds=60)
    resolved = played.guesser.hits + played.guesser.misses
    assert resolved == 59 * requests  # the first round follows no proposal
    assert played.guesser.hits > 0.75 * resolved
    assert played.late_ticks == 0


def test_a_target_that_asks_for_more_than_the_model_drafts_still_gets_hits(monkeypatch):
    monkeypatch.setattr(peers, "LENGTH", LENGTH + 2)  # of its asks
    assert play(verify_ticks=200, rounds=20).guesser.hits > 10


def test_a_request_that_is_rolled_back_between_rounds_is_not_guessed_for():
    model = TimedModel()
    batcher = batcher_with_overlap(model)
    answer_to(batcher, [Update(request=0, start=0, tokens=[1] * 12, wants_drafts=True)])
    model.now += 500
    answer_to(batcher, [Update(request=0, start=11, tokens=[1, 2], wants_drafts=True)])
    assert batcher.guesser.run_pass()  # the survey, after which it would draft

    answer_to(batcher, [Update(request=0, start=12, tokens=[5, 6, 7], wants_drafts=False)])
    assert not batcher.guesser.run_pass()


def test_the_fan_out_follows_the_idle_time():
    roomy = play(verify_ticks=200)
    tight = play(verify_ticks=65)
    busy = play(verify_ticks=20)
    assert roomy.guesser.fan_out > tight.guesser.fan_out > 0
    assert tight.late_ticks == 0
    assert busy.guesser.fan_out == 0
    assert busy.guesser.hits == 0


@pytest.mark.parametrize("limits", [{"slots": 3}, {"blocks": 20}])
def test_forks_take_only_the_memory_that_is_free(limits):
    cramped = play(verify_ticks=200, rounds=16, **limits)
    roomy = play(verify_ticks=200, rounds=16)
    assert cramped.guesser.hits > 0
    assert cramped.guesser.fan_out < roomy.guesser.fan_out
