"""The sampling options that pass over the whole vocabulary. All edit logits [tokens, vocab] in place."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from foredraft.engine.cpu.step.registry import RUNNER, arrays, replaces, replaces_kernel


def _bits(words: Any, size: int) -> Any:
    return np.unpackbits(words.view(np.uint8), count=size, bitorder="little").view(bool)


@replaces(f"{RUNNER}.sample.gumbel.apply_temperature")
def divide_by_temperature(logits: Tensor, expanded_idx_mapping: Tensor, temperature: Tensor) -> None:
    divisor = temperature[expanded_idx_mapping, None]
    logits.div_(divisor.where(divisor != 0, 1))


@replaces(f"{RUNNER}.sample.min_p.apply_min_p")
def keep_min_p(logits: Tensor, expanded_idx_mapping: Tensor, min_p: Tensor) -> None:
    floor = logits.amax(-1, keepdim=True) + min_p[expanded_idx_mapping, None].log()
    logits.masked_fill_(logits < floor, -torch.inf)


@replaces("vllm.v1.sample.ops.topk_topp_triton.apply_top_k_top_p_triton")
def keep_top(
    logits: Tensor,
    k: Tensor | None,
    p: Tensor | None,
    mask_value: float = -np.inf,
    has_topp_only_rows: bool = True,
) -> Tensor:
    vocab = logits.shape[1]
    for index, row in enumerate(logits.numpy()):
        keep = vocab if k is None else min(int(k[index]), vocab)
        mass = 1.0 if p is None else float(p[index])
        if keep == vocab and mass >= 1:
            continue
        best = np.sort(row)[::-1][:keep]
        if mass < 1:
            cumulative = np.exp(best - best[0]).cumsum(dtype=np.float64)
            keep = min(keep, int(cumulative.searchsorted(mass * cumulative[-1])) + 1)
        cut = best[keep - 1]
        surplus_ties = np.flatnonzero(row == cut)[keep - np.count_nonzero(row > cut) :]
        row[row < cut] = mask_value
        row[surplus_ties] = mask_value
    return logits


@replaces(f"{RUNNER}.sample.penalties.apply_penalties")
def penalise(logits: Tensor, *state: Tensor) -> None:
    slots, inputs, offsets, repetition, frequency, presence, prompt_bits, output_counts = arrays(*state)
    for index, row in enumerate(logits.numpy()):
        slot = slots[index]
        if (repetition[slot], frequency[slot], presence[slot]) == (1, 0, 0):
            continue
        counts = output_counts[slot, : len(row)].astype(np.float32)
        proposed = inputs[
            index - offsets[index] + 1 : index + 1
        ]  # the drafts before this row count as output
        np.add.at(counts, proposed[proposed >= 0], 1)
        seen = np.flatnonzero(_bits(prompt_bits[slot], len(row)) | (counts > 0))
        row[seen] *= np.where(row[seen] > 0, 1 / repetition[slot], repetition[slot])
        row -= frequency[slot] * counts
        row -= presence[slot] * (counts > 0)


@replaces_kernel(f"{RUNNER}.structured_outputs._apply_grammar_bitmask_kernel")
def follow_grammar(grid: Any, *arguments: Any, MASK_STRIDE: int) -> None:
    logits, _, places, starts, bitmask, _, vocab = arguments
    for place, allowed in zip(places.tolist(), bitmask, strict=True):
        request, offset = divmod(place, MASK_STRIDE)
        if starts[request] + offset < starts[request + 1]:
            logits[starts[request] + offset, ~_bits(allowed, vocab)] = -np.inf


@replaces(f"{RUNNER}.sample.logprob.compute_token_logprobs")
def logprobs(logits: Tensor, token_ids: Tensor) -> Tensor:
    return logits.float().log_softmax(-1).gather(-1, token_ids.long())


@replaces_kernel(f"{RUNNER}.sample.logprob._ranks_kernel")
def rank(grid: Any, ranks: Any, logits: Any, stride: int, tokens: Any, vocab: int, **constants: Any) -> None:
    ranks[:] = (logits >= np.take_along_axis(logits, tokens.reshape(-1, 1), 1)).sum(1)
