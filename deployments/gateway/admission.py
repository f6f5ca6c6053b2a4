"""Which requests the gateway takes.

It counts sequences rather than requests, since each sequence takes a place in a target's batch.
"""

import math
import time
from collections.abc import Callable, Mapping

from foredraft.cluster.config import Limits
from foredraft.deployments.messages import RefusalError, count_prompts

_RECENT_SECONDS = 5  # older refusals say nothing of present demand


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


class Admission:
    """The count of what is in one gateway, which refuses a request when the queue is full."""

    def __init__(self, limits: Limits, clock: Callable[[], float] = time.monotonic) -> None:
        self.requests = 0  # in the gateway now
        self.refused = 0  # for a full queue, since the gateway started
        self.limits = limits
        self._clock = clock
        self._sequences = 0
        self._unreported_refusals = 0
        self._refused_at = -math.inf

    def enter(self, sequences: int, places: int, retry_seconds: int) -> None:
        """Take a request, which must later `leave`, or raise `RefusalError`.

        `places` is how many sequences the running targets' batches hold. The queue is what lies beyond that.
        """
        most = self.limits.max_sequences
        if sequences > most:
            message = f"The request asks for {sequences} sequences; the limit is {most}."
            raise RefusalError(400, f"{message} Lower `n`, or send fewer prompts.", param="n")
        room = max(places + self.limits.max_queued_requests, 1)
        if self._sequences >= room:
            self.refused += 1
            self._unreported_refusals = self.take_refusals() + 1
            self._refused_at = self._clock()
            raise RefusalError(429, "Every target is busy, and the queue is full.", retry_seconds)
        self.requests += 1
        self._sequences += sequences

    def leave(self, sequences: int) -> None:
        self.requests -= 1
        self._sequences -= sequences

    def take_refusals(self) -> int:
        """Return the recent refusals that no target has been told of. Autoscaling counts them as demand."""
        count = self._unreported_refusals
        self._unreported_refusals = 0
        is_recent = self._clock() - self._refused_at < _RECENT_SECONDS
        return count if is_recent else 0
