"""Choose each request's proposal: the drafter's, or the tokens that followed its match.

A position's *chance* is the probability that its guess is right if those before it are. A guess's *worth* is
the number of its tokens that should be accepted, which is the sum of the running products of its chances.
The lookup proposes where its worth is greater.

Chances come from the counts of `tally.py`. Each starts from a prior, which weighs as much as a few trials.
The drafter's confidence refines the chances of its proposal, but has no say in the choice: ranks may round it
differently, and they must all verify the same tokens.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from foredraft.kernels.gpu.lookup import END_BITS, END_MASK, Contexts
from foredraft.kernels.gpu.tally import (
    AGREED,
    BINS,
    DISAGREED,
    DRAFTER,
    EMPTY,
    HITS,
    LOOKUP,
    TRIALS,
    UNDRAFTED,
    Tally,
)

_PRIOR_TRIALS = 4.0
_DRAFTER_PRIOR = 0.75
_EVEN_MATCH = 2.5  # the length of a match whose next token is taken to be right half of the time
_LEAST_GAIN = 0.01  # in worth, for the lookup to propose


class Offer(NamedTuple):
    """What the drafter has made of a step."""

    drafts: Tensor  # int64 [requests, at least `length`]: EMPTY after a short proposal
    length: int  # the later columns hold nothing of this step
    # float32 [at least requests, at least `length`]: from 0 to 1, or negative where it is not known
    confidences: Tensor | None = None


class Rules(NamedTuple):
    """What a step may propose."""

    width: int  # the most tokens in a proposal
    vocabulary: int  # a context may hold other ids, as placeholders for media
    may_copy: bool = True  # if not, matches only tell kinds of round apart
    head_start: float = 0.0  # added to the lookup's worth, for the drafting that it would save


class Merged(NamedTuple):
    """A step's proposals. Each of these is [requests, the tally's width]."""

    tokens: Tensor  # int64, with EMPTY after a short proposal
    chances: Tensor  # float32, with 0 there
    # float32: the running product of the lookup's chances, if at the tally's whole width it would be chosen
    prospects: Tensor


def merge(tally: Tally, contexts: Contexts, matches: Tensor, offer: Offer, rules: Rules) -> Merged:
    """Make the proposals, and leave both guesses in `tally` for the next step to grade."""
    if contexts.slots.is_cpu:
        return merge_reference(tally, contexts, matches, offer, rules)
    return merge_on_device(tally, contexts, matches, offer, rules)


def merge_reference(tally: Tally, contexts: Contexts, matches: Tensor, offer: Offer, rules: Rules) -> Merged:
    """`merge` in NumPy."""
    slots = contexts.slots.numpy()
    requests = len(slots)
    match_lengths = matches.numpy() >> END_BITS  # [requests]
    guesses = np.full((requests, 2, tally.width), EMPTY, np.int32)
    guesses[:, DRAFTER, : offer.length] = offer.drafts.numpy()[:, : offer.length]
    guesses[:, LOOKUP] = _continuations(contexts, matches, tally.width, rules.vocabulary)
    confidences = np.full((requests, tally.width), -1, np.float32)
    if offer.confidences is not None:
        confidences[:, : offer.length] = offer.confidences.numpy()[:requests, : offer.length]

    first_drafts = guesses[:, DRAFTER, 0]
    agreement = np.where(first_drafts == guesses[:, LOOKUP, 0], AGREED, DISAGREED)
    agreement[first_drafts == EMPTY] = UNDRAFTED
    kinds = tally.first_kinds.numpy()[match_lengths] + agreement
    chances = _chances(tally.by_kind.numpy()[kinds], match_lengths) * (guesses != EMPTY)
    survival = chances.cumprod(axis=2)  # [requests, sources, width]

    worth_to_beat = survival[:, DRAFTER].sum(axis=1) - rules.head_start  # [requests]
    worth_to_beat = np.maximum(worth_to_beat, 0) + _LEAST_GAIN
    is_copied = rules.may_copy & (survival[:, LOOKUP, : rules.width].sum(axis=1) > worth_to_beat)
    would_be_copied = rules.may_copy & (survival[:, LOOKUP].sum(axis=1) > worth_to_beat)

    bins, calibrated = calibrate(tally, confidences)
    draft_chances = np.where(bins == EMPTY, chances[:, DRAFTER], calibrated)
    tokens = np.where(is_copied[:, None], guesses[:, LOOKUP], guesses[:, DRAFTER]).astype(np.int64)
    tokens[:, rules.width :] = EMPTY
    tokens[contexts.committed.numpy() == 0] = EMPTY
    chosen_chances = np.where(is_copied[:, None], chances[:, LOOKUP], draft_chances) * (tokens != EMPTY)
    prospects = survival[:, LOOKUP] * would_be_copied[:, None]

    tally.guesses.numpy()[slots] = guesses
    tally.bins.numpy()[slots] = bins
    tally.kinds.numpy()[slots] = kinds
    tally.sources.numpy()[slots] = np.where(is_copied, LOOKUP, DRAFTER)
    return Merged(
        tokens=torch.from_numpy(tokens),
        chances=torch.from_numpy(chosen_chances.astype(np.float32)),
        prospects=torch.from_numpy(prospects.astype(np.float32)),
    )


def calibrate(
    tally: Tally, confidences: NDArray[np.float32]
) -> tuple[NDArray[np.int32], NDArray[np.float64]]:
    """On a CPU: the bin of each confidence, or EMPTY if it is not known, and the bin's chance."""
    is_known = confidences >= 0  # which NaN is not
    known = np.where(is_known, np.minimum(confidences, 1), 0)
    bins = np.minimum(known * BINS, BINS - 1).astype(np.int32)
    trials, hits = tally.by_bin.numpy()[:, bins]
    chances = (hits + _PRIOR_TRIALS * np.sqrt(known)) / (trials + _PRIOR_TRIALS)
    return np.where(is_known, bins, EMPTY), chances


