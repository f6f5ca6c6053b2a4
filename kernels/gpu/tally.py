"""Count how often the drafter and the lookup guess right, whether or not their guesses were verified.

Each round has a guess from both *sources*. Whichever was proposed, the tokens that the round commits show how
far each was right. A position is a *trial* if the guesses before it were right and its token is now known.

Trials are counted by position and by *kind* of round: how long the match was, and whether the drafter's first
draft agreed with it. The drafter's are also counted by its confidence, in *bins*. The counts are integers,
whose sums do not depend on their order, so every rank has the same.
"""

from dataclasses import dataclass

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from foredraft.kernels.gpu.lookup import LONGEST_MATCH, Contexts

EMPTY = -1  # in place of a guess, a bin or a verdict

DRAFTER = 0
LOOKUP = 1
TRIALS = 0
HITS = 1

_LEAST_MATCH_LENGTHS = (0, 1, 2, 3, 4, 6, 8, 12, 20, LONGEST_MATCH)  # of each class of match
# A round's kind is the first kind of its match's class, plus one of these.
DISAGREED = 0
AGREED = 1
UNDRAFTED = 2
_KINDS_PER_CLASS = 3
BINS = 16

_FORGOTTEN_BITS = 3  # forgetting takes an eighth off each count


@dataclass(frozen=True)
class Tally:
    """The counts, and each request's latest guesses. All are int32. `width` is the longest proposal."""

    by_kind: Tensor  # [kinds, sources, trials and hits, width]
    by_bin: Tensor  # [trials and hits, BINS]
    first_kinds: Tensor  # [LONGEST_MATCH + 1]: for each length of match, the first kind of its class
    guesses: Tensor  # [slots, sources, width]
    bins: Tensor  # [slots, width]: of the drafter's guesses
    kinds: Tensor  # [slots]
    sources: Tensor  # [slots]: whose guess was proposed

    @classmethod
    def empty(cls, slots: int, width: int, device: torch.device) -> "Tally":
        """A tally of no trials."""

        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=device)

        classes = np.searchsorted(_LEAST_MATCH_LENGTHS, np.arange(LONGEST_MATCH + 1), side="right") - 1
        return cls(
            by_kind=zeros(len(_LEAST_MATCH_LENGTHS) * _KINDS_PER_CLASS, 2, 2, width),
            by_bin=zeros(2, BINS),
            first_kinds=torch.tensor(classes * _KINDS_PER_CLASS, dtype=torch.int32, device=device),
            guesses=zeros(slots, 2, width) + EMPTY,
            bins=zeros(slots, width),
            kinds=zeros(slots),
            sources=zeros(slots),
        )

    @property
    def width(self) -> int:
        return self.bins.shape[1]

    def fade(self) -> None:
        """Let all earlier trials count for a little less."""
        for counts in (self.by_kind, self.by_bin):
            counts.sub_(counts >> _FORGOTTEN_BITS)

    def clear(self) -> None:
        """Forget every trial."""
        self.by_kind.zero_()
        self.by_bin.zero_()


def grade(tally: Tally, contexts: Contexts) -> Tensor:
    """Count the trials of the guesses that the step has settled, and return int32 [requests, 2].

    That has the source of each request's proposal, and whether the drafter's first draft was right, or EMPTY
    if it made none. A request's first token follows no guess, whatever its slot still holds.
    """
    if contexts.slots.is_cpu:
        return grade_reference(tally, contexts)
    return grade_on_device(tally, contexts)


def grade_reference(tally: Tally, contexts: Contexts) -> Tensor:
    """`grade` in NumPy."""
    slots = contexts.slots.numpy()
    all_tokens = contexts.tokens.numpy()
    committed = contexts.committed.numpy()
    starts = contexts.lengths.numpy()[slots] - committed  # [requests]
    had_guesses = (committed > 0) & (starts > contexts.prefill_lengths.numpy()[slots])  # [requests]

    positions = np.arange(tally.width)
    places = starts[:, None] + positions  # [requests, width]
    is_known = had_guesses[:, None] & (positions < committed[:, None]) & (places < all_tokens.shape[1])
    tokens = all_tokens[slots[:, None], np.where(is_known, places, 0)]  # [requests, width]

    guesses = tally.guesses.numpy()[slots]  # [requests, sources, width]
    is_settled = is_known[:, None] & (guesses != EMPTY)
    is_right = is_settled & (guesses == tokens[:, None])
    right_in_a_row = is_right.cumprod(axis=2).sum(axis=2, keepdims=True)
    is_trial = is_settled & (positions <= right_in_a_row)
    outcomes = np.stack(
        [is_trial, is_trial & is_right], axis=2
    )  # [requests, sources, trials and hits, width]
    np.add.at(tally.by_kind.numpy(), tally.kinds.numpy()[slots], outcomes)

    bins = tally.bins.numpy()[slots]  # [requests, width]
    by_bin = tally.by_bin.numpy()
    for count in (TRIALS, HITS):
        by_bin[count] += np.bincount(bins[outcomes[:, DRAFTER, count] & (bins != EMPTY)], minlength=BINS)

    verdicts = np.empty((len(slots), 2), np.int32)
    verdicts[:, 0] = np.where(had_guesses, tally.sources.numpy()[slots], DRAFTER)
    verdicts[:, 1] = np.where(is_trial[:, DRAFTER, 0], is_right[:, DRAFTER, 0], EMPTY)
    return torch.from_numpy(verdicts)


