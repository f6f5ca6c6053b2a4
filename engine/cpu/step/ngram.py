"""The `ngram` method: propose what followed the sequence's own ending when it last occurred.

vLLM scans in one kernel and drafts in a second. The first leaves each request's best match in a row of
scratch memory, packed as one integer that is greater for a longer match, and then for a later one.
"""

import numpy as np

from foredraft.engine.cpu.step.registry import RUNNER, Grid, Ints, replaces_kernel

_SPECULATOR = f"{RUNNER}.spec_decode.ngram.speculator"


def longest_match(tokens: Ints, max_length: int) -> tuple[int, int]:
    """The length and the end of the longest earlier occurrence of the sequence's ending, or two zeros.

    Of equally long occurrences, it takes the latest.
    """
    best = (0, 0)
    ends = np.arange(1, len(tokens))  # of the occurrences that match so far
    for length in range(1, min(max_length, len(tokens)) + 1):
        ends = ends[ends >= length]
        ends = ends[tokens[ends - length] == tokens[-length]]
        if len(ends) == 0:
            break
        best = (length, int(ends[-1]))
    return best


@replaces_kernel(f"{_SPECULATOR}._ngram_scan_kernel")
def scan(
    grid: Grid,  # (requests, chunks)
    token_ids: Ints,  # [slots, max_model_len]
    token_ids_stride: int,
    idx_mapping: Ints,  # [requests]
    total_len: Ints,  # [slots]
    num_sampled: Ints,  # [requests]
    scratch: Ints,  # [requests, chunks], written
    scratch_stride: int,
    max_model_len: int,
    min_length: int,
    max_length: int,
    *sizes: int,
    **launch_options: object,
) -> None:
    """Write each request's best match to its scratch row, or zero if it has none."""
    requests = grid[0]
    radix = max_model_len + 1
    scratch[:requests] = 0
    for row, slot in enumerate(idx_mapping[:requests]):
        length, end = longest_match(token_ids[slot, : total_len[slot]], max_length)
        if num_sampled[row] > 0 and length >= min_length:
            start = end - length
            scratch[row, 0] = length * radix + start + 1


@replaces_kernel(f"{_SPECULATOR}._ngram_finalize_kernel")
def draft(
    grid: Grid,  # (requests,)
    token_ids: Ints,  # [slots, max_model_len]
    token_ids_stride: int,
    idx_mapping: Ints,  # [requests]
    total_len: Ints,  # [slots]
    num_sampled: Ints,  # [requests]
    last_sampled: Ints,  # [slots]
    scratch: Ints,  # [requests, chunks]
    scratch_stride: int,
    drafts: Ints,  # [requests, proposal length], written
    max_model_len: int,
    *sizes: int,
    **launch_options: object,
) -> None:
    """Propose the tokens after each request's match. Its last token fills the rest of the proposal."""
    (requests,) = grid
    radix = max_model_len + 1
    proposal_length = drafts.shape[1]
    for row, slot in enumerate(idx_mapping[:requests]):
        drafts[row] = last_sampled[slot]
        packed_match = scratch[row].max()
        if packed_match == 0:
            continue
        length, start = divmod(packed_match - 1, radix)
        following = token_ids[slot, start + length : total_len[slot]][:proposal_length]
        drafts[row, : len(following)] = following
