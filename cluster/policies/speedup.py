"""How much faster a replica is than plain decoding, from the rounds that it has timed."""

from collections import defaultdict
from dataclasses import dataclass

from foredraft.cluster.policies.trimming import doubling_of

_HALF_LIFE_ROUNDS = 100
_DECAY = 0.5 ** (1 / _HALF_LIFE_ROUNDS)
_PRIOR_ROUNDS = 8  # in which lookups are taken to have made no difference


@dataclass
class _Comparison:
    """The seconds that the latest rounds took, and those that their tokens would have taken another way."""

    rounds: float = 0
    seconds: float = 0
    other_seconds: float = 0

    def add(self, seconds: float, other_seconds: float, rounds: int = 1) -> None:
        self.rounds = self.rounds * _DECAY + rounds
        self.seconds = self.seconds * _DECAY + seconds
        self.other_seconds = self.other_seconds * _DECAY + other_seconds


class Speedup:
    """A comparison of the latest rounds with plain decoding, and with the drafter alone."""

    def __init__(self) -> None:
        self._timed_plainly: set[int] = set()  # the doublings of the batch size at which a plain step was
        self._with_plain = _Comparison()  # of the rounds at those doublings
        self._uncompared = _Comparison()  # of all other rounds
        self._with_drafter: defaultdict[int, _Comparison] = defaultdict(_Comparison)  # by doubling

    def observe_plain_step(self, batch: int) -> None:
        """Note that a step without drafts has been timed at this batch size."""
        self._timed_plainly.add(doubling_of(batch))

    def has_timed_plainly(self, batch: int) -> bool:
        """Return whether a step without drafts has been timed near this batch size."""
        return doubling_of(batch) in self._timed_plainly

    def observe(
        self, batch: int, seconds: float, plain_seconds: float, seconds_without_lookup: float
    ) -> None:
        """Count a round, with the time of its tokens by plain decoding and by the drafter alone."""
        doubling = doubling_of(batch)
        self._with_drafter[doubling].add(seconds, seconds_without_lookup)
        is_compared = doubling in self._timed_plainly
        counted, faded = (
            (self._with_plain, self._uncompared) if is_compared else (self._uncompared, self._with_plain)
        )
        counted.add(seconds, plain_seconds)
        faded.add(0, 0, rounds=0)

    @property
    def over_plain(self) -> float | None:
        """The speed-up, or None unless plain steps have been timed at most of the latest batch sizes."""
        if self._with_plain.rounds <= self._uncompared.rounds:
            return None
        return self._with_plain.other_seconds / self._with_plain.seconds

    def by_lookup(self, batch: int) -> float:
        """Return the speed-up near this batch size over the estimate for the drafter alone."""
        latest = self._with_drafter.get(doubling_of(batch))
        if latest is None:
            return 1.0
        ratio = latest.other_seconds / latest.seconds
        return (latest.rounds * ratio + _PRIOR_ROUNDS) / (latest.rounds + _PRIOR_ROUNDS)