def grade_on_device(tally: Tally, contexts: Contexts) -> Tensor:
    """`grade` in one Triton launch."""
    requests = len(contexts.slots)
    verdicts = contexts.committed.new_empty(requests, 2)
    grade_kernel[(requests,)](
        contexts.tokens,
        contexts.lengths,
        contexts.prefill_lengths,
        contexts.slots,
        contexts.committed,
        tally.guesses,
        tally.bins,
        tally.kinds,
        tally.sources,
        tally.by_kind,
        tally.by_bin,
        verdicts,
        contexts.tokens.shape[1],
        tally.width,
        BINS,
        triton.next_power_of_2(tally.width),
        num_warps=1,
    )
    return verdicts


_EMPTY = tl.constexpr(EMPTY)
_DRAFTER = tl.constexpr(DRAFTER)


@triton.jit
def grade_kernel(
    all_tokens: tl.tensor,  # [slots, CONTEXT]
    lengths: tl.tensor,  # [slots]
    prefill_lengths: tl.tensor,  # [slots]
    slots: tl.tensor,  # [requests]
    all_committed: tl.tensor,  # [requests]
    all_guesses: tl.tensor,  # [slots, 2, WIDTH]
    all_bins: tl.tensor,  # [slots, WIDTH]
    kinds: tl.tensor,  # [slots]
    sources: tl.tensor,  # [slots]
    by_kind: tl.tensor,  # [kinds, 2, 2, WIDTH], added to
    by_bin: tl.tensor,  # [2, BINS], added to
    verdicts: tl.tensor,  # [requests, 2], written
    CONTEXT: tl.constexpr,
    WIDTH: tl.constexpr,
    BINS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Grade one request in each program."""
    request = tl.program_id(0)
    slot = tl.load(slots + request)
    committed = tl.load(all_committed + request)
    start = tl.load(lengths + slot) - committed
    had_guesses = (committed > 0) & (start > tl.load(prefill_lengths + slot))

    positions = tl.arange(0, BLOCK)
    places = start + positions
    is_known = had_guesses & (positions < committed) & (positions < WIDTH) & (places < CONTEXT)
    tokens = tl.load(all_tokens + slot * CONTEXT + places, mask=is_known, other=0)
    kind = tl.load(kinds + slot)
    tl.store(verdicts + 2 * request, tl.where(had_guesses, tl.load(sources + slot), _DRAFTER))

    for source in tl.static_range(2):
        guesses = tl.load(all_guesses + (2 * slot + source) * WIDTH + positions, mask=is_known, other=_EMPTY)
        is_settled = guesses != _EMPTY
        right_in_a_row = tl.min(tl.where(is_settled & (guesses == tokens), BLOCK, positions), 0)
        is_trial = is_settled & (positions <= right_in_a_row)
        is_hit = positions < right_in_a_row
        trials = by_kind + (2 * kind + source) * 2 * WIDTH + positions
        tl.atomic_add(trials, 1, mask=is_trial, sem="relaxed")
        tl.atomic_add(trials + WIDTH, 1, mask=is_hit, sem="relaxed")

        if source == _DRAFTER:
            bins = tl.load(all_bins + slot * WIDTH + positions, mask=is_trial, other=_EMPTY)
            tl.atomic_add(by_bin + bins, 1, mask=bins != _EMPTY, sem="relaxed")
            tl.atomic_add(by_bin + BINS + bins, 1, mask=(bins != _EMPTY) & is_hit, sem="relaxed")
            has_drafted = tl.max(is_trial.to(tl.int32), 0) > 0
            tl.store(verdicts + 2 * request + 1, tl.where(has_drafted, tl.minimum(right_in_a_row, 1), _EMPTY))
