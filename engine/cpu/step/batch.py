"""Building a step's inputs from the state in the request slots, and writing its results back."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from foredraft.engine.cpu.step.registry import RUNNER, Fallback, Ints, replaces

_NO_DRAFT = -1


def request_spans(idx_mapping: Tensor | Ints, starts: Tensor | Ints) -> Iterator[tuple[int, int, int, int]]:
    """Each request's row and slot, and the start and end of its part of the batch."""
    bounds = starts[: len(idx_mapping) + 1].tolist()
    for row, slot in enumerate(idx_mapping.tolist()):
        yield row, slot, bounds[row], bounds[row + 1]


@replaces(f"{RUNNER}.input_batch.prepare_prefill_inputs")
def prefill_inputs(
    input_ids: Tensor,  # [tokens], written
    next_prefill_tokens: Tensor,  # [lookahead, slots], written
    idx_mapping: Tensor,  # [requests]
    query_start_loc: Tensor,  # [requests + 1]
    all_token_ids: Tensor,  # [slots, max_model_len]
    prefill_len: Tensor,  # [slots]
    num_computed_tokens: Tensor,  # [slots]
) -> None:
    """Copy the next chunk of each unfinished prefill into the batch, and note the tokens that follow it."""
    ids = input_ids.numpy()
    upcoming = next_prefill_tokens.numpy()
    history = all_token_ids.numpy()
    prefill_lengths = prefill_len.numpy()
    computed = num_computed_tokens.numpy()
    lookahead = len(upcoming)
    for _, slot, start, end in request_spans(idx_mapping, query_start_loc):
        if computed[slot] >= prefill_lengths[slot]:
            continue
        chunk_end = computed[slot] + end - start
        ids[start:end] = history[slot, computed[slot] : chunk_end]
        following = history[slot, chunk_end : prefill_lengths[slot]][:lookahead]
        upcoming[:, slot] = 0
        upcoming[: len(following), slot] = following


@replaces(f"{RUNNER}.input_batch.prepare_pos_seq_lens")
def positions_and_lengths(
    idx_mapping: Tensor,  # [requests]
    query_start_loc: Tensor,  # [requests + 1]
    num_computed_tokens: Tensor,  # [slots]
    pos: Tensor,  # [tokens], written
    seq_lens: Tensor,  # [requests], written
) -> None:
    """Write each token's position, and each request's length with this step's tokens."""
    computed = num_computed_tokens.numpy()
    positions = pos.numpy()
    lengths = seq_lens.numpy()
    lengths[len(idx_mapping) :] = 0
    for row, slot, start, end in request_spans(idx_mapping, query_start_loc):
        lengths[row] = computed[slot] + end - start
        positions[start:end] = np.arange(computed[slot], lengths[row])


@replaces(f"{RUNNER}.input_batch.combine_sampled_and_draft_tokens")
def decode_inputs(
    input_ids: Tensor,  # [tokens], written
    idx_mapping: Tensor,  # [requests]
    last_sampled_tokens: Tensor,  # [slots, 1]
    query_start_loc: Tensor,  # [requests + 1]
    seq_lens: Tensor,  # [requests]
    prefill_len: Tensor,  # [slots]
    draft_tokens: Tensor,  # [slots, proposal length]
    cu_num_logits: Tensor,  # [requests + 1]
    num_logits: int,
    num_new_sampled_tokens: int = 1,
) -> Tensor:
    """Put each decoding request's last token and its proposal into the batch.

    Returns the index in the batch of each token whose logits are needed, as [logits].
    """
    ids = input_ids.numpy()
    last_tokens = last_sampled_tokens.view(-1).numpy()
    query_starts = query_start_loc.numpy()
    lengths = seq_lens.numpy()
    prefill_lengths = prefill_len.numpy()
    drafts = draft_tokens.numpy()
    logit_indices = np.empty(num_logits, np.int64)
    for row, slot, first_logit, end_logit in request_spans(idx_mapping, cu_num_logits):
        logits = end_logit - first_logit
        end = query_starts[row + 1]
        logit_indices[first_logit:end_logit] = np.arange(end - logits, end)
        if lengths[row] <= prefill_lengths[slot]:
            continue
        if num_new_sampled_tokens > 0 and lengths[row] - logits >= prefill_lengths[slot]:
            ids[end - logits] = last_tokens[slot]
        proposed = logits - num_new_sampled_tokens
        ids[end - proposed : end] = drafts[slot, :proposed]
    return torch.from_numpy(logit_indices)