def _continuations(contexts: Contexts, matches: Tensor, width: int, vocabulary: int) -> NDArray[np.int32]:
    """The tokens after each match, [requests, width]. One that reaches the context's end starts over."""
    slots = contexts.slots.numpy()
    all_tokens = contexts.tokens.numpy()
    ends = (matches.numpy() & END_MASK)[:, None]  # [requests, 1]
    lengths = np.minimum(contexts.lengths.numpy()[slots], all_tokens.shape[1])[:, None]  # [requests, 1]
    tokens = all_tokens[slots[:, None], ends + np.arange(width) % np.maximum(lengths - ends, 1)]
    is_token = (ends > 0) & (tokens >= 0) & (tokens < vocabulary)
    return np.where(is_token.cumprod(axis=1), tokens, EMPTY)


def _chances(counts: NDArray[np.int32], match_lengths: NDArray[np.int32]) -> NDArray[np.float64]:
    """From each request's counts, [requests, sources, trials and hits, width], to [requests, sources, width].

    The first position is apart, since the kind says whether the sources agree on it. All later ones together
    are the prior of each. Theirs is hopeful, so that a source which is not chosen for want of trials gets
    some.
    """
    trials = counts[:, :, TRIALS]
    hits = counts[:, :, HITS]
    priors = np.full((len(counts), 2), _DRAFTER_PRIOR)
    priors[:, LOOKUP] = match_lengths / (match_lengths + _EVEN_MATCH)
    first = (hits[:, :, 0] + _PRIOR_TRIALS * priors) / (trials[:, :, 0] + _PRIOR_TRIALS)
    later_prior = np.maximum(first, priors)
    later_hits = hits[:, :, 1:].sum(axis=2)
    later = (later_hits + _PRIOR_TRIALS * later_prior) / (trials[:, :, 1:].sum(axis=2) + _PRIOR_TRIALS)
    chances: NDArray[np.float64] = (hits + _PRIOR_TRIALS * later[:, :, None]) / (trials + _PRIOR_TRIALS)
    chances[:, :, 0] = first
    return chances


