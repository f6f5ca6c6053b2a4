"""Choose the proposal length that commits the most tokens a second, for each batch size.

A length's *rate* is the tokens that a request commits in a round over the time of that round
(`rounds.py`). Batch sizes are grouped into *tiers*, and each tier uses the length with the best rate. In
arrays, a length is known by its *column*, which is its index among the lengths to choose from.

Only the length in use gets measured, so the controller sometimes *probes* another for a few rounds. It pays
for the time that this loses from a *credit*, which is counted in rounds and grows a little with each round.
The chosen length has a turn between probes, since the doubt may be about that length and not the probed one.

Plain decoding is what every length must beat, and other lengths say little of its time. So it is probed soon
after the batch size first reaches each doubling, whatever the credit, and then again every so often.
"""

import bisect
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from foredraft.cluster.policies.acceptance import Floats
from foredraft.cluster.policies.costs import FirstGuess, guess_for_gpu
from foredraft.cluster.policies.rounds import Drafting, RoundModel, RoundParts
from foredraft.cluster.policies.speedup import Speedup
from foredraft.cluster.policies.tiers import allowed_lengths, make_tiers
from foredraft.cluster.policies.trimming import doubling_of

# A tier changes its length for this gain in rate, or for a larger one soon after its last change.
_GAIN_TO_CHANGE = 1.01
_GAIN_TO_CHANGE_SOON = 1.1
_SOON_ROUNDS = 32
_TRIAL_ROUNDS = 16

_CREDIT_PER_ROUND = 0.005  # and so the share of all time that probes may lose
_FIRST_CREDIT = 3.0
_MOST_CREDIT = 4.0
_LEAST_PROBE_PRICE = 0.02  # of one round, even at a length that seems to lose nothing
_DEAREST_CATCHING_UP = 2.0  # of one step, in rounds. Any more is a stall.
_PROBE_ROUNDS = 2
_PROBE_TIERS = 2  # A probe covers this many tiers on either side, since the batch size moves meanwhile.
_OPTIMISM = 2  # the standard deviations by which a length may be better than its estimate

# In rounds at one doubling of the batch size: when plain decoding is first timed there, and how often then.
_FIRST_PLAIN_PROBE = 3
_FIRST_PLAIN_PROBE_IF_FIXED = 256
_PLAIN_PROBE_PERIOD = 512
_PLAIN_PROBE_RETRY = 64  # until one has been timed, since a step with a prefill says nothing

# The plan is made anew after every round at first, at each doubling, and then after every few.
_WARM_UP_ROUNDS = 256
_REPLAN_ROUNDS = 8


@dataclass(frozen=True)
class Decision:
    """A proposal length, with the reason for it as `foredraft status` shows it."""

    length: int
    reason: str


def best_column(rates: Floats, current: int, rounds_held: int) -> int:
    """Return the column to use, given each one's rate. It is `current` unless another is clearly faster.

    Soon after a change, the gain must be clearer still.
    """
    fastest = int(rates.argmax())
    needed_gain = _GAIN_TO_CHANGE if rounds_held >= _SOON_ROUNDS else _GAIN_TO_CHANGE_SOON
    if rates[fastest] > needed_gain * rates[current]:
        return fastest
    return current


def probe_column(rates: Floats, variance: Floats, current: int, credit: float) -> int | None:
    """Return the column to probe next, or None if none is worth its price.

    The candidate is the column whose rate has the highest upper confidence bound, given the `variance` of
    each log rate. It is probed if it might beat `current`, or if unspent credit would go to waste.
    """
    upper_bounds = rates * np.exp(_OPTIMISM * np.sqrt(variance))  # [lengths]
    upper_bounds[current] = 0
    candidate = int(upper_bounds.argmax())
    if upper_bounds[candidate] == 0:  # No other length is allowed.
        return None
    if credit >= _MOST_CREDIT:
        return candidate
    might_win = upper_bounds[candidate] > _GAIN_TO_CHANGE * rates[current]
    price = _PROBE_ROUNDS * (1 - rates[candidate] / rates[current])
    if might_win and credit > max(price, 0):
        return candidate
    return None


