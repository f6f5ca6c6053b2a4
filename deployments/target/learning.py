"""A target's part in learning, apart from Ray.

It chooses which requests the engine samples, holds their examples until the trainer takes them, and counts
how the drafter's version fares.
"""

import threading
import time
from collections import OrderedDict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from foredraft.cluster.config import Learning
from foredraft.cluster.status import SamplingStatus
from foredraft.cluster.versions import FirstDrafts
from foredraft.deployments.messages import Call
from foredraft.drafters.learning.channel import ExampleReader
from foredraft.drafters.learning.examples import Encoded, Example
from foredraft.drafters.learning.messages import LocalVersion
from foredraft.telemetry.records import Round
from foredraft.telemetry.tracing.gathered import EARLIER_VERSION_ATTRIBUTE, VERSION_ATTRIBUTE

if TYPE_CHECKING:
    from foredraft.engine.launch.frontend import Serving

LEARN_HEADER = "x-foredraft-learn"

_WORDS_FOR_YES = ("true", "1", "yes", "on")  # any other value opts out, so that a misspelt one is safe
MOST_SEQUENCES = 64  # that are sampled at one time
_MOST_COUNTED = 8192  # the latest sequences, whose first drafts are counted
_BURST_SECONDS = 10
_MOST_WAITING_BYTES = 512 << 20


class TargetLearning:
    """One target's sampling and counts. Make it before the engine, which finds it by the environment."""

    def __init__(self, settings: Learning, private_directory: Path) -> None:
        self.settings = settings
        self.is_wanted = True  # whether the trainer takes examples; while it does not, none are sampled
        self.most_waiting_bytes: float = _MOST_WAITING_BYTES  # past this, examples are dropped
        self.version = LocalVersion()

        self._sequences = 0  # that are being sampled
        self._lock = threading.Lock()  # for all that follows, which other threads change too
        self._allowance = 0.0  # in tokens; an example is paid for when it comes, so this may be negative
        self._allowed_at = time.monotonic()
        self._waiting: deque[Encoded] = deque()
        self._waiting_bytes = 0
        self._sampled_requests = 0
        self._sampled_tokens = 0
        self._dropped_requests = 0
        # The sequences that began under this version, and whether each has had a draft yet.
        self._counted: OrderedDict[str, bool] = OrderedDict()
        self._requests = 0
        self._made = 0
        self._right = 0

        self._reader = ExampleReader(private_directory, self._keep)

    def close(self) -> None:
        self._reader.close()

    def status(self) -> SamplingStatus:
        return SamplingStatus(
            version=self.version.number,
            sampled_requests=self._sampled_requests,
            sampled_tokens=self._sampled_tokens,
            dropped_requests=self._dropped_requests,
        )

    # Sampling

    @contextmanager
    def serving(self, call: Call, serving: "Serving") -> Iterator[None]:
        """Let a call's sequences be sampled unless it opts out, and name the version in its trace."""
        sampled = 0

        def tokens_to_sample(sequences: int) -> int:
            nonlocal sampled
            if not self._has_room_for(sequences):
                return 0
            sampled += sequences
            self._sequences += sequences
            return self.settings.request_tokens

        if call.headers.get(LEARN_HEADER, "true").strip().lower() in _WORDS_FOR_YES:
            serving.tokens_to_sample = tokens_to_sample
        first_version = self.version.number
        try:
            yield
        finally:
            serving.tokens_to_sample = lambda sequences: 0  # its prompt may still be being read
            self._sequences -= sampled
            serving.trace.attributes[VERSION_ATTRIBUTE] = self.version.number
            if first_version != self.version.number:
                serving.trace.attributes[EARLIER_VERSION_ATTRIBUTE] = first_version

    def take_examples(self) -> list[Encoded]:
        """Return the encoded examples that have come since the last call."""
        with self._lock:
            examples = list(self._waiting)
            self._waiting.clear()
            self._waiting_bytes = 0
        return examples

    def note_dropped(self, requests: int) -> None:
        with self._lock:
            self._dropped_requests += requests

    def _has_room_for(self, sequences: int) -> bool:
        rate = self.settings.tokens_per_second
        with self._lock:
            now = time.monotonic()
            self._allowance = min(self._allowance + (now - self._allowed_at) * rate, _BURST_SECONDS * rate)
            self._allowed_at = now
            has_allowance = self._allowance > 0
        return self.is_wanted and has_allowance and self._sequences + sequences <= MOST_SEQUENCES

    def _keep(self, encoded: Encoded) -> None:
        tokens = len(Example.decode(encoded).tokens)
        with self._lock:
            self._allowance -= tokens
            self._sampled_requests += 1
            self._sampled_tokens += tokens
            if self._waiting_bytes < self.most_waiting_bytes:
                self._waiting.append(encoded)
                self._waiting_bytes += len(encoded)
            else:
                self._dropped_requests += 1

    # How the version fares

    def note_version(self, version: LocalVersion) -> None:
        """Count for this version from now on. Running requests have the last one's cache, so they do not."""
        with self._lock:
            self.version = version
            self._counted.clear()
        self.take_first_drafts()

    def on_rounds(self, records: list[Round]) -> None:
        """Count the first drafts of one step. This runs on the thread that reads the rounds."""
        with self._lock:
            for record in records:
                if record.prefill:
                    self._begin_counting(record.request)
                elif record.first_draft_right is not None and record.request in self._counted:
                    if not self._counted[record.request]:
                        self._counted[record.request] = True
                        self._requests += 1
                    self._made += 1
                    self._right += int(record.first_draft_right)

    def take_first_drafts(self) -> FirstDrafts:
        """Return the count since the last call."""
        with self._lock:
            count = FirstDrafts(requests=self._requests, made=self._made, right=self._right)
            self._requests = 0
            self._made = 0
            self._right = 0
        return count

    def _begin_counting(self, sequence: str) -> None:
        self._counted[sequence] = False
        if len(self._counted) > _MOST_COUNTED:  # a sequence's last round does not say that it is the last
            self._counted.popitem(last=False)
