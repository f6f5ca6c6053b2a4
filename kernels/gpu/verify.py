"""Accept each request's drafts for as long as they equal the tokens that the target drew.

A request has one row for its last committed token and one for each draft. The target draws a token after
every row, so a draft is accepted if it equals the token drawn one row earlier:

    inputs   last  A  B  C
    drawn    A     B  X  Y     commits A, B and the target's own X
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor


def match(
    drawn: Tensor,  # [rows]: the token that the target drew after each input
    inputs: Tensor,  # [rows]: each request's last token, and then its drafts
    starts: Tensor,  # [requests + 1]: a request's rows run from its entry to the next
    slots: int,  # the most drafts that a request can have
) -> tuple[Tensor, Tensor]:
    """Each request's drawn tokens [requests, slots + 1], and how many of them it commits [requests]."""
    if drawn.is_cpu:
        return match_reference(drawn, inputs, starts, slots)
    return match_on_device(drawn, inputs, starts, slots)


def match_reference(drawn: Tensor, inputs: Tensor, starts: Tensor, slots: int) -> tuple[Tensor, Tensor]:
    """`match` in NumPy."""
    bounds = starts.numpy()
    rows = bounds[:-1, None] + np.arange(slots + 1)  # [requests, slots + 1]
    in_request = rows < bounds[1:, None]
    rows = np.where(in_request, rows, 0)
    tokens = np.where(in_request, drawn.numpy()[rows], 0)
    drafts = inputs.numpy()[rows[:, 1:]]  # [requests, slots]
    agrees = (tokens[:, :-1] == drafts) & in_request[:, 1:]
    accepted = agrees.cumprod(axis=1).sum(axis=1)  # the length of each leading run of agreement
    return torch.from_numpy(tokens), torch.from_numpy(accepted + 1).int()


def match_on_device(drawn: Tensor, inputs: Tensor, starts: Tensor, slots: int) -> tuple[Tensor, Tensor]:
    """`match` in one Triton launch."""
    requests = len(starts) - 1
    tokens = drawn.new_empty(requests, slots + 1)
    counts = drawn.new_empty(requests, dtype=torch.int32)
    block = triton.next_power_of_2(slots + 1)
    match_kernel[(requests,)](drawn, inputs, starts, tokens, counts, slots, block)
    return tokens, counts


@triton.jit
def match_kernel(
    drawn: tl.tensor,  # [rows]
    inputs: tl.tensor,  # [rows]
    starts: tl.tensor,  # [requests + 1]
    tokens: tl.tensor,  # [requests, SLOTS + 1], written
    counts: tl.tensor,  # [requests], written
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Match one request in each program."""
    request = tl.program_id(0)
    offsets = tl.arange(0, BLOCK)
    start = tl.load(starts + request)
    end = tl.load(starts + request + 1)
    rows = start + offsets
    target_tokens = tl.load(drawn + rows, mask=rows < end, other=0)
    drafts = tl.load(inputs + rows + 1, mask=rows + 1 < end, other=-1)  # no token equals -1
    tl.store(tokens + request * (SLOTS + 1) + offsets, target_tokens, mask=offsets <= SLOTS)
    first_mismatch = tl.min(tl.where(target_tokens == drafts, BLOCK, offsets), 0)
    tl.store(counts + request, first_mismatch + 1)
