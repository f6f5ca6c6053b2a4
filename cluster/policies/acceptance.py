"""How many tokens a round commits at each proposal length, learnt from the rounds themselves.

In a round the target accepts a request's drafts up to the first that it disagrees with, and then commits one
token of its own. Three quantities describe that:

- A position's *chance* is the probability that its draft is accepted, given that all before it were.
- Its *survival* is the probability that a round gets that far and accepts it: the product of the chances.
- The *tokens* that a round commits, or its mean accepted length, are 1 plus the sum of the survivals.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_HALF_LIFE_ROUNDS = 1500  # after which the evidence of a round counts for half
_DECAY_PER_ROUND = 0.5 ** (1 / _HALF_LIFE_ROUNDS)

# Each chance starts from a prior, whose weight is a number of imaginary trials. The prior of the first
# position is a guess, and every later position is taken to be like the one before it.
_FIRST_POSITION_PRIOR = 0.7
_FIRST_POSITION_PRIOR_WEIGHT = 1
_PRIOR_WEIGHT = 4
_CHANCE_MARGIN = 1e-3  # keeps a chance away from 0 and 1

_LENGTH_SPREAD = 0.04  # how far, relatively, one length's tokens may be from what all rounds say of it
# An error in one position's chance scales the tokens from there on, which are about a third of them.
_POSITION_ERROR_DIVISOR = 3

# The recent acceptance of first drafts spans about this many trials, or this many rounds if those hold more.
_RECENT_TRIALS = 48
_RECENT_ROUNDS = 16
# The traffic has changed if that is further from the usual than a margin plus some standard errors.
_CHANGE_MARGIN = 0.03
_CHANGE_STANDARD_ERRORS = 3
_TRIAL_VARIANCE_FLOOR = 0.02  # so that a usual acceptance of 0 or 1 still has a standard error


class AcceptanceModel:
    """An estimate of the tokens that one request commits in a round, at each of some proposal lengths.

    A round teaches about each position up to its length, and so about every shorter length too. The *pooled*
    estimate therefore uses all rounds, whatever their length.

    Block drafters break that a little, since a longer block changes its first drafts. So each length's own
    rounds correct the pooled estimate, and outweigh it where there are enough of them.

    A *trial* is one request in one round. All counts of trials decay, so that old traffic is forgotten.
    """

    def __init__(self, lengths: Sequence[int]) -> None:
        self._lengths = np.array(lengths)  # [lengths]
        self._drafts_anything = self._lengths > 0  # [lengths]
        self._column_of = {length: column for column, length in enumerate(lengths)}

        # The trials that reached each position, and those that accepted it.
        self._reached = np.zeros(max(lengths))  # [positions]
        self._accepted = np.zeros(max(lengths))  # [positions]
        # The trials at each length, and the tokens that they committed.
        self._trials = np.zeros(len(lengths))  # [lengths]
        self._committed = np.zeros(len(lengths))  # [lengths]
        # The latest trials, and those that accepted their first draft.
        self._recent_trials = 0.0
        self._recent_accepted = 0.0

    def observe(self, length: int, accepted: Sequence[int], rounds: int = 1) -> None:
        """Learn from `rounds` rounds at one proposal length.

        `accepted` has the number of accepted drafts of each request in each of those rounds.
        """
        self._discount(_DECAY_PER_ROUND**rounds)
        if not length or not accepted:
            return
        trials = len(accepted)
        # Entry n is the number of trials that accepted exactly, or at least, n drafts.
        exactly = np.bincount(accepted, minlength=length + 1)  # [length + 1]
        at_least = exactly[::-1].cumsum()[::-1]  # [length + 1]

        recent_decay = max(1 - trials / _RECENT_TRIALS, (1 - 1 / _RECENT_ROUNDS) ** rounds)
        self._recent_trials = self._recent_trials * recent_decay + trials
        self._recent_accepted = self._recent_accepted * recent_decay + int(at_least[1])
        self._forget_if_traffic_changed()

        self._reached[:length] += at_least[:length]
        self._accepted[:length] += at_least[1 : length + 1]
        column = self._column_of[length]
        self._trials[column] += trials
        self._committed[column] += at_least.sum()  # Entry 0 counts the target's own tokens.

    def forget(self) -> None:
        """Drop all evidence, which was of another drafter."""
        self._discount(0)
        self._recent_trials = 0.0
        self._recent_accepted = 0.0

    def survival(self) -> Floats:
        """Return the share of rounds that accept each position, as [positions]."""
        return np.cumprod(self._chances(), dtype=np.float64)

    def tokens(self) -> tuple[Floats, Floats]:
        """Return the tokens that a request commits in a round, and the relative variance of that estimate.

        Both are [lengths]. A relative variance is a variance over the squared mean. This is a normal
        (Bayesian) update, whose prior is the pooled estimate and whose data are each length's own trials.
        """
        chances = self._chances()  # [positions]
        # Entry n is the probability that a round commits more than n tokens.
        survival = np.cumprod(np.append(1.0, chances))  # [positions + 1]
        pooled = survival.cumsum()[self._lengths]  # [lengths]

        # How much a single trial varies. A count's mean square is the sum of (2n + 1) P(count > n).
        odd_numbers = 2 * np.arange(len(survival)) + 1  # [positions + 1]
        mean_square = (survival * odd_numbers).cumsum()[self._lengths]  # [lengths]
        trial_variance = mean_square / pooled**2 - 1  # [lengths]

        prior_variance = self._pooled_variance(chances)  # [lengths]
        # At length 0 both variances are 0, hence the small term.
        trial_weight = prior_variance / (prior_variance * self._trials + trial_variance + 1e-6)  # [lengths]
        excess_tokens = self._committed - self._trials * pooled  # [lengths]
        tokens = pooled + trial_weight * excess_tokens
        variance = prior_variance * (1 - trial_weight * self._trials)
        return tokens, variance

    def _chances(self) -> Floats:
        """Return the chance of each position, as [positions]."""
        chances = []
        prior = _FIRST_POSITION_PRIOR
        prior_weight = _FIRST_POSITION_PRIOR_WEIGHT
        for reached, accepted in zip(self._reached.tolist(), self._accepted.tolist(), strict=True):
            chance = (accepted + prior_weight * prior) / (reached + prior_weight)
            chances.append(chance)
            prior = chance
            prior_weight = _PRIOR_WEIGHT
        return np.clip(chances, _CHANCE_MARGIN, 1 - _CHANCE_MARGIN)

    def _pooled_variance(self, chances: Floats) -> Floats:
        """Return the relative variance of the pooled estimate of each length's tokens, as [lengths]."""
        # A chance p that was estimated from n trials has a relative variance of (1 - p) / (p n).
        by_position = (1 - chances) / chances / (self._reached + _PRIOR_WEIGHT)  # [positions]
        by_length = np.append(0, np.cumsum(by_position))[self._lengths]  # [lengths]
        variance = _LENGTH_SPREAD**2 + by_length / _POSITION_ERROR_DIVISOR**2
        return np.where(self._drafts_anything, variance, 0)  # Plain decoding commits exactly one token.

    def _forget_if_traffic_changed(self) -> None:
        """If first drafts now fare unlike before, let the whole past count for half of the recent trials."""
        all_trials = float(self._reached[0])
        if all_trials <= self._recent_trials:
            return
        usual_rate = float(self._accepted[0]) / all_trials
        recent_rate = self._recent_accepted / self._recent_trials
        trial_variance = usual_rate * (1 - usual_rate) + _TRIAL_VARIANCE_FLOOR
        standard_error = (trial_variance / self._recent_trials) ** 0.5
        if abs(recent_rate - usual_rate) > _CHANGE_MARGIN + _CHANGE_STANDARD_ERRORS * standard_error:
            self._discount(self._recent_trials / all_trials / 2)

    def _discount(self, factor: float) -> None:
        """Scale all long-term evidence by `factor`."""
        self._reached *= factor
        self._accepted *= factor
        self._trials *= factor
        self._committed *= factor


