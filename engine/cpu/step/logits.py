"""The sampling options that pass over the whole vocabulary.

`logits` is always [logits, vocab], and the options edit it in place. `expanded_idx_mapping` [logits] has the
slot of each row's request, and the options' settings are [slots].
"""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from foredraft.engine.cpu.step.registry import RUNNER, Bools, Floats, Grid, Ints, replaces, replaces_kernel


def _unpack_bits(words: Ints, vocab_size: int) -> Bools:
    """Expand a mask that has 32 tokens a word to [vocab]."""
    return np.unpackbits(words.view(np.uint8), count=vocab_size, bitorder="little").view(np.bool_)


@replaces(f"{RUNNER}.sample.gumbel.apply_temperature")
def divide_by_temperature(logits: Tensor, expanded_idx_mapping: Tensor, temperature: Tensor) -> None:
    """Divide each row by its temperature. A greedy row, whose temperature is 0, stays as it is."""
    divisor = temperature[expanded_idx_mapping, None]
    logits.div_(divisor.where(divisor != 0, 1))


@replaces(f"{RUNNER}.sample.min_p.apply_min_p")
def keep_min_p(logits: Tensor, expanded_idx_mapping: Tensor, min_p: Tensor) -> None:
    """Mask the tokens whose probability is less than `min_p` times the highest."""
    floor = logits.amax(-1, keepdim=True) + min_p[expanded_idx_mapping, None].log()
    logits.masked_fill_(logits < floor, -torch.inf)


@replaces("vllm.v1.sample.ops.topk_topp_triton.apply_top_k_top_p_triton")
def keep_top(
    logits: Tensor,
    k: Tensor | None,  # [logits]
    p: Tensor | None,  # [logits]
    mask_value: float = -np.inf,
    has_topp_only_rows: bool = True,
) -> Tensor:
    """Keep each row's `k` likeliest tokens, and of those the fewest that hold `p` of their probability."""
    vocab_size = logits.shape[1]
    for index, row in enumerate(logits.numpy()):
        keep = vocab_size if k is None else min(int(k[index]), vocab_size)
        mass = 1.0 if p is None else float(p[index])
        if keep == vocab_size and mass >= 1:
            continue
        descending = np.sort(row)[::-1][:keep]
        if mass < 1:
            cumulative = np.exp(descending - descending[0]).cumsum(dtype=np.float64)
            enough = int(cumulative.searchsorted(mass * cumulative[-1])) + 1
            keep = min(keep, enough)
        lowest_kept = descending[keep - 1]
        ties_kept = keep - np.count_nonzero(row > lowest_kept)
        surplus_ties = np.flatnonzero(row == lowest_kept)[ties_kept:]
        row[row < lowest_kept] = mask_value
        row[surplus_ties] = mask_value
    return logits


@replaces(f"{RUNNER}.sample.penalties.apply_penalties")
def penalise(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    token_ids: Tensor,  # [logits]: each request's last token, and then its drafts
    expanded_local_pos: Tensor,  # [logits]: each row's offset among its request's rows
    repetition_penalty: Tensor,
    frequency_penalty: Tensor,
    presence_penalty: Tensor,
    prompt_bin_mask: Tensor,  # [slots, vocab / 32]: a bit for each token in the prompt
    output_bin_counts: Tensor,  # [slots, vocab]
) -> None:
    """Apply the repetition, frequency and presence penalties. The drafts before a row count as output."""
    slots = expanded_idx_mapping.numpy()
    inputs = token_ids.numpy()
    offsets = expanded_local_pos.numpy()
    repetition = repetition_penalty.numpy()
    frequency = frequency_penalty.numpy()
    presence = presence_penalty.numpy()
    prompt_bits = prompt_bin_mask.numpy()
    output_counts = output_bin_counts.numpy()
    vocab_size = logits.shape[1]
    for index, row in enumerate(logits.numpy()):
        slot = slots[index]
        if repetition[slot] == 1 and frequency[slot] == 0 and presence[slot] == 0:
            continue
        counts = output_counts[slot, :vocab_size].astype(np.float32)
        first_row = index - offsets[index]
        drafts = inputs[first_row + 1 : index + 1]
        np.add.at(counts, drafts[drafts >= 0], 1)
        in_output = counts > 0
        seen = np.flatnonzero(_unpack_bits(prompt_bits[slot], vocab_size) | in_output)
        row[seen] *= np.where(row[seen] > 0, 1 / repetition[slot], repetition[slot])
        row -= frequency[slot] * counts
        row[in_output] -= presence[slot]


