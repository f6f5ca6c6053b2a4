"""Turn the asks of several targets into forward passes, and the passes into answers."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch

from foredraft.cluster.placement.memory import BACKLOG_PASSES
from foredraft.drafters.service.model import Model
from foredraft.drafters.service.overlap import Guesser
from foredraft.drafters.service.state import DraftRequest, DraftState, Rows
from foredraft.drafters.wire.connection import Frame
from foredraft.drafters.wire.features import from_payload
from foredraft.drafters.wire.protocol import REFUSED, Answer, Ask, ProtocolError

_CATCH_UP_TOKENS = 512  # in one pass: a target's deadline allows for no more work that is not its own


@dataclass(slots=True)
class _Pending:
    """An ask that is yet to be answered."""

    ask: Ask
    arrived_ns: int
    proposals: list[Any]
    waiting: dict[DraftRequest, int] = field(default_factory=dict)  # to its place in `proposals`
    tokens: int = 0  # the rows that `waiting` takes in a pass
    started_ns: int = 0
    confidences: list[list[float]] | None = None
    drafting: dict[DraftRequest, int] = field(default_factory=dict)  # `waiting`, and those that need not wait
    hits: dict[int, bool] = field(default_factory=dict)
    is_round: bool = False  # for the guesser, to which prompts alone are nothing


class Batcher:
    """A target waits for at most one pass's worth of its own tokens.

    Requests that are further behind, and prompts that want no drafts yet, get an empty proposal at once and
    catch up in the room that later passes leave, or while the targets are verifying.
    """

    def __init__(self, model: Model, overlap: bool = False) -> None:
        self.state = DraftState(model.capacity)
        self.guesser = Guesser(model, self.state) if overlap else None
        self.passes = self.shared_passes = self.feature_rows = self.feature_bytes = 0
        self._model = model
        self._pending: dict[object, _Pending] = {}

    def accept(self, target: object, frame: Frame) -> None:
        ask = frame.message
        if not isinstance(ask, Ask) or target in self._pending:
            raise ProtocolError("expected one ask at a time")
        features = self._check(ask, frame.payload)
        for number in ask.finished:
            self.state.release((target, number))

        pending, now, row = _Pending(ask, frame.arrived_ns, []), time.monotonic(), 0
        waiting, state, guesser = pending.waiting, self.state, self.guesser
        if guesser and any(update.wants_drafts for update in ask.updates):
            pending.is_round = True
            guesser.on_ask(target, (time.time_ns() - frame.arrived_ns) / 1e9)
        swamped = features is not None and (
            sum(request.backlog for request in state.behind) > BACKLOG_PASSES * state.capacity.pass_tokens
        )
        for index, update in enumerate(ask.updates):
            key, rows = (target, update.request), Rows(features, row, update.feature_rows)
            if swamped and not update.wants_drafts:
                state.release(key)
                request: DraftRequest | int = REFUSED
            else:
                request = state.apply(key, update, now, rows if rows.count else None)
            if isinstance(request, int):
                pending.proposals.append(request)
            else:
                wanted, ready = update.wants_drafts and ask.length, None
                if guesser and wanted:
                    pending.drafting[request] = index
                    if (ready := guesser.resolve(request, update, ask.length)) is not None:
                        pending.hits[index] = bool(ready)
                elif guesser:
                    guesser.discard(request)
                pending.proposals.append(ready or [])
                if wanted and not ready:
                    waiting[request], request.awaited = index, True
                    pending.tokens += request.backlog + 1
            row += update.feature_rows
        while pending.tokens > self.state.capacity.pass_tokens:
            furthest_behind = max(waiting, key=lambda request: request.backlog)
            del waiting[furthest_behind]
            furthest_behind.awaited = False
            pending.tokens -= furthest_behind.backlog + 1
        if ask.updates:
            self._pending[target] = pending

    def _check(self, ask: Ask, payload: memoryview) -> torch.Tensor | None:
        """Raise for an ask that would corrupt the state or fault the model. Returns its features."""
        if len({update.request for update in ask.updates}) < len(ask.updates):
            raise ProtocolError("an ask names a request twice")
        if (
            max(chain.from_iterable([update.tokens for update in ask.updates]), default=0)
            >= self.state.capacity.vocab
        ):
            raise ProtocolError("an ask has a token outside the vocabulary")
        rows = sum([update.feature_rows for update in ask.updates])
        wanted, layout = self.state.capacity.feature_width, ask.features
        if ask.updates and (width := layout.sources * layout.width if layout and rows else 0) != wanted:
            raise ProtocolError(f"an ask has {width} features a token, and this drafter takes {wanted}")
        if wanted and not all(0 < update.feature_rows < len(update.tokens) for update in ask.updates):
            raise ProtocolError("an update has no features, or more than it has tokens")
        self.feature_bytes += len(payload)
        self.feature_rows += rows
        return from_payload(ask.features, payload, rows, self._model.device)

    def forget(self, target: object) -> None:
        self._pending.pop(target, None)
        self.state.release_target(target)
        if self.guesser:
            self.guesser.forget(target)

    def run_pass(self) -> None:
        """Run one forward pass, if there is work: awaited requests first, in the order of their asks."""
        room, work, served = self.state.capacity.pass_tokens, [], []
        for pending in self._pending.values():
            if pending.waiting and pending.tokens <= room:
                room -= pending.tokens
                work += [(request, request.backlog) for request in pending.waiting]
                served.append(pending)
        if len(served) == sum(bool(pending.waiting) for pending in self._pending.values()):
            room = min(room, _CATCH_UP_TOKENS)
            for request in self.state.behind:
                if not request.awaited and room > 1:
                    work.append((request, count := min(request.backlog, room - 1)))
                    room -= count + 1
        if not work:
            return
        started_ns = time.time_ns()
        length = min(max((pending.ask.length for pending in served), default=0), self.state.capacity.length)
        began = self.guesser.clock() if self.guesser else 0
        drafts, row = self._model.draft(work, length), 0
        if self.guesser and length:
            self.guesser.cost.observe_answer(length, self.guesser.clock() - began)
        for request, count in work:
            self.state.advance(request, count)
        for pending in served:
            if drafts.confidences:
                pending.confidences = [[] for _ in pending.proposals]
            for request, index in pending.waiting.items():
                pending.proposals[index], request.awaited = drafts.tokens[row][: pending.ask.length], False
                if pending.confidences and drafts.confidences:
                    pending.confidences[index] = drafts.confidences[row][: pending.ask.length]
                row += 1
            pending.waiting.clear()
            pending.started_ns = started_ns
        self.passes += 1
        self.shared_passes += len(served) > 1

    def answers(self) -> Iterator[tuple[Any, Answer]]:
        """The answers that are complete, each with its target."""
        for target in [target for target, pending in self._pending.items() if not pending.waiting]:
            pending, now = self._pending.pop(target), time.time_ns()
            started = pending.started_ns or now
            if self.guesser and pending.is_round:
                self.guesser.on_answer(
                    target, {each: pending.proposals[i] for each, i in pending.drafting.items()}
                )
            times = (max(started - pending.arrived_ns, 0), max(now - started, 0))
            yield (
                target,
                Answer(pending.ask.serial, pending.proposals, *times, pending.confidences, pending.hits),
            )
