"""The target's side of remote drafting: what each request holds, and how much of it the drafter has.

The session keeps every request's tokens on the host, and sends the drafter only those that it lacks. So
whenever the drafter loses a request, or the target moves to another drafter, the next ask repairs that.
"""

import itertools
import sys
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from foredraft.cluster.prices import Prices
from foredraft.drafters.wire.connection import Connection
from foredraft.drafters.wire.drafts import Drafts
from foredraft.drafters.wire.features import PackedRows
from foredraft.drafters.wire.link import Link
from foredraft.drafters.wire.protocol import (
    COUNT_LIMIT,
    LOST,
    NO_PAYLOAD,
    REFUSED,
    TOO_LONG,
    Answer,
    Ask,
    Update,
)
from foredraft.drafters.wire.steps import Progress
from foredraft.telemetry.records import RemoteDraft

# An ask that carries prompts may take a deadline longer for each so many tokens, up to a limit.
_TOKENS_PER_DEADLINE = 512
_MOST_EXTRA_DEADLINES = 16

_MOST_TOKENS_IN_AN_ASK = 1 << 20  # the other requests wait for the next ask
_STEPS_UNTIL_RETRY = {LOST: 0, REFUSED: 64, TOO_LONG: sys.maxsize}


@dataclass(slots=True)
class _Request:
    number: int  # its name on the wire
    tokens: list[int]
    scope: int
    sent: int = 0  # the drafter has been told of the target computing `tokens[:sent]`
    retry_at_step: int = 0  # after the drafter has dropped it
    sent_early: int = 0  # tokens from `send_prompts`, which the drafter may still be computing


@dataclass(slots=True)
class _Outgoing:
    """The contents of one step's ask."""

    updates: list[Update] = field(default_factory=list)
    batch_indices: list[int] = field(default_factory=list)  # of each update's request
    feature_rows: list[int] = field(default_factory=list)  # in the step's packed features
    tokens: int = 0  # that the drafter may have to compute before it can answer


