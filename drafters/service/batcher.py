"""Turn the asks of several targets into forward passes, and the passes into answers.

The server calls `accept` for each ask that has arrived, then `run_pass`, and sends what `answers` yields.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Generic, TypeVar

from torch import Tensor

from foredraft.cluster.placement.memory import BACKLOG_PASSES
from foredraft.cluster.prices import Prices
from foredraft.drafters.service.model import HostedModel, PassWork
from foredraft.drafters.service.overlap import Guesser
from foredraft.drafters.service.state import DrafterCapacity, DraftRequest, DraftState, FeatureRows
from foredraft.drafters.wire.connection import Frame
from foredraft.drafters.wire.drafts import Drafts
from foredraft.drafters.wire.features import from_payload
from foredraft.drafters.wire.protocol import REFUSED, Answer, Ask, DropReason, ProtocolError

_CATCH_UP_TOKENS = 512  # in one pass: a target's deadline allows for no more work that is not its own

TargetT = TypeVar("TargetT")  # what tells targets apart, which for the server is their connections


@dataclass(slots=True)
class _PendingAsk:
    """An ask that is yet to be answered. An index here is that of one of its updates."""

    ask: Ask
    arrived_ns: int
    started_ns: int = 0  # of the pass that served it, if it needed one
    proposals: list[list[int] | DropReason] = field(default_factory=list)
    confidences: list[list[float]] | None = None
    waiting: dict[DraftRequest, int] = field(default_factory=dict)  # for a pass, each with its index
    pass_tokens: int = 0  # the rows that `waiting` takes in a pass

    # The rest is for overlap.
    is_round: bool = False  # some update wants drafts, which is not so of prompts alone
    drafted_for: dict[DraftRequest, int] = field(default_factory=dict)  # `waiting`, and those that hit
    hits: dict[int, bool] = field(default_factory=dict)


class Batcher(Generic[TargetT]):
    """The drafter's scheduler. It makes a target wait for at most one pass's worth of its own tokens.

    Requests that are further behind, and prompts that want no drafts yet, get an empty proposal at once.
    They catch up in the room that later passes leave, or while the targets are verifying.
    """

    def __init__(self, model: HostedModel, overlap: bool = False) -> None:
        self.state = DraftState(model.capacity)
        self.guesser = Guesser(model, self.state) if overlap else None
        self.passes = 0
        self.shared_passes = 0  # those that served several targets
        self.feature_rows = 0
        self.feature_bytes = 0
        self.version = 0  # the key of the model's weights
        self._model = model
        self._pending: dict[TargetT, _PendingAsk] = {}  # in order of arrival

    def accept(self, target: TargetT, frame: Frame) -> None:
        """Apply a target's ask to the state, and queue it for an answer. A bad one raises ProtocolError."""
        ask = frame.message
        if not isinstance(ask, Ask) or target in self._pending:
            raise ProtocolError("expected one ask at a time")
        features = self._check_and_unpack(ask, frame.payload)
        for number in ask.finished:
            self.state.release((target, number))
        if not ask.updates:
            return

        # While a change rolls through the pools, a target may ask for more than this model was built for.
        ask.length = min(ask.length, self.state.capacity.length)
        pending = _PendingAsk(ask, frame.arrived_ns)
        if ask.version != self.version:  # one end has changed, and the other is about to
            self._refuse(target, pending)
            return
        if self.guesser is not None and any(update.wants_drafts for update in ask.updates):
            pending.is_round = True
            self.guesser.on_ask(target, waited=(time.time_ns() - frame.arrived_ns) / 1e9)
        self._apply_updates(target, pending, features)
        self._fit_in_one_pass(pending)
        self._pending[target] = pending

    def run_pass(self) -> None:
        """Run one forward pass, if there is any work."""
        served, work = self._schedule()
        if not work:
            return
        started_ns = time.time_ns()
        longest_asked = max((pending.ask.length for pending in served), default=0)
        drafts = self._draft(work, longest_asked, _lowest_prices(served))
        for request, count in work:
            self.state.advance(request, count)

        first_row = 0
        for pending in served:
            pending.started_ns = started_ns
            first_row += _hand_out(drafts, first_row, pending)
        self.passes += 1
        if len(served) > 1:
            self.shared_passes += 1

    def answers(self) -> Iterator[tuple[TargetT, Answer]]:
        """The answers that are complete, each with its target."""
        complete = [target for target, pending in self._pending.items() if not pending.waiting]
        for target in complete:
            pending = self._pending.pop(target)
            now_ns = time.time_ns()
            started_ns = pending.started_ns or now_ns
            if self.guesser is not None and pending.is_round:
                self.guesser.on_answer(target, _proposals_by_request(pending))
            answer = Answer(
                serial=pending.ask.serial,
                proposals=pending.proposals,
                queue_ns=max(started_ns - pending.arrived_ns, 0),
                compute_ns=max(now_ns - started_ns, 0),
                confidences=pending.confidences,
                hits=pending.hits,
            )
            yield target, answer

    def forget(self, target: TargetT) -> None:
        """Free all that is held for a target that has gone."""
        self._pending.pop(target, None)
        self.state.release_target(target)
        if self.guesser is not None:
            self.guesser.forget(target)

    def use_version(self, key: int) -> None:
        """Note that the model has other weights, and drop all that the last ones computed."""
        self.version = key
        self.state.clear()
        for target, pending in self._pending.items():
            self._pending[target] = _PendingAsk(pending.ask, pending.arrived_ns)
            self._refuse(target, self._pending[target])

    def _refuse(self, target: TargetT, pending: _PendingAsk) -> None:
        for update in pending.ask.updates:
            self.state.release((target, update.request))
            pending.proposals.append(REFUSED)
        self._pending[target] = pending

    def _check_and_unpack(self, ask: Ask, payload: memoryview) -> Tensor | None:
        """The ask's features as [rows, feature_width], if it has any."""
        rows = sum([update.feature_rows for update in ask.updates])
        _check_ask(ask, rows, self.state.capacity)
        self.feature_bytes += len(payload)
        self.feature_rows += rows
        return from_payload(ask.features, payload, rows, self._model.device)

    def _apply_updates(self, target: TargetT, pending: _PendingAsk, features: Tensor | None) -> None:
        """Give each update its entry in `pending.proposals`. A pass fills those in that are left waiting."""
        state = self.state
        length = pending.ask.length
        now = time.monotonic()
        refuses_prefills = features is not None and self._holds_too_many_features()
        next_row = 0
        for index, update in enumerate(pending.ask.updates):
            key = (target, update.request)
            rows = None
            if features is not None:
                rows = FeatureRows(features, next_row, update.feature_rows)
                next_row += update.feature_rows
            if refuses_prefills and not update.wants_drafts:
                state.release(key)
                pending.proposals.append(REFUSED)
                continue

            request = state.apply(key, update, now, rows)
            if not isinstance(request, DraftRequest):
                pending.proposals.append(request)
                continue
            drafts = [] if self.guesser is None else _drafted_ahead(self.guesser, pending, request, index)
            pending.proposals.append(drafts)
            if update.wants_drafts and length > 0 and not drafts:
                request.awaited = True
                pending.waiting[request] = index
                pending.pass_tokens += request.backlog + 1

    def _holds_too_many_features(self) -> bool:
        """Whether the backlog's features, which wait on the device, fill the memory that is kept for them."""
        backlog = sum(request.backlog for request in self.state.behind)
        return backlog > BACKLOG_PASSES * self.state.capacity.pass_tokens

    def _fit_in_one_pass(self, pending: _PendingAsk) -> None:
        """Stop waiting for the requests that are furthest behind, until one pass can take the rest."""
        while pending.pass_tokens > self.state.capacity.pass_tokens:
            furthest_behind = max(pending.waiting, key=lambda request: request.backlog)
            furthest_behind.awaited = False
            del pending.waiting[furthest_behind]
            pending.pass_tokens -= furthest_behind.backlog + 1

    def _schedule(self) -> tuple[list[_PendingAsk], PassWork]:
        """The asks that the next pass serves, and its work.

        Awaited requests come first, in the order of their asks. Others catch up only if every ask fits.
        """
        room = self.state.capacity.pass_tokens
        served: list[_PendingAsk] = []
        work: list[tuple[DraftRequest, int]] = []
        every_ask_fits = True
        for pending in self._pending.values():
            if not pending.waiting:
                continue
            if pending.pass_tokens > room:
                every_ask_fits = False
                continue
            room -= pending.pass_tokens
            served.append(pending)
            work += [(request, request.backlog) for request in pending.waiting]
        if every_ask_fits:
            work += self._catch_up_work(min(room, _CATCH_UP_TOKENS))
        return served, work

    def _catch_up_work(self, room: int) -> PassWork:
        """As much of the backlog that no target is waiting for as fits in `room` rows."""
        work: list[tuple[DraftRequest, int]] = []
        for request in self.state.behind:
            if not request.awaited and room > 1:
                count = min(request.backlog, room - 1)  # its next token takes a row too
                work.append((request, count))
                room -= count + 1
        return work

    def _draft(self, work: PassWork, length: int, prices: Prices | None) -> Drafts:
        """Run the model. With overlap, draft whole proposals, and tell the guesser what a step costs."""
        guesser = self.guesser
        if guesser is None or length == 0:
            return self._model.draft(work, length, prices)
        began = guesser.clock()
        drafts = self._model.draft(work, length)
        guesser.cost.observe_answer(length, guesser.clock() - began)
        return drafts


