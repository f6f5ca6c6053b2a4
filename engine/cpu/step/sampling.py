"""Drawing tokens, and verifying proposals by rejection sampling.

The logits here have already been divided by the temperature. A temperature of 0 means greedy.
"""

import math

import numpy as np
import torch
from torch import Tensor

from foredraft.engine.cpu.step import noise
from foredraft.engine.cpu.step.registry import RUNNER, Fallback, Floats, replaces


@replaces(f"{RUNNER}.sample.gumbel.gumbel_sample")
def sample(
    logits: Tensor,  # [logits, vocab]
    expanded_idx_mapping: Tensor,  # [logits]: a negative slot is padding
    temperature: Tensor,  # [slots]
    seed: Tensor,  # [slots]
    pos: Tensor,  # [logits]
    apply_temperature: bool,
    is_drafting: bool,
    *other_arguments: object,
    **other_options: object,
) -> Tensor | Fallback:
    """Draw one token from each row of logits. Probabilistic drafts and other options are left to vLLM."""
    sets_an_option = any(value is not None and value is not False for value in other_options.values())
    if apply_temperature or is_drafting or other_arguments or sets_an_option:
        return Fallback.TO_VLLM
    rows = logits.float().numpy()
    temperatures = temperature.numpy()
    seeds = seed.numpy()
    tokens = []
    for row, slot, position in zip(rows, expanded_idx_mapping.tolist(), pos.tolist(), strict=False):
        row_temperature = temperatures[slot] if slot >= 0 else 0
        tokens.append(_draw(row, row_temperature, int(seeds[slot]), position))
    return torch.tensor(tokens, dtype=torch.int64)


@replaces(f"{RUNNER}.spec_decode.rejection_sampler_utils.rejection_sample")
def verify(
    target_logits: Tensor,  # [logits, vocab]
    draft_logits_cache: object | None,  # only for probabilistic drafts
    draft_sampled: Tensor,  # [logits]: each request's last token, and then its proposal
    cu_num_logits: Tensor,  # [requests + 1]
    pos: Tensor,  # [logits]
    idx_mapping: Tensor,  # [requests]
    expanded_idx_mapping: Tensor,  # [logits]
    expanded_local_pos: Tensor,  # [logits]
    temperature: Tensor,  # [slots]
    seed: Tensor,  # [slots]
    num_speculative_steps: int,
    synthetic_conditional_rates: Tensor | None = None,
    *,
    use_fp64: bool = False,
    use_block_verification: bool = False,
    contexts: Tensor | None = None,  # only for watermarking
    fly_window_size: int = 0,
    **other_options: object,
) -> tuple[Tensor, Tensor] | Fallback:
    """Each request's committed tokens [requests, proposal length + 1], and how many they are [requests].

    Only the standard method with one-hot drafts is done here.
    """
    if draft_logits_cache is not None or synthetic_conditional_rates is not None or contexts is not None:
        return Fallback.TO_VLLM
    if use_fp64 or use_block_verification or fly_window_size:
        return Fallback.TO_VLLM
    logits = target_logits.float().numpy()
    temperatures = temperature.numpy()
    seeds = seed.numpy()
    inputs = draft_sampled.tolist()
    positions = pos.tolist()
    starts = cu_num_logits.tolist()
    requests = len(starts) - 1
    committed = np.zeros((requests, num_speculative_steps + 1), np.int64)
    counts = np.empty(requests, np.int32)
    for row, slot in enumerate(idx_mapping.tolist()):
        start = starts[row]
        end = starts[row + 1]
        tokens = _verify_proposal(
            logits=logits[start:end],
            proposal=inputs[start + 1 : end],
            positions=positions[start:end],
            temperature=temperatures[slot],
            seed=int(seeds[slot]),
        )
        committed[row, : len(tokens)] = tokens
        counts[row] = len(tokens)
    return torch.from_numpy(committed), torch.from_numpy(counts)


def _verify_proposal(
    logits: Floats,  # [len(proposal) + 1, vocab]
    proposal: list[int],  # a negative draft is an empty place, and is never accepted
    positions: list[int],
    temperature: float,
    seed: int,
) -> list[int]:
    """One request's committed tokens: the drafts that are accepted, and then one of the target's own."""
    for accepted, draft in enumerate(proposal):
        row = logits[accepted]
        position = positions[accepted]
        if temperature == 0:
            likeliest = int(row.argmax())
            if likeliest != draft:
                return [*proposal[:accepted], likeliest]
        elif draft < 0:
            return [*proposal[:accepted], _draw(row, temperature, seed, position)]
        elif not _accepts(row, draft, seed, position):
            residual = row.copy()
            residual[draft] = -np.inf
            return [*proposal[:accepted], _draw(residual, temperature, seed, position)]
    return [*proposal, _draw(logits[-1], temperature, seed, positions[-1])]


def _accepts(logits: Floats, draft: int, seed: int, position: int) -> bool:
    """Whether to accept a draft. It counts as one-hot, so its chance is the target's probability of it."""
    shifted = logits - logits.max()
    log_probability = shifted[draft] - math.log(np.exp(shifted).sum())
    return bool(log_probability > math.log(noise.uniform(seed, position)))


def _draw(logits: Floats, temperature: float, seed: int, position: int) -> int:
    """Sample one token from logits [vocab], by the Gumbel-max trick."""
    if temperature != 0:
        logits = logits + noise.gumbel(seed, position, len(logits))
    return int(logits.argmax())
