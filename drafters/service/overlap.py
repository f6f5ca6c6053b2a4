"""Draft the next proposal while the target verifies this one.

After an answer, one pass surveys what the target may put at each position of the proposal. A second drafts
on from the likeliest outcomes, each as a short-lived fork of its request. If the next ask brings one of
them, its drafts are ready, and they are those that the drafter would have made anyway.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from foredraft.cluster.policies.overlap import (
    LARGEST_BATCH,
    Candidates,
    GuessCost,
    HitRates,
    Outcome,
    choose,
    follow,
    likely_outcomes,
)
from foredraft.drafters.service.model import Model
from foredraft.drafters.service.state import DraftRequest, DraftState
from foredraft.drafters.wire.protocol import Update


@dataclass(slots=True)
class _Guess:
    known: int  # the request's tokens when the proposal was made
    last: int
    proposal: list[int]
    candidates: list[Candidates] = field(default_factory=list)  # once surveyed
    drafts: dict[Outcome, list[int]] = field(default_factory=dict)


@dataclass(slots=True)
class _Target:
    answered_at: float | None = None  # None while it waits for an answer
    idle: float | None = None  # from an answer to its next ask
    guesses: dict[DraftRequest, _Guess] = field(default_factory=dict)
    length: int = 0
    surveyed: bool = False
    drafted: bool = False


class Guesser:
    def __init__(self, model: Model, state: DraftState, clock: Callable[[], float] = time.monotonic) -> None:
        self.hits = self.misses = self.fan_out = 0
        self._model, self._state, self.clock = model, state, clock
        self._targets: dict[object, _Target] = {}
        self._rates, self.cost = HitRates(), GuessCost()

    def on_ask(self, name: object, waited: float) -> None:
        """`waited` is how long ago the ask arrived."""
        target = self._targets.setdefault(name, _Target())
        if target.answered_at is not None:
            target.idle = follow(target.idle, max(self.clock() - waited - target.answered_at, 1e-4))
            if not target.drafted:
                self.fan_out = 0
                self.cost.observe_unused_idle_time()
        target.answered_at = None

    def on_answer(self, name: object, proposals: dict[DraftRequest, list[int]]) -> None:
        guesses = {
            request: _Guess(len(request.tokens), request.tokens[-1], proposal)
            for request, proposal in proposals.items()
            if proposal
        }
        length = max(map(len, proposals.values()), default=0)
        self._targets[name] = _Target(self.clock(), self._targets[name].idle, guesses, length)

    def forget(self, name: object) -> None:
        self._targets.pop(name, None)

    def discard(self, request: DraftRequest) -> None:
        """For a request that has changed in any other way than by a round."""
        if target := self._targets.get(request.key[0]):
            target.guesses.pop(request, None)

    def resolve(self, request: DraftRequest, update: Update, length: int) -> list[int] | None:
        """The drafts for an update that was just applied: empty on a miss, None if it follows no proposal."""
        guess = self._targets[request.key[0]].guesses.pop(request, None)
        if guess is None or (update.start, update.tokens[0]) != (guess.known - 1, guess.last):
            return None
        *accepted, token = new = update.tokens[1:]
        drafts = list[int]()
        if guess.candidates and accepted == guess.proposal[: len(accepted)]:
            for candidates, taken in zip(guess.candidates, new, strict=False):
                self._rates.observe(candidates, taken)
            drafts = guess.drafts.get(Outcome(len(accepted), token), [])
            drafts = drafts[:length] if len(drafts) >= length else []
            # The survey computed the accepted drafts. A pass cannot start from less than one token.
            self._state.advance(request, request.backlog - (not drafts))
        self.hits, self.misses = self.hits + bool(drafts), self.misses + (not drafts)
        return drafts

    def run_pass(self) -> bool:
        """Whether there was a pass worth running that would end before any target is expected to ask."""
        now = self.clock()
        due = [
            (target.answered_at + target.idle, target)
            for target in self._targets.values()
            if target.answered_at is not None and target.idle and now < target.answered_at + 2 * target.idle
        ]
        idle = min((moment for moment, _ in due), default=now) - now
        for _, target in sorted(due, key=lambda each: each[0]):
            if target.drafted or not 0 < len(target.guesses) <= LARGEST_BATCH:
                continue
            most = min(
                self.cost.affordable(idle, target.length, target.surveyed),
                self._state.capacity.pass_tokens // 2,
            )
            # Memory can be short only for a moment, so an evicted request just spoils this round's guesses.
            whole = all(self._state.requests.get(request.key) is request for request in target.guesses)
            rows = len(target.guesses) * (target.length + 2)
            if whole and most >= len(target.guesses) and rows <= self._state.capacity.pass_tokens:
                self._draft(target, most) if target.surveyed else self._survey(target)
                return True
        return False

    def _survey(self, target: _Target) -> None:
        began, guesses = self.clock(), target.guesses
        work = [
            (
                replace(request, tokens=request.tokens + guess.proposal, computed=guess.known - 2),
                1 + len(guess.proposal),
            )
            for request, guess in guesses.items()
        ]
        found = self._model.survey(work)
        for (request, guess), (view, _), candidates in zip(guesses.items(), work, found, strict=True):
            request.blocks_mapped, guess.candidates = view.blocks_mapped, candidates
        target.surveyed = True
        self.cost.observe_survey(self.clock() - began)

    def _draft(self, target: _Target, most: int) -> None:
        began, guesses = self.clock(), list(target.guesses.items())
        likely = [
            likely_outcomes(guess.proposal, [self._rates.chances(each) for each in guess.candidates])
            for _, guess in guesses
        ]
        forks = []
        for index, outcome in choose(likely, most):
            request, guess = guesses[index]
            if fork := self._state.fork(request, [*guess.proposal[: outcome.accepted], outcome.token]):
                forks.append((fork, guess, outcome))
        target.drafted, self.fan_out = True, len(forks)
        if not forks:
            return
        self._model.copy_blocks([fork.copy for fork, _, _ in forks])
        drafts = self._model.draft([(fork.request, 1) for fork, _, _ in forks], target.length)
        for (fork, guess, outcome), tokens in zip(forks, drafts.tokens, strict=True):
            guess.drafts[outcome] = tokens
            self._state.drop(fork)
        self.cost.observe_drafting(len(forks), target.length, self.clock() - began)
