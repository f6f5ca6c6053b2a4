"""A sweep: the throughput and acceptance of a target and its drafter, at several proposal lengths."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Point:
    """What was measured at one proposal length."""

    tokens_per_second: float  # of all requests together
    survival: tuple[float, ...] = ()  # the share of rounds that accept each position
    ttft_seconds: float | None = field(default=None, compare=False)  # of a typical request, if the file says

    @property
    def tokens(self) -> float:
        """The mean accepted length: the tokens that a request commits in a round, with the target's own."""
        return 1 + sum(self.survival)

    def round_seconds(self, batch: int) -> float:
        """Return the time of a round, given the batch size at which this point was measured."""
        return batch * self.tokens / self.tokens_per_second

    def sample(self, rng: np.random.Generator, size: tuple[int, ...] | int) -> NDArray[np.intp]:
        """Draw numbers of accepted drafts, as an array of this `size`."""
        # A round accepts each position whose survival is above its draw. Survival falls and the search needs
        # a rising array, so both are negated.
        return np.searchsorted(-np.array(self.survival), -rng.random(size))


@dataclass(frozen=True)
class Conditions:
    """What a sweep ran, and on what. Whatever its file does not say is empty, or None."""

    model: str = ""
    method: str = ""
    workload: str = ""
    gpu: str = ""
    gpus: int | None = None  # of one target replica
    placement: str = ""
    prompt_tokens: float | None = None  # of a mean request
    output_tokens: float | None = None


@dataclass(frozen=True)
class Sweep:
    """The measurements of one target and drafter on one workload."""

    name: str
    points: dict[int, Point]  # by proposal length, with plain decoding as 0
    concurrency: int | None = None  # the batch size that it ran at, if the file says
    conditions: Conditions = field(default_factory=Conditions, compare=False)

    @property
    def best(self) -> int:
        """The fastest proposal length, which may be 0."""
        return max(self.points, key=lambda length: self.points[length].tokens_per_second)
