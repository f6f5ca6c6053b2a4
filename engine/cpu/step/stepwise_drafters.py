"""Building the inputs of drafters that propose one token a forward pass.

A draft model reads only tokens. A head, such as EAGLE-3 or MTP, also reads the target's hidden states. The
first pass of either covers a request's *kept* tokens: those of the target's batch that were not rejected.
"""

import numpy as np

from foredraft.engine.cpu.step.batch import request_spans
from foredraft.engine.cpu.step.registry import RUNNER, Floats, Grid, Ints, replaces_kernel

_DRAFT_MODEL = f"{RUNNER}.spec_decode.standalone_ar.speculator"
_HEAD = f"{RUNNER}.spec_decode.target_dependent_ar.speculator"


@replaces_kernel(f"{_DRAFT_MODEL}._prepare_prefill_inputs_kernel")
def draft_model_inputs(
    grid: Grid,  # (requests,)
    target_input_ids: Ints,  # [tokens]
    target_positions: Ints,  # [tokens]
    last_sampled: Ints,  # [slots, 1]
    idx_mapping: Ints,  # [requests]
    out_input_ids: Ints,  # [tokens + requests]
    out_positions: Ints,  # [tokens + requests]
    last_token_indices: Ints,  # [requests], written
    out_query_start_loc: Ints,  # [requests + 1]
    out_seq_lens: Ints,  # [requests]
    query_start_loc: Ints,  # [requests + 1]
    seq_lens: Ints,  # [requests]
    num_rejected: Ints,  # [requests]
    max_num_reqs: int,
    max_model_len: int,
    **constants: object,
) -> None:
    """Copy the target's batch with one more token a request: its kept tokens, the target's own, padding."""
    (requests,) = grid
    for row, slot, start, end in request_spans(idx_mapping[:requests], query_start_loc):
        kept = end - start - num_rejected[row]
        out_start = start + row
        out_end = end + row + 1
        ids = out_input_ids[out_start:out_end]
        ids[:] = 0
        ids[:kept] = target_input_ids[start : start + kept]
        ids[kept] = last_sampled.flat[slot]
        positions = target_positions[start] + np.arange(out_end - out_start)
        out_positions[out_start:out_end] = np.minimum(positions, max_model_len - 1)
        last_token_indices[row] = out_start + kept
        out_query_start_loc[row] = out_start
        out_seq_lens[row] = min(seq_lens[row] + 1, max_model_len)
    out_query_start_loc[requests:] = query_start_loc[requests] + requests
    out_seq_lens[requests:] = 0
    last_token_indices[requests:] = 0


@replaces_kernel(f"{_HEAD}._prepare_prefill_inputs_kernel")
def head_first_step(
    grid: Grid,  # (requests,)
    last_token_indices: Ints,  # [requests], written
    draft_current_step: Ints,  # [], written
    draft_input_ids: Ints,  # [tokens], written
    draft_positions: Ints,  # [tokens], written
    draft_query_start_loc: Ints,  # [requests + 1], written
    draft_seq_lens: Ints,  # [requests], written
    target_input_ids: Ints,  # [tokens]
    target_positions: Ints,  # [tokens]
    idx_mapping: Ints,  # [requests]
    last_sampled: Ints,  # [slots, 1]
    next_prefill_tokens: Ints,  # [lookahead, slots]
    num_sampled: Ints,  # [requests]
    num_rejected: Ints,  # [requests]
    query_start_loc: Ints,  # [requests + 1]
    seq_lens: Ints,  # [requests]
    max_num_reqs: int,
    **constants: object,
) -> None:
    """Pair each kept hidden state with the token after it."""
    (requests,) = grid
    for row, slot in enumerate(idx_mapping[:requests]):
        start = query_start_loc[row]
        end = query_start_loc[row + 1] - num_rejected[row]
        next_tokens = last_sampled if num_sampled[row] > 0 else next_prefill_tokens
        draft_input_ids[start : end - 1] = target_input_ids[start + 1 : end]
        draft_input_ids[end - 1] = next_tokens.flat[slot]
        draft_positions[start:end] = target_positions[start:end]
        last_token_indices[row] = end - 1
    draft_query_start_loc[:requests] = query_start_loc[:requests]
    draft_query_start_loc[requests:] = query_start_loc[requests]
    draft_seq_lens[:requests] = seq_lens[:requests]
    draft_seq_lens[requests:] = 0
    last_token_indices[requests:] = 0
    draft_current_step[...] = 0


@replaces_kernel(f"{_HEAD}._prepare_decode_inputs_kernel")
def head_second_step(
    grid: Grid,  # (requests + 1,): the last program only pads
    draft_tokens: Ints,  # [requests]: the first step's drafts
    draft_tokens_stride: int,
    target_seq_lens: Ints,  # [requests]
    num_rejected: Ints,  # [requests]
    input_ids: Ints,  # [requests], written
    positions: Ints,  # [requests], updated
    sample_src_positions: Ints,  # [requests], updated
    query_start_loc: Ints,  # [requests + 1], written
    seq_lens: Ints,  # [requests], written
    max_model_len: int,
    max_num_reqs: int,
    *,
    ADVANCE_DRAFT_POSITIONS: bool,
    **other_constants: object,
) -> None:
    """Make a batch of one token a request: its first draft."""
    requests = grid[0] - 1
    query_start_loc[:] = np.minimum(np.arange(len(query_start_loc)), requests)
    input_ids[:requests] = draft_tokens
    seq_lens[:requests] = target_seq_lens[:requests] - num_rejected[:requests]
    seq_lens[requests:] = 0
    sample_src_positions[:requests] += 1
    if ADVANCE_DRAFT_POSITIONS:
        _advance(positions[:requests], seq_lens[:requests], max_model_len)


@replaces_kernel(f"{_HEAD}._update_draft_inputs_kernel")
def head_next_step(
    grid: Grid,  # (requests,)
    output_draft_tokens: Ints,  # [requests, proposal length], written
    output_draft_tokens_stride: int,
    next_input_hidden_states: Floats,  # [requests, hidden_size], written
    next_input_hidden_states_stride: int,
    input_ids: Ints,  # [requests], written
    positions: Ints,  # [requests], updated
    sample_src_positions: Ints,  # [requests], updated
    seq_lens: Ints,  # [requests], updated
    draft_tokens: Ints,  # [requests]: this step's drafts
    current_draft_step: Ints,  # []
    hidden_states: Floats,  # [requests, hidden_size]
    hidden_states_stride: int,
    hidden_size: int,
    max_model_len: Ints,  # []
    num_speculative_steps: int,
    *,
    ADVANCE_DRAFT_POSITIONS: bool,
    **other_constants: object,
) -> None:
    """Add a step's drafts to the proposals and, unless it is the last, make them the next step's inputs."""
    (requests,) = grid
    step = int(current_draft_step.item())
    output_draft_tokens[:requests, step] = draft_tokens[:requests]
    if step >= num_speculative_steps - 1:
        return
    input_ids[:requests] = draft_tokens[:requests]
    next_input_hidden_states[:requests] = hidden_states[:requests]
    sample_src_positions[:requests] += 1
    if ADVANCE_DRAFT_POSITIONS:
        _advance(positions[:requests], seq_lens[:requests], max_model_len)


def _advance(positions: Ints, lengths: Ints, max_model_len: Ints | int) -> None:
    """Move each request on by one token, in place, but not past the context limit."""
    positions[:] = np.minimum(positions + 1, max_model_len - 1)
    lengths[:] = np.minimum(lengths + 1, max_model_len)