class Session:
    """A target's requests, as far as remote drafting is concerned. Each has the name that vLLM gave it."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._connection: Connection | None = None  # the one on which `_Request.sent` holds
        self._requests: dict[str, _Request] = {}
        self._skipped: set[str] = set()  # requests that have taken steps which were not read
        self._finished: list[int] = []  # requests that the drafter has yet to be told to free
        self._numbers = itertools.count()
        self._step = 0
        self._version = 0

    def use_version(self, key: int) -> None:
        """Ask for another version's drafts from now on. Nothing that was sent for the last one counts."""
        self._version = key
        for request in self._requests.values():
            if request.sent:
                self._finished.append(request.number)
            request.sent = 0
            request.retry_at_step = 0

    def add(self, name: str, tokens: Iterable[int], scope: int = 0) -> None:
        """Add a new request, or one that resumes after preemption and keeps what the drafter has of it."""
        tokens = list(tokens)
        known = self._requests.get(name)
        if known is None:
            self._requests[name] = _Request(next(self._numbers) % COUNT_LIMIT, tokens, scope)
        elif known.tokens[: known.sent] == tokens[: known.sent]:
            known.tokens = tokens
        else:
            self._requests[name] = _Request(known.number, tokens, scope)

    def finish(self, names: Collection[str]) -> None:
        """Forget these requests. The next ask tells the drafter, and goes at once if no step is coming."""
        self._skipped.difference_update(names)
        for name in names:
            request = self._requests.pop(name, None)
            if request is not None and request.sent:
                self._finished.append(request.number)
        if self._finished and not self._requests and self.is_connected():
            self._link.exchange(self._new_ask(length=0, updates=[]), NO_PAYLOAD)

    def send_prompts(self, names: Iterable[str]) -> None:
        """Send new requests' prompts before the target computes them, so that the drafter does so meanwhile.

        This serves only a drafter that takes no features.
        """
        if not self.is_connected():
            return
        prompts: list[Progress] = []
        for name in names:
            request = self._requests.get(name)
            if request is not None and not request.sent and len(request.tokens) > 1:
                prompts.append(Progress(name, start=0, kept=request.tokens[:-1], sampled=None, row=0))
        self.propose(prompts, length=0)
        for prompt in prompts:
            self._requests[prompt.request].sent_early = len(prompt.kept)

    def skip(self, names: Iterable[str]) -> None:
        """Note that these requests have taken a step that was not read from the device."""
        self._skipped.update(names)

    def known_before_skips(self, names: Iterable[str]) -> dict[str, int]:
        """Those of these requests that need `catch_up`, each with the number of its tokens that are known."""
        return {name: len(self._requests[name].tokens) for name in self._skipped.intersection(names)}

    def catch_up(self, tokens: Mapping[str, list[int]]) -> None:
        """Add the tokens of each request's skipped steps."""
        for name, missing in tokens.items():
            self._requests[name].tokens += missing
            self._skipped.remove(name)

    def is_connected(self) -> bool:
        """Whether the drafter can be asked now."""
        connection = self._link.ready()
        if connection is None:
            return False
        if connection is not self._connection:
            self._start_over(connection)
        return True

    def propose(
        self,
        batch: Sequence[Progress],
        length: int,
        features: PackedRows | None = None,
        prices: Prices | None = None,
    ) -> tuple[Drafts, RemoteDraft]:
        """Tell the drafter of a step. Returns each request's drafts, if any, and how the exchange went."""
        self._step += 1
        self._commit(batch)
        if not self.is_connected():
            return _no_drafts(batch), RemoteDraft("unavailable")
        outgoing = self._collect_updates(batch, with_features=features is not None)
        if not outgoing.updates:
            return _no_drafts(batch), RemoteDraft("answered")
        ask = self._new_ask(length, outgoing.updates)
        if prices is not None:
            ask.prices = (prices.draft_pass, prices.row)
        return self._exchange(batch, outgoing, ask, features)

    def _start_over(self, connection: Connection) -> None:
        """Move to a new connection, on which the drafter holds nothing of ours."""
        self._connection = connection
        self._finished.clear()
        for request in self._requests.values():
            request.sent = 0
            request.retry_at_step = 0

    def _commit(self, batch: Sequence[Progress]) -> None:
        """Add the step's tokens to their requests. One in the middle of a prefill has them already."""
        for name, start, kept, sampled, _ in batch:
            if sampled is not None:
                tokens = self._requests[name].tokens
                tokens[start:] = kept
                tokens.append(sampled)

    def _collect_updates(self, batch: Sequence[Progress], with_features: bool) -> _Outgoing:
        """Make an update for each request that has news for the drafter, and count it as sent."""
        outgoing = _Outgoing()
        for index, (name, start, kept, sampled, row) in enumerate(batch):
            request = self._requests[name]
            computed = start + len(kept)
            wants_drafts = sampled is not None
            has_news = wants_drafts or computed > request.sent
            if not has_news or self._step < request.retry_at_step:
                continue
            # An update holds at least one computed token, even if the drafter has had that before.
            first = request.sent if request.sent < computed else computed - 1
            if outgoing.tokens + computed - first >= _MOST_TOKENS_IN_AN_ASK:
                continue

            update = Update(request.number, first, request.tokens[first : computed + 1], wants_drafts)
            if first == 0:
                update.scope = request.scope
            if with_features:  # only the tokens of this step have any
                update.feature_rows = computed - max(first, start)
                end_row = row + len(kept)
                outgoing.feature_rows += range(end_row - update.feature_rows, end_row)
            outgoing.updates.append(update)
            outgoing.batch_indices.append(index)
            outgoing.tokens += computed - first + request.sent_early
            request.sent = computed
            request.sent_early = 0
        return outgoing

    def _exchange(
        self, batch: Sequence[Progress], outgoing: _Outgoing, ask: Ask, features: PackedRows | None
    ) -> tuple[Drafts, RemoteDraft]:
        assert self._connection is not None
        drafter = self._connection.peer
        assert drafter is not None

        began_ns = time.time_ns()
        payload = NO_PAYLOAD
        if features is not None and outgoing.feature_rows:
            ask.features = features.layout
            payload = features.payload(outgoing.feature_rows)
        extra_deadlines = min(outgoing.tokens // _TOKENS_PER_DEADLINE, _MOST_EXTRA_DEADLINES)
        answer = self._link.exchange(ask, payload, deadlines=1 + extra_deadlines)
        if not isinstance(answer, Answer):
            return _no_drafts(batch), RemoteDraft(outcome=answer, drafter=drafter.replica, node=drafter.node)

        indices = outgoing.batch_indices
        drafts = self._take_drafts(answer, batch, indices)
        elapsed_ns = time.time_ns() - began_ns
        record = RemoteDraft(
            outcome="answered",
            drafter=drafter.replica,
            node=drafter.node,
            transfer_ns=max(elapsed_ns - answer.queue_ns - answer.compute_ns, 0),
            queue_ns=answer.queue_ns,
            compute_ns=answer.compute_ns,
            hits={batch[indices[update]].request: is_hit for update, is_hit in answer.hits.items()},
        )
        return drafts, record

    def _take_drafts(self, answer: Answer, batch: Sequence[Progress], batch_indices: list[int]) -> Drafts:
        """Put an answer in the order of the batch, and note the requests that the drafter has dropped."""
        proposals: list[list[int]] = [[] for _ in batch]
        for index, proposal in zip(batch_indices, answer.proposals, strict=True):
            if isinstance(proposal, list):
                proposals[index] = proposal
            else:
                dropped = self._requests[batch[index].request]
                dropped.sent = 0
                dropped.retry_at_step = self._step + _STEPS_UNTIL_RETRY[proposal]
        if not answer.confidences:
            return Drafts(proposals)

        confidences: list[list[float]] = [[] for _ in batch]
        for index, chances in zip(batch_indices, answer.confidences, strict=True):
            confidences[index] = chances
        return Drafts(proposals, confidences)

    def _new_ask(self, length: int, updates: list[Update]) -> Ask:
        """An ask, which also carries the news of every request that has finished since the last one."""
        ask = Ask(serial=self._step % COUNT_LIMIT, length=length, updates=updates, finished=self._finished)
        ask.version = self._version
        self._finished = []
        return ask


def _no_drafts(batch: Sequence[Progress]) -> Drafts:
    return Drafts([[] for _ in batch])
