"""Draft the next proposal while the target verifies this one.

A round's outcome is how many drafts the target accepts, and which token it adds. After an answer, the
drafter spends its idle time on two passes:

1. The survey finds what the target may put at each position of the proposal.
2. The second drafts on from the likeliest outcomes, each as a short-lived fork of its request.

If the next ask brings one of those outcomes, that is a hit: its drafts are ready, and they are those that
the drafter would have made anyway. `cluster.policies.overlap` decides which outcomes, and how many.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from foredraft.cluster.policies.overlap import (
    LARGEST_BATCH,
    Candidates,
    GuessCost,
    HitRates,
    Outcome,
    choose,
    likely_outcomes,
    track_seconds,
)
from foredraft.drafters.service.model import HostedModel
from foredraft.drafters.service.state import DraftRequest, DraftState, Fork
from foredraft.drafters.wire.protocol import Update

_SHORTEST_IDLE_SECONDS = 1e-4
_IDLE_TIMES_UNTIL_STOPPED = 2  # a target that has been silent for so many is no longer expected to ask


@dataclass(slots=True)
class _Guess:
    """One proposal that a target is verifying, and what has been drafted for its outcomes."""

    position: int  # of the request's last token when the proposal was made
    last_token: int
    proposal: list[int]
    candidates: list[Candidates] = field(default_factory=list)  # for each position, once surveyed
    drafts: dict[Outcome, list[int]] = field(default_factory=dict)


@dataclass(slots=True)
class _Round:
    """One target's latest round, and how far the guessing for it has got."""

    answered_at: float | None = None  # None while the target waits for an answer
    idle_seconds: float | None = None  # an estimate of the time from an answer to the target's next ask
    guesses: dict[DraftRequest, _Guess] = field(default_factory=dict)
    length: int = 0  # of its longest proposal
    is_surveyed: bool = False
    is_drafted: bool = False


class _ExpectedAsk(NamedTuple):
    at: float
    round: _Round


class _Branch(NamedTuple):
    """One outcome of one proposal, and the fork that drafts for it."""

    guess: _Guess
    outcome: Outcome
    fork: Fork