def _lowest_prices(served: list[_PendingAsk]) -> Prices | None:
    """The prices at which no target of a pass gets fewer drafts than it wants. None if one wants them all."""
    asked = [pending.ask.prices for pending in served if pending.ask.prices is not None]
    if not asked or len(asked) < len(served):
        return None
    return Prices(draft_pass=min(price for price, _ in asked), row=min(price for _, price in asked))


def _check_ask(ask: Ask, feature_rows: int, capacity: DrafterCapacity) -> None:
    """Raise for an ask that would corrupt the state or fault the model."""
    updates = ask.updates
    if not updates:
        return
    if len({update.request for update in updates}) < len(updates):
        raise ProtocolError("an ask names a request twice")
    all_tokens = chain.from_iterable([update.tokens for update in updates])
    if max(all_tokens, default=0) >= capacity.vocab:
        raise ProtocolError("an ask has a token outside the vocabulary")

    width = 0
    if ask.features is not None and feature_rows:
        width = ask.features.sources * ask.features.width
    if width != capacity.feature_width:
        raise ProtocolError(
            f"an ask has {width} features a token, and this drafter takes {capacity.feature_width}"
        )
    if width and not all(0 < update.feature_rows < len(update.tokens) for update in updates):
        raise ProtocolError("an update has no features, or more than it has tokens")


