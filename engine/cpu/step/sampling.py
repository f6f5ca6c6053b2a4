"""Drawing tokens, and verifying proposals by rejection sampling."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from foredraft.engine.cpu.step import noise
from foredraft.engine.cpu.step.registry import RUNNER, arrays, replaces


def _draw(logits: Any, temperature: float, seed: int, position: int) -> int:
    """Sample from logits that the temperature has already divided. A temperature of 0 is greedy."""
    if temperature:
        logits = logits + noise.gumbel(seed, position, len(logits))
    return int(logits.argmax())


@replaces(f"{RUNNER}.sample.gumbel.gumbel_sample")
def sample(
    logits: Tensor,  # [tokens, vocab]
    expanded_idx_mapping: Tensor,
    temperature: Tensor,
    seed: Tensor,
    pos: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    *rare: Any,
    **options: Any,
) -> Any:
    if (
        rare
        or apply_temperature
        or is_drafting
        or any(v is not None and v is not False for v in options.values())
    ):
        return NotImplemented
    rows, temperatures, seeds = arrays(logits.float(), temperature, seed)
    tokens = [
        _draw(row, temperatures[slot] if slot >= 0 else 0, int(seeds[slot]), position)
        for row, slot, position in zip(rows, expanded_idx_mapping.tolist(), pos.tolist(), strict=False)
    ]
    return torch.tensor(tokens, dtype=torch.int64)


def _verify(
    logits: Any, proposal: list[int], positions: list[int], temperature: float, seed: int
) -> list[int]:
    """One request's committed tokens. Drafts count as one-hot, so each is kept with its own probability."""
    for accepted, (row, token, position) in enumerate(zip(logits, proposal, positions, strict=False)):
        if temperature and token >= 0:
            shifted = row - row.max()
            if shifted[token] - math.log(np.exp(shifted).sum()) > math.log(noise.uniform(seed, position)):
                continue
            row = row.copy()
            row[token] = -np.inf
        drawn = _draw(row, temperature, seed, position)
        if temperature or drawn != token:
            return [*proposal[:accepted], drawn]
    return [*proposal, _draw(logits[-1], temperature, seed, positions[-1])]


@replaces(f"{RUNNER}.spec_decode.rejection_sampler_utils.rejection_sample")
def verify(
    target_logits: Tensor,  # [logits, vocab]
    draft_logits_cache: Any,
    draft_sampled: Tensor,  # [logits]: each request's last token, then its proposal
    cu_num_logits: Tensor,
    pos: Tensor,
    idx_mapping: Tensor,
    expanded_idx_mapping: Tensor,
    expanded_local_pos: Tensor,
    temperature: Tensor,
    seed: Tensor,
    num_speculative_steps: int,
    synthetic_conditional_rates: Tensor | None = None,
    **options: Any,
) -> Any:
    special = ("use_fp64", "use_block_verification", "fly_window_size")
    tensors = (draft_logits_cache, synthetic_conditional_rates, options.get("contexts"))
    if any(map(options.get, special)) or any(tensor is not None for tensor in tensors):
        return NotImplemented
    logits, temperatures, seeds = arrays(target_logits.float(), temperature, seed)
    inputs, positions, starts = draft_sampled.tolist(), pos.tolist(), cu_num_logits.tolist()
    sampled = np.zeros((len(starts) - 1, num_speculative_steps + 1), np.int64)
    counts = np.empty(len(sampled), np.int32)
    for row, slot in enumerate(idx_mapping.tolist()):
        own = slice(starts[row], starts[row + 1])
        tokens = _verify(logits[own], inputs[own][1:], positions[own], temperatures[slot], int(seeds[slot]))
        sampled[row, : len(tokens)], counts[row] = tokens, len(tokens)
    return torch.from_numpy(sampled), torch.from_numpy(counts)