def merge_on_device(tally: Tally, contexts: Contexts, matches: Tensor, offer: Offer, rules: Rules) -> Merged:
    """`merge` in one Triton launch."""
    shape = (len(matches), tally.width)
    merged = Merged(
        tokens=matches.new_empty(shape, dtype=torch.int64),
        chances=matches.new_empty(shape, dtype=torch.float32),
        prospects=matches.new_empty(shape, dtype=torch.float32),
    )
    merge_kernel[(len(matches),)](
        contexts.tokens,
        contexts.lengths,
        contexts.slots,
        contexts.committed,
        matches,
        offer.drafts,
        offer.confidences,
        tally.by_kind,
        tally.by_bin,
        tally.first_kinds,
        tally.guesses,
        tally.bins,
        tally.kinds,
        tally.sources,
        *merged,
        offer.drafts.stride(0),
        0 if offer.confidences is None else offer.confidences.stride(0),
        offer.length,
        rules.width,
        float(rules.head_start),
        rules.vocabulary,
        rules.may_copy,
        contexts.tokens.shape[1],
        tally.width,
        triton.next_power_of_2(tally.width),
        num_warps=1,
    )
    return merged


# A kernel can read no other globals than these.
_C_END_BITS = tl.constexpr(END_BITS)
_C_END_MASK = tl.constexpr(END_MASK)
_C_EMPTY = tl.constexpr(EMPTY)
_C_DRAFTER = tl.constexpr(DRAFTER)
_C_LOOKUP = tl.constexpr(LOOKUP)
_C_AGREED = tl.constexpr(AGREED)
_C_DISAGREED = tl.constexpr(DISAGREED)
_C_UNDRAFTED = tl.constexpr(UNDRAFTED)
_C_BINS = tl.constexpr(BINS)
_C_PRIOR_TRIALS = tl.constexpr(_PRIOR_TRIALS)
_C_DRAFTER_PRIOR = tl.constexpr(_DRAFTER_PRIOR)
_C_EVEN_MATCH = tl.constexpr(_EVEN_MATCH)
_C_LEAST_GAIN = tl.constexpr(_LEAST_GAIN)


