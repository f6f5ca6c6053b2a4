"""Find where each request's last tokens occurred before in its own context.

    context   ... A B C D E ... A B C      the match has length 3 and ends at D, so a lookup proposes D E ...

Of the occurrences, the longest counts, and of those the latest. A match is one int32, with its length above
END_BITS and its end below, so that the greatest number is the best match. 0 means none.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

LONGEST_MATCH = 32  # a longer one counts as this long
END_BITS = 25
END_MASK = (1 << END_BITS) - 1
BLOCK = 1024  # the places that one program tries


class Contexts(NamedTuple):
    """The tokens of a step's requests, once it has committed its own. A *slot* is where a request is kept."""

    tokens: Tensor  # int32 [slots, longest context]
    lengths: Tensor  # int32 [slots]; the last round of a request may overshoot the longest context
    prefill_lengths: Tensor  # int32 [slots]
    slots: Tensor  # int64 [requests]
    committed: Tensor  # int32 [requests]: how many tokens the step added, which is 0 within a prefill
    longest: int  # no request is longer, as far as the host knows


def find_matches(contexts: Contexts) -> Tensor:
    """Each request's best match, as int32 [requests]. One that is within its prefill has none."""
    if contexts.slots.is_cpu:
        return find_matches_reference(contexts)
    return find_matches_on_device(contexts)


def find_matches_reference(contexts: Contexts) -> Tensor:
    """`find_matches` in NumPy."""
    all_tokens = contexts.tokens.numpy()
    lengths = contexts.lengths.numpy()
    committed = contexts.committed.tolist()
    matches = np.zeros(len(committed), np.int32)
    steps_back = np.arange(1, LONGEST_MATCH + 1)
    for request, slot in enumerate(contexts.slots.tolist()):
        if not committed[request]:
            continue
        tokens = all_tokens[slot, : lengths[slot]]
        ends = np.flatnonzero(tokens[:-1] == tokens[-1]) + 1  # [candidates]
        if len(ends) == 0:
            continue
        back = steps_back[: len(tokens)]
        places = ends[:, None] - back  # [candidates, match length]
        agrees = (tokens[places] == tokens[-back]) & (places >= 0)
        match_lengths = agrees.cumprod(axis=1).sum(axis=1)  # of each leading run of agreement
        matches[request] = ((match_lengths << END_BITS) | ends).max()
    return torch.from_numpy(matches)


def find_matches_on_device(contexts: Contexts) -> Tensor:
    """`find_matches` in one Triton launch."""
    matches = torch.zeros_like(contexts.committed)
    grid = (len(matches), triton.cdiv(contexts.longest, BLOCK))
    find_kernel[grid](
        contexts.tokens,
        contexts.lengths,
        contexts.slots,
        contexts.committed,
        matches,
        contexts.tokens.shape[1],
        LONGEST_MATCH,
        END_BITS,
        BLOCK,
    )
    return matches


@triton.jit
def find_kernel(
    all_tokens: tl.tensor,  # [slots, CONTEXT]
    lengths: tl.tensor,  # [slots]
    slots: tl.tensor,  # [requests]
    committed: tl.tensor,  # [requests]
    matches: tl.tensor,  # [requests], raised from 0
    CONTEXT: tl.constexpr,
    LONGEST_MATCH: tl.constexpr,
    END_BITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Try one block of places of one request in each program. Most blocks are done after a token or two."""
    request = tl.program_id(0)
    slot = tl.load(slots + request)
    tokens = all_tokens + slot * CONTEXT
    length = tl.minimum(tl.load(lengths + slot), CONTEXT)
    ends = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK) + 1

    is_matching = (ends < length) & (tl.load(committed + request) > 0)
    match_lengths = tl.zeros((BLOCK,), tl.int32)
    back = 1
    while (back <= LONGEST_MATCH) & (tl.max(is_matching.to(tl.int32), 0) > 0):
        is_matching &= ends >= back
        wanted = tl.load(tokens + length - back)  # some end is at least `back - 1`, and less than `length`
        is_matching &= tl.load(tokens + ends - back, mask=is_matching, other=0) == wanted
        match_lengths += is_matching.to(tl.int32)
        back += 1

    best = tl.max(tl.where(match_lengths > 0, (match_lengths << END_BITS) | ends, 0), 0)
    if best > 0:
        tl.atomic_max(matches + request, best, sem="relaxed")
