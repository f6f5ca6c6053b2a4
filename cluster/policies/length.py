"""Choose the proposal length that commits the most tokens a second, for each batch size."""

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from foredraft.cluster.policies.acceptance import AcceptanceModel, Floats
from foredraft.cluster.policies.costs import FirstGuess, RoundCost, guess_for_gpu

_LADDER = (*range(8), 11, 15)  # each costs a GPU a set of graphs, and long ones differ little
_PROBE_SHARE = 0.005  # of all time, that trying other lengths may lose
_FIRST_CREDIT, _MOST_CREDIT = 3.0, 4.0  # in rounds
_PROBE_ROUNDS = 2
_LAUNCH_BOUND_ROWS = 256  # in a step of more rows, the arithmetic hides the launches that a graph would save
_OPTIMISM = 2  # standard deviations
_WORTH_A_CHANGE, _WORTH_HASTE, _DWELL_ROUNDS = 1.01, 1.1, 32


def ladder(longest: int) -> tuple[int, ...]:
    """The lengths among which `auto` chooses."""
    return (*(length for length in _LADDER if length < longest), longest)


@dataclass(frozen=True)
class Decision:
    length: int
    reason: str


def best_column(rates: Floats, current: int, rounds_held: int) -> int:
    """Stay unless another length is clearly faster. The sooner after a change, the clearer it must be."""
    best = int(rates.argmax())
    needed = _WORTH_A_CHANGE if rounds_held >= _DWELL_ROUNDS else _WORTH_HASTE
    return best if rates[best] > needed * rates[current] else current


def probe_column(rates: Floats, variance: Floats, current: int, credit: float) -> int | None:
    """The length that might yet be the best, or the likeliest one if unspent credit would go to waste."""
    hope = rates * np.exp(_OPTIMISM * np.sqrt(variance))
    hope[current] = 0
    best = int(hope.argmax())
    price = _PROBE_ROUNDS * (1 - rates[best] / rates[current])
    promising = hope[best] > _WORTH_A_CHANGE * rates[current]
    return best if hope[best] and (credit >= _MOST_CREDIT or (promising and credit > max(price, 0))) else None


