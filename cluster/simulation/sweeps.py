"""A sweep: one pair's throughput and acceptance on one workload, at several proposal lengths."""

from dataclasses import dataclass

import numpy as np

from foredraft.cluster.policies.acceptance import Floats


@dataclass(frozen=True)
class Point:
    tokens_per_second: float
    survival: tuple[float, ...] = ()  # the share of rounds that accept each position

    @property
    def tokens(self) -> float:
        """Of one request's round."""
        return 1 + sum(self.survival)

    def round_seconds(self, batch: int) -> float:
        return batch * self.tokens / self.tokens_per_second

    def sample(self, rng: np.random.Generator, size: tuple[int, ...] | int) -> Floats:
        """Numbers of accepted drafts."""
        return np.searchsorted(-np.array(self.survival), -rng.random(size))


@dataclass(frozen=True)
class Sweep:
    name: str
    points: dict[int, Point]  # by length, plain decoding among them as 0
    concurrency: int | None = None  # if the file says

    @property
    def best(self) -> int:
        return max(self.points, key=lambda length: self.points[length].tokens_per_second)
