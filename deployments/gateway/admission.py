"""Which requests the gateway takes.

It counts sequences rather than requests, since each sequence takes a place in a target's batch.
"""

import math
import time
from collections.abc import Callable, Mapping

from foredraft.cluster.config import Limits
from foredraft.deployments.messages import RefusalError, count_prompts

_RECENT_SECONDS = 5  # older refusals say nothing of present demand
_ADMITTING_SECONDS = 2


def count_choices(n: object) -> int:
    """Read a request's `n`. vLLM reads numbers in quotes too, and itself refuses what is no number."""
    if not isinstance(n, int | float | str):
        return 1
    try:
        return int(float(n))
    except (ValueError, OverflowError):
        return 1


def count_sequences(request: Mapping[str, object]) -> int:
    """Return how many sequences vLLM would make of a request: `n` for each prompt."""
    prompts = count_prompts(request.get("prompt")) + count_prompts(request.get("prompt_embeds"))
    choices = count_choices(request.get("n"))
    return max(prompts, 1) * max(choices, 1)


class Refusals:
    """A count of recent refusals that no target has been told of. Autoscaling takes them as demand."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._count = 0
        self._added_at = -math.inf

    def add(self, count: int) -> None:
        if count:
            self._count = self.take() + count
            self._added_at = self._clock()

    def take(self) -> int:
        count = self._count
        self._count = 0
        is_recent = self._clock() - self._added_at < _RECENT_SECONDS
        return count if is_recent else 0


class Admission:
    """The count of one application's requests in one gateway, which refuses more when the queue is full."""

    def __init__(self, limits: Limits, clock: Callable[[], float] = time.monotonic) -> None:
        self.limits = limits
        self.allowance: float = math.inf  # this gateway's part of the room, which others share
        self.requests = 0  # in the gateway now
        self.sequences = 0  # of those requests
        self.refused = 0  # for a full queue, since the gateway started
        self.refusals = Refusals(clock)
        self._clock = clock
        self._admitted_at = -math.inf

    @property
    def is_admitting(self) -> bool:
        """Whether it has lately taken a request, and so is likely to take more."""
        return self._clock() - self._admitted_at < _ADMITTING_SECONDS

    def room(self, places: int) -> int:
        """Return how many sequences the application takes, if its targets' batches hold `places`."""
        return self.limits.room(places)

    def enter(self, sequences: int, places: int, retry_seconds: int) -> None:
        """Take a request, which must later `leave`, or raise `RefusalError`."""
        if self.sequences >= min(self.room(places), self.allowance):
            self.refused += 1
            self.refusals.add(1)
            raise RefusalError(429, "Every target is busy, and the queue is full.", retry_seconds)
        self.requests += 1
        self.sequences += sequences
        self._admitted_at = self._clock()

    def leave(self, sequences: int) -> None:
        self.requests -= 1
        self.sequences -= sequences

    def take_refusals(self) -> int:
        """Return the recent refusals that no target has been told of."""
        return self.refusals.take()