class Guesser:
    """Overlap's bookkeeping: it follows every target's rounds, and runs passes while the drafter is idle."""

    def __init__(
        self, model: HostedModel, state: DraftState, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.clock = clock
        self.cost = GuessCost()
        self.hits = 0
        self.misses = 0
        self.fan_out = 0  # how many outcomes it last drafted for
        self._model = model
        self._state = state
        self._rates = HitRates()
        self._rounds: dict[object, _Round] = {}  # by target

    def on_ask(self, target: object, waited: float) -> None:
        """Learn how long the drafter was idle, from an ask that arrived `waited` seconds ago."""
        round_ = self._rounds.setdefault(target, _Round())
        if round_.answered_at is None:
            return
        idle_seconds = max(self.clock() - waited - round_.answered_at, _SHORTEST_IDLE_SECONDS)
        round_.idle_seconds = track_seconds(round_.idle_seconds, idle_seconds)
        round_.answered_at = None
        if not round_.is_drafted:
            self.fan_out = 0
            self.cost.observe_unused_idle_time()

    def on_answer(self, target: object, proposals: dict[DraftRequest, list[int]]) -> None:
        """Begin a round, in which the target verifies these proposals."""
        guesses: dict[DraftRequest, _Guess] = {}
        for request, proposal in proposals.items():
            if proposal:
                guesses[request] = _Guess(len(request.tokens) - 1, request.tokens[-1], proposal)
        self._rounds[target] = _Round(
            answered_at=self.clock(),
            idle_seconds=self._rounds[target].idle_seconds,
            guesses=guesses,
            length=max(map(len, proposals.values()), default=0),
        )

    def forget(self, target: object) -> None:
        self._rounds.pop(target, None)

    def discard(self, request: DraftRequest) -> None:
        """Drop the guess for a request that has changed in any other way than by a round."""
        round_ = self._rounds.get(request.target)
        if round_ is not None:
            round_.guesses.pop(request, None)

    def resolve(self, request: DraftRequest, update: Update, length: int) -> list[int] | None:
        """The drafts for an update that was just applied: empty on a miss, None if it follows no proposal."""
        guess = self._rounds[request.target].guesses.pop(request, None)
        if guess is None or update.start != guess.position or update.tokens[0] != guess.last_token:
            return None
        committed = update.tokens[1:]
        accepted = committed[:-1]
        drafts: list[int] = []
        if guess.candidates and accepted == guess.proposal[: len(accepted)]:
            for candidates, token in zip(guess.candidates, committed, strict=False):
                self._rates.observe(candidates, token)
            ready = guess.drafts.get(Outcome(len(accepted), committed[-1]), [])
            if len(ready) >= length:
                drafts = ready[:length]
            # The survey computed the accepted drafts. A miss still needs a pass, and that needs one token.
            self._state.advance(request, request.backlog if drafts else request.backlog - 1)
        if drafts:
            self.hits += 1
        else:
            self.misses += 1
        return drafts

    def run_pass(self) -> bool:
        """Run a pass that would end before any target is expected to ask. Returns whether there was one."""
        now = self.clock()
        expected = self._expected_asks(now)
        if not expected:
            return False
        seconds_left = expected[0].at - now
        for _, round_ in expected:
            if round_.is_drafted or not 0 < len(round_.guesses) <= LARGEST_BATCH:
                continue
            affordable = self.cost.affordable(seconds_left, round_.length, round_.is_surveyed)
            most_outcomes = min(affordable, self._state.capacity.pass_tokens // 2)  # a fork takes two rows
            if most_outcomes < len(round_.guesses) or not self._can_survey(round_):
                continue
            if round_.is_surveyed:
                self._draft(round_, most_outcomes)
            else:
                self._survey(round_)
            return True
        return False

    def _expected_asks(self, now: float) -> list[_ExpectedAsk]:
        """When each target that is verifying will ask again, the soonest first."""
        expected: list[_ExpectedAsk] = []
        for round_ in self._rounds.values():
            if round_.answered_at is None or not round_.idle_seconds:
                continue
            if now < round_.answered_at + _IDLE_TIMES_UNTIL_STOPPED * round_.idle_seconds:
                expected.append(_ExpectedAsk(round_.answered_at + round_.idle_seconds, round_))
        return sorted(expected, key=lambda ask: ask.at)

    def _can_survey(self, round_: _Round) -> bool:
        """Whether all of the round's requests are still held, and fit in one pass with their proposals."""
        # Memory can be short only for a moment, so an evicted request just spoils this round's guesses.
        all_held = all(self._state.requests.get(request.key) is request for request in round_.guesses)
        rows = len(round_.guesses) * (round_.length + 2)  # a proposal, and the two tokens before it
        return all_held and rows <= self._state.capacity.pass_tokens

    def _survey(self, round_: _Round) -> None:
        """Compute each proposal in its request's own blocks, and keep the candidates at every position."""
        began = self.clock()
        work: list[tuple[DraftRequest, int]] = []
        for request, guess in round_.guesses.items():
            extended = replace(request, tokens=request.tokens + guess.proposal, computed=guess.position - 1)
            work.append((extended, 1 + len(guess.proposal)))
        found = self._model.survey(work)
        for (request, guess), (extended, _), candidates in zip(
            round_.guesses.items(), work, found, strict=True
        ):
            request.blocks_mapped = extended.blocks_mapped
            guess.candidates = candidates
        round_.is_surveyed = True
        self.cost.observe_survey(self.clock() - began)

    def _draft(self, round_: _Round, most_outcomes: int) -> None:
        """Draft a proposal for each of the round's likeliest outcomes."""
        began = self.clock()
        branches = self._branch(round_, most_outcomes)
        round_.is_drafted = True
        self.fan_out = len(branches)
        if not branches:
            return
        forks = [branch.fork for branch in branches]
        self._model.copy_blocks([fork.block_copy for fork in forks])
        drafts = self._model.draft([(fork.request, fork.request.backlog) for fork in forks], round_.length)
        for branch, tokens in zip(branches, drafts.tokens, strict=True):
            branch.guess.drafts[branch.outcome] = tokens
            self._state.release_fork(branch.fork)
        self.cost.observe_drafting(len(branches), round_.length, self.clock() - began)

    def _branch(self, round_: _Round, most_outcomes: int) -> list[_Branch]:
        """Choose the outcomes, and fork a request for each that there is free memory for."""
        guesses = list(round_.guesses.items())
        likely: list[list[tuple[float, Outcome]]] = []
        for _, guess in guesses:
            chances = [self._rates.chances(candidates) for candidates in guess.candidates]
            likely.append(likely_outcomes(guess.proposal, chances))

        branches: list[_Branch] = []
        for index, outcome in choose(likely, most_outcomes):
            request, guess = guesses[index]
            fork = self._state.fork(request, [*guess.proposal[: outcome.accepted], outcome.token])
            if fork is not None:
                branches.append(_Branch(guess, outcome, fork))
        return branches