class LengthController:
    """Call `observe` after each round. `plan[batch]` is then the length to propose.

    `graph_batches` gives, for each length, the largest batch that has a captured graph. Past that, a length
    is still used where the step is large enough to do without one. With `fixed`, it only learns, and keeps to
    that length until `suspended`.
    """

    def __init__(
        self,
        lengths: Sequence[int],
        max_batch: int,
        graph_batches: Mapping[int, int] | None = None,
        fixed: int | None = None,
        guess: FirstGuess = guess_for_gpu,
    ) -> None:
        self.lengths, self.max_batch, self.fixed = tuple(lengths), max_batch, fixed
        self.acceptance, self.cost = AcceptanceModel(lengths), RoundCost(lengths, max_batch, guess)
        self.suspended = False  # the drafter is broken: propose nothing but probes
        self.rounds = self.changes = self.probe_rounds = 0
        limits = np.array([(graph_batches or {}).get(length, 0) for length in lengths])
        steps = {round(2 ** (half / 2)) for half in range(32)} | {*limits.tolist(), max_batch}
        self.tiers = sorted(batch for batch in steps if 0 < batch <= max_batch)  # the top of each
        batches = np.array(self.tiers)[:, None]
        captured = batches <= limits
        needs_no_graph = batches * (np.array(lengths) + 1) > _LAUNCH_BOUND_ROWS
        self._allowed = captured | needs_no_graph | ~captured.any(1, keepdims=True)
        self._batch, self._credit, self._probe = 1, _FIRST_CREDIT, (0, 0)  # (column, rounds left)
        self._rates = self._estimate()[0]
        self._columns, self._changed_at = self._rates.argmax(1).tolist(), [-_DWELL_ROUNDS] * len(self.tiers)
        self.plan = b""
        self._replan()

    def observe(
        self, batch: int, length: int, accepted: Sequence[int], seconds: float | None, rounds: int = 1
    ) -> None:
        """`seconds` is None for a round whose time says nothing, as one that carried a prefill."""
        self.rounds, self._batch = self.rounds + rounds, min(batch, self.max_batch)
        self.acceptance.observe(length, accepted, rounds)
        if seconds:
            self.cost.observe(batch, length, seconds)
        tier, column = self._tier(self._batch), self.lengths.index(length)
        self._credit = min(self._credit + _PROBE_SHARE, _MOST_CREDIT)
        probed, left = self._probe
        if column == probed != self._columns[tier]:
            rates = self._rates[tier]
            self._credit -= max(1 - rates[column] / rates[self._columns[tier]], 0.02)
            self.probe_rounds, self._probe = self.probe_rounds + 1, (probed, max(left - 1, 0))
        if self.rounds < 256 or left or not self.rounds % 8:
            self._replan()

    def chosen(self) -> list[int]:
        """For each tier, the column of its length, whatever is being probed."""
        return list(self._columns)

    def decision(self) -> Decision:
        """For the latest batch size."""
        tier = self._tier(self._batch)
        column, rates = self._columns[tier], self._rates[tier]
        length, where = self.lengths[column], f"at batch {self._batch}"
        if self.suspended:
            return Decision(length, "the drafter is broken")
        if self.fixed is not None:
            return Decision(length, "set by the configuration")
        if not self.cost.rounds:
            return Decision(length, "a first guess: no round has been timed")
        if not length:
            best = 1 + int(rates[1:].argmax())
            if not rates[best]:
                return Decision(0, f"no other length has a captured graph {where}")
            return Decision(
                0,
                f"{where}, the best proposal ({self.lengths[best]}) would give {rates[best] / rates[0]:.2f}x",
            )
        tokens, seconds = self.acceptance.tokens()[0], self.cost.seconds([self._batch])[0]
        gain = tokens[column] * seconds[0] / seconds[column]
        return Decision(
            length,
            f"{where}, {tokens[column]:.2f} tokens in {1e3 * seconds[column]:.1f} ms is an estimated "
            f"{gain:.2f}x plain decoding",
        )

    def _tier(self, batch: int) -> int:
        return bisect.bisect_left(self.tiers, batch)

    def _estimate(self) -> tuple[Floats, Floats]:
        """A request's tokens a second [tiers, lengths], 0 where not allowed, and the tokens' variance."""
        tokens, variance = self.acceptance.tokens()
        return tokens / self.cost.seconds(self.tiers) * self._allowed, variance

    def _replan(self) -> None:
        self._rates, variance = self._estimate()
        tier, pinned = self._tier(self._batch), 0 if self.suspended else self.fixed
        for index, current in enumerate(self._columns):
            if pinned is not None:
                self._columns[index] = self.lengths.index(pinned)
            elif (
                best := best_column(self._rates[index], current, self.rounds - self._changed_at[index])
            ) != current:
                self._columns[index], self._changed_at[index] = best, self.rounds
                self.changes += index == tier
        current, (probed, left) = self._columns[tier], self._probe
        if self.fixed is not None and not self.suspended:
            self._probe = (current, 0)
        elif not left or probed == current or not self._allowed[tier, probed]:
            variance = variance + variance[current] + self.cost.variance_against(self._batch, current)
            column = probe_column(self._rates[tier], variance, current, self._credit)
            self._probe = (probed, 0) if column is None else (column, _PROBE_ROUNDS)
        probed, left = self._probe
        plan = bytearray(1)
        for index, (top, column) in enumerate(zip(self.tiers, self._columns, strict=True)):
            probing = left and self._allowed[index, probed] and abs(index - tier) <= 2
            plan += bytes([self.lengths[probed if probing else column]]) * (top + 1 - len(plan))
        self.plan = bytes(plan)