@replaces(f"{RUNNER}.input_batch.expand_idx_mapping")
def slots_by_logit(
    idx_mapping: Tensor,  # [requests]
    total_num_logits: int,
    cu_num_logits: Tensor,  # [requests + 1]
    max_expand_len: int,
) -> tuple[Tensor, Tensor]:
    """For each row of logits, its request's slot and its offset among that request's rows."""
    starts = cu_num_logits.numpy()
    counts = np.diff(starts)
    slots = idx_mapping.numpy().repeat(counts)
    offsets = np.arange(total_num_logits, dtype=np.int32) - starts[:-1].repeat(counts)
    return torch.from_numpy(slots), torch.from_numpy(offsets)


@replaces(f"{RUNNER}.spec_decode.rejection_sampler.gather_draft_sampled")
def tokens_to_verify(
    input_ids: Tensor,  # [tokens]
    positions: Tensor,  # [tokens]
    logits_indices: Tensor,  # [logits]
    expanded_idx_mapping: Tensor,  # [logits]: slots
    expanded_local_pos: Tensor,  # [logits]: offsets
    prefill_len: Tensor,  # [slots]
) -> tuple[Tensor, Tensor]:
    """The input token and the position of each row of logits. A request in its prefill has no drafts."""
    indices = logits_indices.numpy()
    offsets = expanded_local_pos.numpy()
    tokens = input_ids.numpy()[indices]
    token_positions = positions.numpy()[indices]
    prefill_lengths = prefill_len.numpy()[expanded_idx_mapping.numpy()]
    starts_in_prefill = token_positions - offsets < prefill_lengths
    tokens[starts_in_prefill & (offsets > 0)] = _NO_DRAFT
    return torch.from_numpy(tokens), torch.from_numpy(token_positions)


@replaces(f"{RUNNER}.input_batch.get_num_sampled_and_rejected")
def sampled_and_rejected(
    num_sampled: Tensor,  # [requests], updated
    seq_lens: Tensor,  # [requests]
    cu_num_logits: Tensor,  # [requests + 1]
    idx_mapping: Tensor,  # [requests]
    prefill_len: Tensor,  # [slots]
) -> tuple[Tensor, Tensor]:
    """How many tokens each request commits and rejects. Both are zero until its prefill is over."""
    sampled = num_sampled.numpy()
    slots = idx_mapping.numpy()
    prefilling = seq_lens.numpy()[: len(slots)] < prefill_len.numpy()[slots]
    rejected = (np.diff(cu_num_logits.numpy()) - sampled).astype(sampled.dtype)
    sampled[prefilling] = 0
    rejected[prefilling] = 0
    return num_sampled, torch.from_numpy(rejected)


@replaces(f"{RUNNER}.input_batch.post_update")
def commit(
    idx_mapping: Tensor,  # [requests]: a negative slot is skipped
    num_computed_tokens: Tensor,  # [slots], updated
    last_sampled_tokens: Tensor,  # [slots, 1], updated
    output_bin_counts: Tensor | None,  # [slots, vocab], updated
    sampled_tokens: Tensor,  # [requests, proposal length + 1]
    num_sampled: Tensor,  # [requests]
    num_rejected: Tensor,  # [requests]
    query_start_loc: Tensor | None,  # [requests + 1]
    all_token_ids: Tensor,  # [slots, max_model_len], updated
    total_len: Tensor,  # [slots], updated
    draft_tokens: Tensor | None = None,
    draft_tokens_out: Tensor | None = None,
) -> Fallback | None:
    """Append each request's committed tokens to its state."""
    if query_start_loc is None or draft_tokens is not None:  # a pipeline stage that does not sample
        return Fallback.TO_VLLM
    computed = num_computed_tokens.numpy()
    last_tokens = last_sampled_tokens.numpy()
    output_counts = None if output_bin_counts is None else output_bin_counts.numpy()
    history = all_token_ids.numpy()
    lengths = total_len.numpy()
    tokens = sampled_tokens.tolist()
    committed = num_sampled.tolist()
    rejected = num_rejected.tolist()
    for row, slot, start, end in request_spans(idx_mapping, query_start_loc):
        if slot < 0:
            continue
        computed[slot] += end - start - rejected[row]
        for token in tokens[row][: committed[row]]:
            if lengths[slot] < history.shape[1]:  # the last round may overshoot the context limit
                history[slot, lengths[slot]] = token
            lengths[slot] += 1
            last_tokens[slot] = token
            if output_counts is not None:
                output_counts[slot, token] += 1
    return None
