"""Building the inputs of drafters that fill in a whole proposal in one forward pass: DFlash and DSpark.

The drafter's *context* is the target's hidden states for the tokens that were not rejected. Its *query* is
the target's own token, called the anchor, followed by mask tokens that it turns into drafts.
"""

import numpy as np

from foredraft.engine.cpu.step.registry import RUNNER, Bools, Fallback, Floats, Grid, Ints, replaces_kernel

_NULL_BLOCK = 0
_NO_SLOT = -1


@replaces_kernel(f"{RUNNER}.spec_decode.dflash.speculator._prepare_dflash_inputs_kernel")
def block_inputs(
    grid: Grid,
    out_input_ids: Ints,  # [query tokens]
    out_query_positions: Ints,  # [query tokens]
    out_is_padding: Bools,  # [query tokens]
    out_query_start_loc: Ints,  # [requests + 1]
    out_seq_lens: Ints,  # [requests]
    out_query_slot_mapping: Ints,  # [query tokens]: cache slots
    out_context_positions: Ints,  # [tokens]
    out_context_slot_mapping: Ints,  # [tokens]: cache slots
    out_sample_indices: Ints,  # [drafts]: the query token that each draft is drawn from
    out_sample_pos: Ints,  # [drafts]
    out_sample_idx_mapping: Ints,  # [drafts]: request slots
    out_temperature: Floats,  # [slots]
    out_seeds: Ints,  # [slots]
    target_positions: Ints,  # [tokens]
    target_query_start_loc: Ints,  # [requests + 1]
    idx_mapping: Ints,  # [requests]
    last_sampled: Ints,  # [slots, 1]
    next_prefill_tokens: Ints,  # [lookahead, slots]
    num_sampled: Ints,  # [requests]
    num_rejected: Ints,  # [requests]
    temperature: Floats,  # [slots]
    seeds: Ints,  # [slots]
    block_table: Ints,  # [requests, blocks]
    block_table_stride: int,
    parallel_drafting_token_id: int,  # the mask token
    block_size: int,
    block_stride: int,
    num_query_per_req: int,
    num_speculative_steps: int,
    max_num_reqs: int,
    max_num_tokens: int,
    max_model_len: int,
    cp_rank: int,
    num_reqs: int,
    *,
    SAMPLE_FROM_ANCHOR: bool,
    PAD_SLOT_ID: int,
    CP_SIZE: int,
    **other_constants: object,
) -> Fallback | None:
    """Lay out each request's context, its query, and where its drafts are drawn, and pad the buffers."""
    if CP_SIZE != 1:  # context parallelism
        return Fallback.TO_VLLM

    def cache_slots(row: int, positions: Ints) -> Ints:
        block_indices = np.minimum(positions // block_size, block_table.shape[1] - 1)
        blocks = block_table[row, block_indices].astype(np.int64)
        return np.where(blocks != _NULL_BLOCK, blocks * block_stride + positions % block_size, PAD_SLOT_ID)

    for row, slot in enumerate(idx_mapping[:num_reqs]):
        start = target_query_start_loc[row]
        end = target_query_start_loc[row + 1]
        context = slice(start, end - num_rejected[row])
        out_context_positions[start:end] = 0
        out_context_positions[context] = target_positions[context]
        out_context_slot_mapping[start:end] = PAD_SLOT_ID
        out_context_slot_mapping[context] = cache_slots(row, target_positions[context])

        query = slice(row * num_query_per_req, (row + 1) * num_query_per_req)
        query_positions = target_positions[context.stop - 1] + 1 + np.arange(num_query_per_req)
        anchors = last_sampled if num_sampled[row] > 0 else next_prefill_tokens
        out_input_ids[query] = parallel_drafting_token_id
        out_input_ids[query.start] = anchors.flat[slot]
        out_query_positions[query] = np.minimum(query_positions, max_model_len - 1)
        out_query_slot_mapping[query] = cache_slots(row, query_positions)
        out_query_start_loc[row] = query.start
        out_seq_lens[row] = min(query_positions[-1] + 1, max_model_len)

        drafts = slice(row * num_speculative_steps, (row + 1) * num_speculative_steps)
        draft_positions = query_positions[-num_speculative_steps:]
        if SAMPLE_FROM_ANCHOR:  # each query token predicts the token after it, and not itself
            draft_positions = draft_positions + 1
        out_sample_indices[drafts] = np.arange(query.stop - num_speculative_steps, query.stop)
        out_sample_pos[drafts] = draft_positions
        out_sample_idx_mapping[drafts] = slot
        out_temperature[slot] = temperature[slot]
        out_seeds[slot] = seeds[slot]

    query_tokens = num_reqs * num_query_per_req
    out_query_start_loc[num_reqs:] = query_tokens
    out_seq_lens[num_reqs:] = 0
    out_is_padding[:query_tokens] = False
    out_is_padding[query_tokens:] = True
    out_input_ids[query_tokens:] = 0
    out_query_positions[query_tokens:] = 0
    out_query_slot_mapping[query_tokens:] = PAD_SLOT_ID

    total_drafts = num_reqs * num_speculative_steps
    out_sample_indices[total_drafts:] = 0
    out_sample_pos[total_drafts:] = 0
    out_sample_idx_mapping[total_drafts:] = _NO_SLOT
    return None
