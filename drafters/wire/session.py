"""The target's side of remote drafting: what each request holds, and how much of it the drafter has."""

import itertools
import sys
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from foredraft.drafters.wire.connection import Connection
from foredraft.drafters.wire.drafts import Drafts
from foredraft.drafters.wire.features import PackedRows
from foredraft.drafters.wire.link import Link
from foredraft.drafters.wire.protocol import LOST, REFUSED, TOO_LONG, Ask, Update
from foredraft.drafters.wire.steps import Progress
from foredraft.telemetry.records import RemoteDraft

_TOKENS_PER_DEADLINE = 512  # a step that carries prompts may take a deadline longer for each this many
_MOST_TOKENS = 1 << 20  # in one ask; the other requests wait for the next
_STEPS_UNTIL_RETRY = {LOST: 0, REFUSED: 64, TOO_LONG: sys.maxsize}


@dataclass(slots=True)
class _Request:
    number: int
    tokens: list[int]
    scope: int
    sent: int = 0  # the drafter has been told of the target computing `tokens[:sent]`
    resume_at: int = 0
    ahead: int = 0  # tokens that were sent early, which the drafter may still owe its first proposal


class Session:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._skipped: set[str] = set()  # requests that have taken steps which were not read
        self._requests: dict[str, _Request] = {}
        self._finished: list[int] = []
        self._numbers = (n % 2**31 for n in itertools.count())
        self._connection: Connection | None = None
        self._step = 0

    def add(self, name: str, tokens: Iterable[int], scope: int = 0) -> None:
        """A new request, or one that resumes after preemption and keeps what the drafter has of it."""
        tokens = list(tokens)
        if (known := self._requests.get(name)) and known.tokens[: known.sent] == tokens[: known.sent]:
            known.tokens = tokens
        else:
            self._requests[name] = _Request(known.number if known else next(self._numbers), tokens, scope)

    def finish(self, names: Collection[str]) -> None:
        self._skipped.difference_update(names)
        ended = (self._requests.pop(name, None) for name in names)
        self._finished += [request.number for request in ended if request and request.sent]
        if (
            self._finished and not self._requests and self.is_connected()
        ):  # no step is coming to carry the news
            self._link.exchange(self._ask(0, []), memoryview(b""))

    def send_prompts(self, names: Iterable[str]) -> None:
        """Before the target computes them, so that the drafter does so meanwhile. Only without features."""
        if self.is_connected():
            new = [(name, self._requests[name]) for name in names if name in self._requests]
            batch = [Progress(name, 0, each.tokens[:-1], None, 0) for name, each in new if not each.sent]
            self.propose([progress for progress in batch if progress.kept], 0)
            for progress in batch:
                self._requests[progress.request].ahead = len(progress.kept)

    def skip(self, names: Iterable[str]) -> None:
        """These requests have taken a step that was not read from the device."""
        self._skipped.update(names)

    def known_before_skips(self, names: Iterable[str]) -> dict[str, int]:
        """Those of these requests that need `catch_up`, each with the number of its tokens that are known."""
        return {name: len(self._requests[name].tokens) for name in self._skipped.intersection(names)}

    def catch_up(self, tokens: Mapping[str, list[int]]) -> None:
        """Add the tokens of each request's skipped steps."""
        for name, missing in tokens.items():
            self._requests[name].tokens += missing
            self._skipped.remove(name)

    def propose(
        self, batch: Sequence[Progress], length: int, features: PackedRows | None = None
    ) -> tuple[Drafts, RemoteDraft]:
        """Each request's drafts, which may be none, and how the exchange went."""
        self._step += 1
        proposals: list[list[int]] = [[] for _ in batch]
        connected, room = self.is_connected(), _MOST_TOKENS
        updates, asked, rows = [], [], list[int]()
        for index, (name, start, kept, sampled, row) in enumerate(batch):
            request, end = self._requests[name], start + len(kept)
            if sampled is not None:
                request.tokens[start:] = kept
                request.tokens.append(sampled)
            first = request.sent if request.sent < end else end - 1
            news = sampled is not None or end > request.sent
            if connected and news and self._step >= request.resume_at and end - first < room:
                update = Update(request.number, first, request.tokens[first : end + 1], sampled is not None)
                if not first:
                    update.scope = request.scope
                if features:
                    update.feature_rows = end - max(first, start)
                    rows += range(row + len(kept) - update.feature_rows, row + len(kept))
                updates.append(update)
                asked.append((index, request))
                request.sent, room, request.ahead = end, room - (end - first) - request.ahead, 0
        if not updates:
            return Drafts(proposals), RemoteDraft("answered" if connected else "unavailable")
        assert self._connection is not None
        assert self._connection.peer is not None
        drafter = self._connection.peer

        began, ask, payload = time.time_ns(), self._ask(length, updates), memoryview(b"")
        if features and rows:
            ask.features, payload = features.layout, features.payload(rows)
        answer = self._link.exchange(ask, payload, 1 + min(_MOST_TOKENS - room, 8192) // _TOKENS_PER_DEADLINE)
        if isinstance(answer, str):
            return Drafts(proposals), RemoteDraft(answer, drafter.replica, drafter.node)
        for (index, request), drafts in zip(asked, answer.proposals, strict=True):
            if isinstance(drafts, list):
                proposals[index] = drafts
            else:
                request.sent, request.resume_at = 0, self._step + _STEPS_UNTIL_RETRY[drafts]
        transfer_ns = max(time.time_ns() - began - answer.queue_ns - answer.compute_ns, 0)
        confidences: list[list[float]] | None = None
        if answer.confidences:
            by_index = {index: each for (index, _), each in zip(asked, answer.confidences, strict=True)}
            confidences = [by_index.get(index, []) for index in range(len(batch))]
        hits = {batch[asked[index][0]].request: hit for index, hit in answer.hits.items()}
        return Drafts(proposals, confidences), RemoteDraft(
            "answered", drafter.replica, drafter.node, transfer_ns, answer.queue_ns, answer.compute_ns, hits
        )

    def is_connected(self) -> bool:
        """Whether the drafter can be asked now."""
        connection = self._link.ready()
        if connection not in (None, self._connection):  # a new connection holds nothing of ours
            self._connection = connection
            self._finished.clear()
            for request in self._requests.values():
                request.sent = request.resume_at = 0
        return connection is not None

    def _ask(self, length: int, updates: list[Update]) -> Ask:
        finished, self._finished = self._finished, []
        return Ask(self._step % 2**31, length, updates, finished)