def _drafted_ahead(guesser: Guesser, pending: _PendingAsk, request: DraftRequest, index: int) -> list[int]:
    """The drafts that overlap has ready for an update that was just applied, or none."""
    update = pending.ask.updates[index]
    if not update.wants_drafts or pending.ask.length == 0:
        guesser.discard(request)
        return []
    pending.drafted_for[request] = index
    drafts = guesser.resolve(request, update, pending.ask.length)
    if drafts is None:
        return []
    pending.hits[index] = bool(drafts)
    return drafts


def _hand_out(drafts: Drafts, first_row: int, pending: _PendingAsk) -> int:
    """Give an ask's waiting requests their drafts, from `first_row` on. Returns how many rows that took."""
    length = pending.ask.length
    waiting = pending.waiting
    for row, (request, index) in enumerate(waiting.items(), first_row):
        pending.proposals[index] = drafts.tokens[row][:length]
        request.awaited = False
    if drafts.confidences:
        pending.confidences = [[] for _ in pending.proposals]
        for row, index in enumerate(waiting.values(), first_row):
            pending.confidences[index] = drafts.confidences[row][:length]
    pending.waiting = {}
    return len(waiting)


def _proposals_by_request(pending: _PendingAsk) -> dict[DraftRequest, list[int]]:
    proposals: dict[DraftRequest, list[int]] = {}
    for request, index in pending.drafted_for.items():
        proposal = pending.proposals[index]
        assert isinstance(proposal, list)  # a request that was dropped is not drafted for
        proposals[request] = proposal
    return proposals
