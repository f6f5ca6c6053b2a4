"""Building a step's inputs from the request slots, and writing its results back."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from foredraft.engine.cpu.step.registry import RUNNER, arrays, replaces, replaces_kernel


def _requests(idx_mapping: Any, boundaries: Any) -> Iterator[tuple[int, int, int, int]]:
    """(row in the batch, request slot, start, end) for each request."""
    spans = pairwise(boundaries[: len(idx_mapping) + 1].tolist())
    for row, (slot, (start, end)) in enumerate(zip(idx_mapping.tolist(), spans, strict=True)):
        yield row, slot, start, end


@replaces(f"{RUNNER}.input_batch.prepare_prefill_inputs")
def prefill_inputs(
    input_ids: Tensor,
    next_prefill_tokens: Tensor,  # [lookahead, slots]
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    all_token_ids: Tensor,
    prefill_len: Tensor,
    num_computed_tokens: Tensor,
) -> None:
    ids, upcoming, history, total, computed = arrays(
        input_ids, next_prefill_tokens, all_token_ids, prefill_len, num_computed_tokens
    )
    for _, slot, start, end in _requests(idx_mapping, query_start_loc):
        if computed[slot] < total[slot]:
            done = computed[slot] + end - start
            ids[start:end] = history[slot, computed[slot] : done]
            following = history[slot, done : total[slot]][: len(upcoming)]
            upcoming[:, slot] = 0
            upcoming[: len(following), slot] = following


@replaces(f"{RUNNER}.input_batch.prepare_pos_seq_lens")
def positions_and_lengths(
    idx_mapping: Tensor, query_start_loc: Tensor, num_computed_tokens: Tensor, pos: Tensor, seq_lens: Tensor
) -> None:
    computed, positions, lengths = arrays(num_computed_tokens, pos, seq_lens)
    lengths[len(idx_mapping) :] = 0
    for row, slot, start, end in _requests(idx_mapping, query_start_loc):
        lengths[row] = computed[slot] + end - start
        positions[start:end] = np.arange(computed[slot], lengths[row])


@replaces(f"{RUNNER}.input_batch.combine_sampled_and_draft_tokens")
def decode_inputs(
    input_ids: Tensor,
    idx_mapping: Tensor,
    last_sampled_tokens: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    prefill_len: Tensor,
    draft_tokens: Tensor,
    cu_num_logits: Tensor,
    num_logits: int,
    num_new_sampled_tokens: int = 1,
) -> Tensor:
    ids, last, query_starts, lengths, prefill, drafts = arrays(
        input_ids, last_sampled_tokens.view(-1), query_start_loc, seq_lens, prefill_len, draft_tokens
    )
    indices = np.empty(num_logits, np.int64)
    for row, slot, first, stop in _requests(idx_mapping, cu_num_logits):
        count, end = stop - first, query_starts[row + 1]
        indices[first:stop] = np.arange(end - count, end)
        if lengths[row] > prefill[slot]:
            if num_new_sampled_tokens and lengths[row] - count >= prefill[slot]:
                ids[end - count] = last[slot]
            proposed = count - num_new_sampled_tokens
            ids[end - proposed : end] = drafts[slot, :proposed]
    return torch.from_numpy(indices)


@replaces(f"{RUNNER}.input_batch.expand_idx_mapping")
def slots_by_logit(
    idx_mapping: Tensor, total_num_logits: int, cu_num_logits: Tensor, max_expand_len: int
) -> tuple[Tensor, Tensor]:
    slots, starts = arrays(idx_mapping, cu_num_logits)
    counts = np.diff(starts)
    offsets = np.arange(total_num_logits, dtype=np.int32) - starts[:-1].repeat(counts)
    return torch.from_numpy(slots.repeat(counts)), torch.from_numpy(offsets)


@replaces(f"{RUNNER}.input_batch.get_num_sampled_and_rejected")
def sampled_and_rejected(
    num_sampled: Tensor, seq_lens: Tensor, cu_num_logits: Tensor, idx_mapping: Tensor, prefill_len: Tensor
) -> tuple[Tensor, Tensor]:
    sampled, lengths, starts, slots, prefill = arrays(
        num_sampled, seq_lens, cu_num_logits, idx_mapping, prefill_len
    )
    decoding = lengths[: len(slots)] >= prefill[slots]
    sampled *= decoding
    return num_sampled, torch.from_numpy(((np.diff(starts) - sampled) * decoding).astype(sampled.dtype))


@replaces(f"{RUNNER}.input_batch.post_update")
def commit(
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    last_sampled_tokens: Tensor,
    output_bin_counts: Tensor | None,
    sampled_tokens: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    query_start_loc: Tensor | None,
    all_token_ids: Tensor,
    total_len: Tensor,
    draft_tokens: Tensor | None = None,
    draft_tokens_out: Tensor | None = None,
) -> Any:
    if query_start_loc is None or draft_tokens is not None:  # a pipeline stage that does not sample
        return NotImplemented
    computed, last, counts, history, total = arrays(
        num_computed_tokens, last_sampled_tokens, output_bin_counts, all_token_ids, total_len
    )
    tokens, sampled, rejected = sampled_tokens.tolist(), num_sampled.tolist(), num_rejected.tolist()
    for row, slot, start, end in _requests(idx_mapping, query_start_loc):
        if slot < 0:
            continue
        computed[slot] += end - start - rejected[row]
        for token in tokens[row][: sampled[row]]:
            if total[slot] < history.shape[1]:  # the last round may overshoot the context limit
                history[slot, total[slot]] = token
            total[slot] += 1
            last[slot] = token
            if counts is not None:
                counts[slot, token] += 1
    return None


@replaces(f"{RUNNER}.spec_decode.rejection_sampler.gather_draft_sampled")
def tokens_to_verify(
    input_ids: Tensor,
    positions: Tensor,
    logits_indices: Tensor,
    expanded_idx_mapping: Tensor,
    expanded_local_pos: Tensor,
    prefill_len: Tensor,
) -> tuple[Tensor, Tensor]:
    ids, where, indices, slots, offsets, prefill = arrays(
        input_ids, positions, logits_indices, expanded_idx_mapping, expanded_local_pos, prefill_len
    )
    tokens, where = ids[indices], where[indices]
    tokens[(offsets > 0) & (where - offsets < prefill[slots])] = -1
    return torch.from_numpy(tokens), torch.from_numpy(where)


@replaces_kernel(f"{RUNNER}.spec_decode.standalone_ar.speculator._prepare_prefill_inputs_kernel")
def draft_model_inputs(grid: tuple[int], *arguments: Any, **constants: Any) -> None:
    """The target's batch with one more row a request: its kept tokens, the target's own, then padding."""
    ids, positions, last, slots, out_ids, out_positions, last_rows, out_starts, out_lengths = arguments[:9]
    starts, lengths, rejected, _, max_model_len = arguments[9:]
    (requests,) = grid
    for row, slot, start, end in _requests(slots[:requests], starts):
        kept, into = end - start - rejected[row], slice(start + row, end + row + 1)
        out_ids[into] = 0
        out_ids[into][:kept] = ids[start : start + kept]
        out_ids[into][kept] = last.flat[slot]
        out_positions[into] = np.minimum(positions[start] + np.arange(end - start + 1), max_model_len - 1)
        last_rows[row], out_starts[row] = into.start + kept, into.start
        out_lengths[row] = min(lengths[row] + 1, max_model_len)
    out_starts[requests:] = starts[requests] + requests
    out_lengths[requests:] = last_rows[requests:] = 0