@triton.jit
def _chances_of_source(
    counts: tl.tensor, prior: tl.tensor, positions: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """`_chances` of one request and one source, whose `counts` are [trials and hits, WIDTH]."""
    trials = tl.load(counts + positions, mask=positions < WIDTH, other=0).to(tl.float32)
    hits = tl.load(counts + WIDTH + positions, mask=positions < WIDTH, other=0).to(tl.float32)
    first = (tl.load(counts + WIDTH) + _C_PRIOR_TRIALS * prior) / (tl.load(counts) + _C_PRIOR_TRIALS)
    later_hits = tl.sum(tl.where(positions > 0, hits, 0.0), 0)
    later_trials = tl.sum(tl.where(positions > 0, trials, 0.0), 0)
    later = (later_hits + _C_PRIOR_TRIALS * tl.maximum(first, prior)) / (later_trials + _C_PRIOR_TRIALS)
    return tl.where(positions > 0, (hits + _C_PRIOR_TRIALS * later) / (trials + _C_PRIOR_TRIALS), first)


# These change from step to step, and Triton would compile again for each that is 1 or a multiple of 16.
@triton.jit(do_not_specialize=["drafts_stride", "confidences_stride", "draft_length", "width"])
def merge_kernel(
    all_tokens: tl.tensor,  # [slots, CONTEXT]
    lengths: tl.tensor,  # [slots]
    slots: tl.tensor,  # [requests]
    committed: tl.tensor,  # [requests]
    matches: tl.tensor,  # [requests]
    all_drafts: tl.tensor,  # [requests, at least draft_length]
    all_confidences: tl.tensor,  # the same, or None
    by_kind: tl.tensor,  # [kinds, 2, 2, WIDTH]
    by_bin: tl.tensor,  # [2, BINS]
    first_kinds: tl.tensor,  # [LONGEST_MATCH + 1]
    out_guesses: tl.tensor,  # [slots, 2, WIDTH]
    out_bins: tl.tensor,  # [slots, WIDTH]
    out_kinds: tl.tensor,  # [slots]
    out_sources: tl.tensor,  # [slots]
    out_tokens: tl.tensor,  # [requests, WIDTH]
    out_chances: tl.tensor,  # [requests, WIDTH]
    out_prospects: tl.tensor,  # [requests, WIDTH]
    drafts_stride: int,
    confidences_stride: int,
    draft_length: int,
    width: int,
    head_start: float,
    VOCABULARY: tl.constexpr,
    MAY_COPY: tl.constexpr,
    CONTEXT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Merge one request in each program."""
    request = tl.program_id(0)
    slot = tl.load(slots + request)
    positions = tl.arange(0, BLOCK)
    in_row = positions < WIDTH
    is_drafted = positions < draft_length
    drafts = tl.load(all_drafts + request * drafts_stride + positions, mask=is_drafted, other=_C_EMPTY)
    drafts = drafts.to(tl.int32)

    match = tl.load(matches + request)
    match_length = match >> _C_END_BITS
    end = match & _C_END_MASK
    period = tl.maximum(tl.minimum(tl.load(lengths + slot), CONTEXT) - end, 1)
    places = slot * CONTEXT + end + positions % period
    copies = tl.load(all_tokens + places, mask=in_row & (end > 0), other=_C_EMPTY)
    copy_length = tl.min(tl.where((copies >= 0) & (copies < VOCABULARY), BLOCK, positions), 0)
    copies = tl.where(positions < copy_length, copies, _C_EMPTY)

    first_draft = tl.sum(tl.where(positions == 0, drafts, 0), 0)
    first_copy = tl.sum(tl.where(positions == 0, copies, 0), 0)
    agreement = tl.where(first_draft == first_copy, _C_AGREED, _C_DISAGREED)
    kind = tl.load(first_kinds + match_length) + tl.where(first_draft == _C_EMPTY, _C_UNDRAFTED, agreement)
    counts = by_kind + kind * 4 * WIDTH
    copy_prior = match_length / (match_length + _C_EVEN_MATCH)
    draft_chances = _chances_of_source(counts + _C_DRAFTER * 2 * WIDTH, _C_DRAFTER_PRIOR, positions, WIDTH)
    copy_chances = _chances_of_source(counts + _C_LOOKUP * 2 * WIDTH, copy_prior, positions, WIDTH)
    draft_survival = tl.cumprod(tl.where(drafts != _C_EMPTY, draft_chances, 0.0), 0)
    copy_survival = tl.cumprod(tl.where(copies != _C_EMPTY, copy_chances, 0.0), 0)
    if not MAY_COPY:
        copy_survival *= 0.0

    worth_to_beat = tl.maximum(tl.sum(draft_survival, 0) - head_start, 0.0) + _C_LEAST_GAIN
    is_copied = tl.sum(tl.where(positions < width, copy_survival, 0.0), 0) > worth_to_beat
    would_be_copied = tl.sum(copy_survival, 0) > worth_to_beat

    bins = tl.full((BLOCK,), _C_EMPTY, tl.int32)
    if all_confidences is not None:
        places = request * confidences_stride + positions
        confidences = tl.load(all_confidences + places, mask=is_drafted, other=-1.0)
        is_known = confidences >= 0  # which NaN is not
        known = tl.where(is_known, tl.minimum(confidences, 1.0), 0.0)
        known_bins = tl.minimum(known * _C_BINS, _C_BINS - 1).to(tl.int32)
        hits = tl.load(by_bin + _C_BINS + known_bins) + _C_PRIOR_TRIALS * tl.sqrt(known)
        draft_chances = tl.where(
            is_known, hits / (tl.load(by_bin + known_bins) + _C_PRIOR_TRIALS), draft_chances
        )
        bins = tl.where(is_known, known_bins, _C_EMPTY)

    is_proposed = (positions < width) & (tl.load(committed + request) > 0)
    tokens = tl.where(is_proposed, tl.where(is_copied, copies, drafts), _C_EMPTY)
    chances = tl.where(tokens != _C_EMPTY, tl.where(is_copied, copy_chances, draft_chances), 0.0)
    row = request * WIDTH + positions
    tl.store(out_tokens + row, tokens, mask=in_row)
    tl.store(out_chances + row, chances, mask=in_row)
    tl.store(out_prospects + row, tl.where(would_be_copied, copy_survival, 0.0), mask=in_row)

    tl.store(out_guesses + (2 * slot + _C_DRAFTER) * WIDTH + positions, drafts, mask=in_row)
    tl.store(out_guesses + (2 * slot + _C_LOOKUP) * WIDTH + positions, copies, mask=in_row)
    tl.store(out_bins + slot * WIDTH + positions, bins, mask=in_row)
    tl.store(out_kinds + slot, kind)
    tl.store(out_sources + slot, tl.where(is_copied, _C_LOOKUP, _C_DRAFTER))