class LengthController:
    """The policy that chooses one replica's proposal lengths.

    Call `observe` after each round. `plan[batch]` is then the length to propose at that batch size.

    `graph_batches` gives, for each length, the largest batch that has a captured graph. Past that, a length
    is still used where the step is large enough to do without one. With `fixed`, the controller keeps to that
    length, but for timing plain decoding and unless it is `suspended`.
    """

    def __init__(
        self,
        lengths: Sequence[int],
        max_batch: int,
        graph_batches: Mapping[int, int] | None = None,
        fixed: int | None = None,
        guess: FirstGuess = guess_for_gpu,
        drafting: Drafting | None = None,
    ) -> None:
        drafting = drafting or Drafting()
        self.lengths = tuple(lengths)
        self.max_batch = max_batch
        self.fixed = fixed
        self.suspended = False  # Set this while the drafter is broken, to propose nothing but probes.
        self._has_drafter = True
        self.gain_by_reshaping = 1.0  # Set this to what making room for lookups gains, which a probe loses.
        self.model = RoundModel(lengths, max_batch, guess, drafting)
        self.acceptance = self.model.acceptance
        self.cost = self.model.verifying
        self.speedup = Speedup()
        self._looks_up = drafting.looks_up

        self.rounds = 0
        self.probe_rounds = 0
        self.changes = 0  # of the length, in the tier that was in use at the time

        graph_batches = graph_batches or {}
        widths = self.model.widths
        graph_limits = [graph_batches.get(width, 0) for width in widths]
        self.tiers = make_tiers(max_batch, graph_limits)  # the largest batch size of each
        self._allowed_widths = allowed_lengths(self.tiers, widths, graph_limits)  # [tiers, widths]
        self._width_columns = [widths.index(length) for length in lengths]
        self._allowed = self._allowed_widths[:, self._width_columns]  # [tiers, lengths]

        self.batch = 1  # of the latest round
        self._credit = _FIRST_CREDIT
        self._probed_column = 0
        self._probe_rounds_left = 0
        self._rounds_since_probe = _PROBE_ROUNDS

        self._times_plain = drafting.may_vary and self.lengths[0] == 0
        self._first_plain_probe = _FIRST_PLAIN_PROBE if fixed is None else _FIRST_PLAIN_PROBE_IF_FIXED
        self._rounds_by_doubling: Counter[int] = Counter()
        self._plain_probed_at: dict[int, int] = {}  # by doubling, in its own count of rounds

        self._estimate_rates()
        self._columns: list[int] = self._rates.argmax(axis=1).tolist()  # each tier's choice
        self._changed_at = [-_SOON_ROUNDS] * len(self.tiers)  # the round of each tier's last change
        self.plan = b""
        self.plans = 0  # how many it has made
        self._replan()

    def observe(
        self,
        batch: int,
        length: int,
        accepted: Sequence[int],
        seconds: float | None,
        rounds: int = 1,
        parts: RoundParts | None = None,
    ) -> None:
        """Learn from a round, and bring `plan` up to date if that is due.

        `accepted` has the number of accepted drafts of each of the drafter's proposals. `seconds` is None for
        a round whose time says nothing, such as one that carried a prefill. A simulator may report several
        like `rounds` at once.
        """
        self.rounds += rounds
        self._rounds_since_probe += rounds
        self.batch = min(batch, self.max_batch)
        doubling = doubling_of(self.batch)
        self._rounds_by_doubling[doubling] += rounds
        if seconds:
            self.model.observe_time(batch, length, seconds, parts)
            self._compare_speed(length, accepted, seconds, parts)

        was_probing = self.is_probing
        if length in self.lengths:  # lookups may have had the drafter stop short of any
            self.model.observe_acceptance(batch, length, accepted, rounds, parts)
            self._update_credit(None if self._is_for_lookups(length, parts) else self.lengths.index(length))
        is_new = self._rounds_by_doubling[doubling] < _WARM_UP_ROUNDS
        if was_probing or is_new or self.rounds % _REPLAN_ROUNDS == 0:
            self._replan()

    def change_drafter(self, has_drafter: bool) -> None:
        """Start afresh with another drafter's weights. While there are none, nothing is even probed."""
        self._has_drafter = has_drafter
        self.suspended = False
        self.acceptance.forget()
        self._credit = _FIRST_CREDIT
        self._probe_rounds_left = 0
        self._changed_at = [self.rounds - _SOON_ROUNDS] * len(self.tiers)
        self._estimate_rates()
        self._columns = self._rates.argmax(axis=1).tolist()
        self._replan()

    def observe_catching_up(self, seconds: float) -> None:
        """Count the time in which an idle drafter read what it had skipped. A probe that woke it pays."""
        tier = self.current_tier()
        chosen = self._columns[tier]
        if self.is_probing and self.lengths[chosen] == 0 and self.cost.rounds:
            self._credit -= min(seconds / self._seconds[tier, chosen], _DEAREST_CATCHING_UP)

    @property
    def is_probing(self) -> bool:
        """Whether the plan tries another length than the chosen one, near the latest batch size."""
        return self._probe_rounds_left > 0

    def lookup_gains(self) -> Floats:
        """Return how many times as fast each tier has lately been as the drafter alone would have made it."""
        return np.array([self.speedup.by_lookup(batch) if self._looks_up else 1.0 for batch in self.tiers])

    def allowed_widths(self) -> list[int]:
        """Return the widths that a step may have at the latest batch size."""
        is_allowed = self._allowed_widths[self.current_tier()]
        return [width for width, allowed in zip(self.model.widths, is_allowed, strict=True) if allowed]

    def chosen(self) -> list[int]:
        """Return the column of each tier's length, whatever is being probed."""
        return list(self._columns)

    def decision(self) -> Decision:
        """Return the length for the latest batch size, with the reason for it."""
        tier = self.current_tier()
        column = self._columns[tier]
        length = self.lengths[column]
        if not self._has_drafter:
            reason = "no drafter has been learnt yet"
        elif self.suspended:
            reason = "the drafter is broken"
        elif self.fixed is not None:
            reason = "set by the configuration"
        elif not self.cost.rounds:
            reason = "a first guess: no round has been timed"
        elif length == 0:
            reason = self._reason_not_to_draft(tier)
        else:
            reason = self._reason_to_draft(column)
        return Decision(length, reason)

    def _reason_not_to_draft(self, tier: int) -> str:
        rates = self._rates[tier]  # [lengths], of which the first is plain decoding
        runner_up = 1 + int(rates[1:].argmax())
        if rates[runner_up] == 0:
            return f"no other length has a captured graph at batch {self.batch}"
        gain = rates[runner_up] / rates[0]
        return f"at batch {self.batch}, the best proposal ({self.lengths[runner_up]}) would give {gain:.2f}x"

    def _reason_to_draft(self, column: int) -> str:
        estimate = self.model.estimate([self.batch])
        tokens = estimate.tokens[0, column]
        seconds = estimate.seconds[0, column]
        gain = tokens * estimate.verifying[0, 0] / seconds  # the first length is plain decoding
        return (
            f"at batch {self.batch}, {tokens:.2f} tokens in {1e3 * seconds:.1f} ms is an "
            f"estimated {gain:.2f}x plain decoding"
        )

    def current_tier(self) -> int:
        """Return the tier of the latest batch size."""
        return bisect.bisect_left(self.tiers, self.batch)

    def _estimate_rates(self) -> None:
        """Note a round's time and a request's tokens a second, which is 0 where a length is not allowed."""
        estimate = self.model.estimate(self.tiers)
        self._seconds = estimate.seconds  # [tiers, lengths]
        self._rates = np.where(self._allowed, estimate.tokens / estimate.seconds, 0)  # [tiers, lengths]

    def _compare_speed(
        self, length: int, accepted: Sequence[int], seconds: float, parts: RoundParts | None
    ) -> None:
        """Tell `speedup` of a timed round."""
        if parts is None:
            width = float(length)
            tokens = 1 + sum(accepted) / max(len(accepted), 1)
        else:
            width = parts.width
            tokens = parts.committed
        if width == 0:
            self.speedup.observe_plain_step(self.batch)
        estimate = self.model.estimate([self.batch])
        column = self._columns[self.current_tier()]
        self.speedup.observe(
            self.batch,
            seconds,
            plain_seconds=tokens * estimate.verifying[0, 0],
            seconds_without_lookup=tokens * estimate.seconds[0, column] / estimate.tokens[0, column],
        )

    def _is_for_lookups(self, length: int, parts: RoundParts | None) -> bool:
        """Return whether a round made room for lookups, and so was no probe of the drafter's `length`."""
        is_widened = parts is not None and parts.width > length
        return is_widened and (length == 0 or self.gain_by_reshaping > 1)

    def _update_credit(self, column: int | None) -> None:
        """Earn a round's credit. If the round at this column was a probe, pay for the time that it lost."""
        self._credit = min(self._credit + _CREDIT_PER_ROUND, _MOST_CREDIT)
        tier = self.current_tier()
        chosen = self._columns[tier]
        if column is None or column != self._probed_column or column == chosen:
            return
        rates = self._rates[tier]
        usual_rate = self.gain_by_reshaping * rates[chosen]
        share_lost = 1 - rates[column] / usual_rate if usual_rate else 0
        rounds_taken = self._seconds[tier, column] / self._seconds[tier, chosen]
        self._credit -= max(share_lost * rounds_taken, _LEAST_PROBE_PRICE)
        self.probe_rounds += 1
        self._rounds_since_probe = 0
        self._probe_rounds_left = max(self._probe_rounds_left - 1, 0)

    def _replan(self) -> None:
        self._estimate_rates()
        current_tier = self.current_tier()
        self._choose_columns(current_tier)
        self._choose_probe(current_tier)
        self.plan = self._make_plan(current_tier)
        self.plans += 1

    def _choose_columns(self, current_tier: int) -> None:
        """Give each tier its best length, or the one that is forced on all."""
        forced_length = 0 if self.suspended or not self._has_drafter else self.fixed
        if forced_length is not None:
            self._columns = [self.lengths.index(forced_length)] * len(self.tiers)
            return
        for tier, column in enumerate(self._columns):
            rounds_held = self.rounds - self._changed_at[tier]
            best = best_column(self._rates[tier], column, rounds_held)
            if best == column or (best == 0 and self._is_on_trial(tier)):
                continue
            self._columns[tier] = best
            self._changed_at[tier] = self.rounds
            if tier == current_tier:
                self.changes += 1

    def _is_on_trial(self, tier: int) -> bool:
        """Return whether trimmed drafting has had too few rounds near this tier to be given up.

        Its prices take some rounds to settle, and meanwhile it loses little, since it trims itself.
        """
        return (
            self.model.is_trimmed
            and 0 < self._rounds_by_doubling[doubling_of(self.tiers[tier])] < _TRIAL_ROUNDS
        )

    def _choose_probe(self, tier: int) -> None:
        """Let a running probe go on while it makes sense, and otherwise start one if any is worth it."""
        chosen = self._columns[tier]
        is_running = self.is_probing and self._probed_column != chosen
        if is_running and self._allowed[tier, self._probed_column]:
            return

        column: int | None = None
        may_choose = self._has_drafter and (self.fixed is None or self.suspended)
        if self._take_plain_probe(tier):
            column = 0
        elif may_choose and self._rounds_since_probe >= _PROBE_ROUNDS:
            column = probe_column(self._rates[tier], self._rate_variance(chosen), chosen, self._credit)
        if column is None:
            self._probe_rounds_left = 0
        else:
            self._probed_column = column
            self._probe_rounds_left = _PROBE_ROUNDS

    def _take_plain_probe(self, tier: int) -> bool:
        """Return whether plain decoding is to be timed now, and if so note that it was."""
        doubling = doubling_of(self.batch)
        rounds = self._rounds_by_doubling[doubling]
        if not self._times_plain or self._columns[tier] == 0 or not self._allowed[tier, 0]:
            return False
        latest = self._plain_probed_at.get(doubling)
        if latest is None:
            due = self._first_plain_probe
        elif self.speedup.has_timed_plainly(self.batch):
            due = latest + _PLAIN_PROBE_PERIOD
        else:
            due = latest + _PLAIN_PROBE_RETRY
        if rounds < due:
            return False
        self._plain_probed_at[doubling] = rounds
        return True

    def _rate_variance(self, chosen: int) -> Floats:
        """Return how uncertain each length's rate is beside the chosen one's, as [lengths].

        That is by the tokens of both, and by the ratio of their costs.
        """
        _, token_variance = self.acceptance.tokens()
        cost_variance = self.cost.variance_against(self.batch, self._width_columns[chosen])  # [widths]
        variance: Floats = token_variance + token_variance[chosen] + cost_variance[self._width_columns]
        return variance

    def _make_plan(self, current_tier: int) -> bytes:
        """Return the length for each batch size from 0 to `max_batch`, one byte each."""
        plan = bytearray(1)  # An empty batch proposes nothing.
        for tier, largest_batch in enumerate(self.tiers):
            column = self._columns[tier]
            is_near_probe = self.is_probing and abs(tier - current_tier) <= _PROBE_TIERS
            if is_near_probe and self._allowed[tier, self._probed_column]:
                column = self._probed_column
            batches_in_tier = largest_batch + 1 - len(plan)
            plan += bytes([self.lengths[column]]) * batches_in_tier
        return bytes(plan)