@replaces(f"{RUNNER}.sample.logit_bias.apply_logit_bias")
def bias(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    pos: Tensor,  # [logits]
    num_allowed_token_ids: Tensor,
    allowed_token_ids: Tensor,  # [slots, most tokens]
    num_logit_bias: Tensor,
    logit_bias_token_ids: Tensor,  # [slots, most tokens]
    logit_bias: Tensor,  # [slots, most tokens]
    min_lens: Tensor,
    num_stop_token_ids: Tensor,
    restore_when_all_masked: Tensor,  # whether a request may stop early if its grammar allows nothing else
    stop_token_ids: Tensor,  # [slots, most tokens]
    check_all_masked_rows: bool = False,
) -> None:
    """Apply `allowed_token_ids`, `logit_bias` and `min_tokens`."""
    for row, slot, position in zip(logits.numpy(), expanded_idx_mapping.tolist(), pos.tolist(), strict=False):
        allowed = _filled(allowed_token_ids, num_allowed_token_ids, slot)
        if len(allowed):
            kept = row[allowed]
            row[:] = -np.inf
            row[allowed] = kept
        row[_filled(logit_bias_token_ids, num_logit_bias, slot)] += _filled(logit_bias, num_logit_bias, slot)
        if position + 1 >= min_lens[slot]:
            continue
        stops = _filled(stop_token_ids, num_stop_token_ids, slot)
        stop_logits = row[stops]
        row[stops] = -np.inf
        if check_all_masked_rows and restore_when_all_masked[slot] and row.max() == -np.inf:
            row[stops] = np.where(np.isfinite(stop_logits), stop_logits, -np.inf)


def _filled(table: Tensor, lengths: Tensor, slot: int) -> np.ndarray:
    """The part of a slot's row of `table` that is in use."""
    return table.numpy()[slot, : lengths.numpy()[slot]]


@replaces(f"{RUNNER}.sample.bad_words.apply_bad_words")
def ban_bad_words(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    bad_word_token_ids: Tensor,  # [slots, most tokens]: each request's words, end to end
    bad_word_offsets: Tensor,  # [slots, most words + 1]
    num_bad_words: Tensor,
    all_token_ids: Tensor,  # [slots, context]
    prompt_len: Tensor,
    total_len: Tensor,
    input_ids: Tensor,  # [logits]: each request's last token, and then its drafts
    expanded_local_pos: Tensor,  # [logits]: each row's offset among its request's rows
    max_num_bad_words: int,
) -> None:
    """Mask each token that would complete a bad word. The drafts before a row count as output."""
    inputs = input_ids.tolist()
    offsets = expanded_local_pos.tolist()
    rows = logits.numpy()
    for index, slot in enumerate(expanded_idx_mapping.tolist()):
        words = int(num_bad_words[slot])
        if words == 0:
            continue
        bounds = bad_word_offsets[slot, : words + 1].tolist()
        word_tokens = bad_word_token_ids[slot, : bounds[-1]].tolist()
        first_row = index - offsets[index]
        output = all_token_ids[slot, prompt_len[slot] : total_len[slot]].tolist()
        output += inputs[first_row + 1 : index + 1]
        for start, end in pairwise(bounds):
            *beginning, last_token = word_tokens[start:end]
            if not beginning or output[-len(beginning) :] == beginning:
                rows[index, last_token] = -np.inf


@replaces_kernel(f"{RUNNER}.structured_outputs._apply_grammar_bitmask_kernel")
def follow_grammar(
    grid: Grid,
    logits: Floats,
    logits_stride: int,
    logits_indices: Ints,  # [masks]: a request's row times MASK_STRIDE, plus an offset among its logits
    cu_num_logits: Ints,  # [requests + 1]
    bitmask: Ints,  # [masks, vocab / 32]: a bit for each token that is allowed
    bitmask_stride: int,
    vocab_size: int,
    *,
    MASK_STRIDE: int,
) -> None:
    """Mask the tokens that a request's grammar forbids."""
    for place, allowed_bits in zip(logits_indices.tolist(), bitmask, strict=True):
        row, offset = divmod(place, MASK_STRIDE)
        index = cu_num_logits[row] + offset
        if index < cu_num_logits[row + 1]:
            logits[index, ~_unpack_bits(allowed_bits, vocab_size)] = -np.inf


@replaces(f"{RUNNER}.sample.logprob.compute_token_logprobs")
def logprobs(logits: Tensor, token_ids: Tensor) -> Tensor:
    """The log probabilities of `token_ids` [logits, count]."""
    return logits.float().log_softmax(-1).gather(-1, token_ids.long())


@replaces_kernel(f"{RUNNER}.sample.logprob._ranks_kernel")
def rank(
    grid: Grid,
    output: Ints,  # [logits]
    logits: Floats,
    logits_stride: int,
    token_ids: Ints,  # [logits]
    vocab_size: int,
    **constants: object,
) -> None:
    """Write the rank of each row's token, where the likeliest has rank 1."""
    token_logits = np.take_along_axis(logits, token_ids.reshape(-1, 1), axis=1)
    output[:] = (logits >= token_logits).sum(axis=1)
