"""Which requests the gateway takes. It counts sequences, since each takes a place in a target's batch."""

import contextlib
import math
import time
from collections.abc import Mapping
from typing import Any

from foredraft.cluster.config import Limits
from foredraft.deployments.messages import RefusalError, count_prompts

_RECENT_SECONDS = 5  # older refusals say nothing of present demand


def count_sequences(request: Mapping[str, Any]) -> int:
    """`n` for each prompt. vLLM reads numbers in quotes too, and refuses what is none."""
    prompts, choices = count_prompts(request.get("prompt")) + count_prompts(request.get("prompt_embeds")), 1
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        choices = int(float(request.get("n", 1)))
    return max(prompts, 1) * max(choices, 1)


class Admission:
    def __init__(self, limits: Limits) -> None:
        self.requests = self.refused = 0
        self._limits, self._sequences = limits, 0
        self._unreported, self._refused_at = 0, -math.inf

    def enter(self, sequences: int, places: int, retry_seconds: int) -> None:
        """Raises, or else must be followed by `leave`. The running targets' batches hold `places`."""
        if sequences > (most := self._limits.max_sequences):
            raise RefusalError(400, f"The request asks for {sequences} sequences; the limit is {most}.")
        if self._sequences >= max(places + self._limits.max_queued_requests, 1):
            self.refused, self._unreported = self.refused + 1, self.take_refusals() + 1
            self._refused_at = time.monotonic()
            raise RefusalError(429, "Every target is busy, and the queue is full.", retry_seconds)
        self.requests, self._sequences = self.requests + 1, self._sequences + sequences

    def leave(self, sequences: int) -> None:
        self.requests, self._sequences = self.requests - 1, self._sequences - sequences

    def take_refusals(self) -> int:
        """Those that no target has been told of. Autoscaling counts them as demand."""
        count, self._unreported = self._unreported, 0
        return count if time.monotonic() - self._refused_at < _RECENT_SECONDS else 0
