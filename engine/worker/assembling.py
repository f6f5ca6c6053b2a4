"""Put the rows that `sampling.py` copies together into examples, and send those to the replica.

This runs on a thread of its own, which polls, since waking it would cost each step more than the copy does.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from foredraft.drafters.learning.channel import ExampleWriter
from foredraft.drafters.learning.examples import ExampleHead, is_held_out
from foredraft.telemetry.guard import Guard

_POLL_SECONDS = 0.1
_MOST_WAITING_BYTES = 512 << 20  # past this, steps go unsampled
_LEAST_REPLY_TOKENS = 4  # fewer hold no round to learn from

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class SampledRequest:
    """A request that is being sampled. The step loop reads only the fields without a default."""

    id: str
    prompt: Sequence[int]
    first: int  # the first position that is wanted
    end: int  # and the one after the last
    start: int = 0  # the position of the first token below
    tokens: list[int] = field(default_factory=list)
    features: list[NDArray[np.int16]] = field(default_factory=list)  # runs of rows

    @classmethod
    def of(cls, id: str, prompt: Sequence[int], max_tokens: int | None, most_tokens: int) -> "SampledRequest":
        """Want the end of the prompt and the start of the reply. The reply gets half, if it can use that."""
        reply_tokens = max_tokens or most_tokens
        first = max(len(prompt) - most_tokens + min(reply_tokens, most_tokens // 2), 0)
        return cls(id, prompt, first, end=min(first + most_tokens, len(prompt) + reply_tokens))

    def extend(self, position: int, tokens: list[int], features: NDArray[np.int16]) -> None:
        """Add the rows from `position` on, but for any that were computed before a preemption."""
        end = self.start + len(self.tokens)
        if position > end:  # a hit in the prefix cache, or a step that went unsampled
            if self.has_enough():
                return
            self.start = position
            end = position
            self.tokens = []
            self.features = []
        known = end - position
        if known < len(tokens):
            self.tokens += tokens[known:]
            self.features.append(features[known:].copy())  # which frees the pinned memory for another step

    def head(self) -> ExampleHead:
        return ExampleHead(self.id, self.start, len(self.prompt), is_held_out(self.prompt), self.tokens)

    def has_enough(self) -> bool:
        """Return whether what has been gathered holds enough of the reply to learn from."""
        end = self.start + len(self.tokens)
        return end - max(len(self.prompt), self.start) >= _LEAST_REPLY_TOKENS


@dataclass(frozen=True)
class SampledRows:
    """One step's rows, on their way to the host."""

    requests: list[SampledRequest]
    counts: list[int]  # of each request's rows
    facts: Tensor  # [3, rows]: 1 for a row that was not rejected, its position, and its token
    features: Tensor  # bfloat16 [rows, (layers + 1) * width]
    arrived: "torch.cuda.Event"


class Assembler:
    """The queue between the step loop, which adds to it, and the thread that empties it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._queue: deque[SampledRows | SampledRequest] = deque()
        # Each of these has one writer, so neither needs a lock.
        self._added_bytes = 0
        self._taken_bytes = 0
        self._writer = ExampleWriter()
        self._guard = Guard(logger, "Lost an example")
        threading.Thread(target=self._run, name="foredraft-examples", daemon=True).start()

    def has_room(self) -> bool:
        return self._added_bytes - self._taken_bytes < _MOST_WAITING_BYTES

    def add(self, rows: SampledRows) -> None:
        self._added_bytes += rows.features.nbytes
        self._queue.append(rows)

    def finish(self, request: SampledRequest) -> None:
        """Have a request sent once its rows are in."""
        self._queue.append(request)

    def _run(self) -> None:
        if self._device.type != "cpu":
            with self._guard:
                torch.cuda.set_device(self._device)
        while True:
            time.sleep(_POLL_SECONDS)
            while self._queue:
                with self._guard:
                    self._take(self._queue.popleft())

    def _take(self, item: SampledRows | SampledRequest) -> None:
        if isinstance(item, SampledRows):
            self._taken_bytes += item.features.nbytes
            _hand_out(item)
        elif item.has_enough():
            self._writer.send(item.head(), item.features)


def _hand_out(rows: SampledRows) -> None:
    """Give each request its rows that were not rejected."""
    rows.arrived.synchronize()
    is_kept, positions, tokens = rows.facts.tolist()
    features = rows.features.view(torch.int16).numpy()
    first = 0
    for request, count in zip(rows.requests, rows.counts, strict=True):
        end = first + sum(is_kept[first : first + count])
        if end > first:
            request.extend(positions[first], tokens[first:end], features[first:end])
        first += count