class DrafterHealth:
    """A detector of a broken drafter, such as one that was trained for another target.

    Hard traffic still gets some drafts accepted. A broken drafter gets next to none, on any request.
    """

    _WINDOW_TRIALS = 200  # about how many proposals the acceptance rate spans
    _BROKEN_BELOW = 0.02
    _MENDED_ABOVE = 0.06
    # A verdict needs this much evidence, from so many requests that one odd request cannot cause it.
    _LEAST_TRIALS = _WINDOW_TRIALS / 3
    _LEAST_REQUESTS = 4

    def __init__(self) -> None:
        self.broken = False
        self._trials = 0.0
        self._accepted = 0.0
        self._requests: set[str] = set()  # the first few since the rate was last healthy

    def observe(self, request: str, any_accepted: bool) -> None:
        """Learn from one proposal for one request, and update `broken`."""
        decay = 1 - 1 / self._WINDOW_TRIALS
        self._trials = self._trials * decay + 1
        self._accepted *= decay
        if any_accepted:
            self._accepted += 1
        if len(self._requests) < self._LEAST_REQUESTS:
            self._requests.add(request)

        rate = self._accepted / self._trials
        if rate > self._MENDED_ABOVE:
            self.broken = False
            self._requests.clear()
        elif rate < self._BROKEN_BELOW and self._has_enough_evidence():
            self.broken = True

    def _has_enough_evidence(self) -> bool:
        return self._trials > self._LEAST_TRIALS and len(self._requests) == self._LEAST_REQUESTS
