"""Accept each request's drafts for as long as they equal the tokens that the target drew."""

import torch
import triton
import triton.language as tl
from torch import Tensor


def match_reference(drawn: Tensor, inputs: Tensor, starts: Tensor, slots: int) -> tuple[Tensor, Tensor]:
    bounds = starts.numpy()
    rows = bounds[:-1, None] + torch.arange(slots + 1).numpy()
    own = rows < bounds[1:, None]
    tokens, drafts = drawn.numpy()[rows * own] * own, inputs.numpy()[rows * own]
    agrees = (tokens[:, :-1] == drafts[:, 1:]) & own[:, 1:]
    return torch.from_numpy(tokens), torch.from_numpy(1 + agrees.cumprod(1).sum(1)).int()


@triton.jit
def match_kernel(
    drawn: tl.tensor,
    inputs: tl.tensor,
    starts: tl.tensor,
    tokens: tl.tensor,
    counts: tl.tensor,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    request, offsets = tl.program_id(0), tl.arange(0, BLOCK)
    start, end = tl.load(starts + request), tl.load(starts + request + 1)
    rows = start + offsets
    own = tl.load(drawn + rows, mask=rows < end, other=0)
    draft = tl.load(inputs + rows + 1, mask=rows + 1 < end, other=-1)
    tl.store(tokens + request * (SLOTS + 1) + offsets, own, mask=offsets <= SLOTS)
    tl.store(counts + request, 1 + tl.min(tl.where(own == draft, BLOCK, offsets), 0))


def match_on_device(drawn: Tensor, inputs: Tensor, starts: Tensor, slots: int) -> tuple[Tensor, Tensor]:
    requests = len(starts) - 1
    tokens, counts = drawn.new_empty(requests, slots + 1), drawn.new_empty(requests, dtype=torch.int32)
    match_kernel[(requests,)](drawn, inputs, starts, tokens, counts, slots, triton.next_power_of_2(slots + 1))
    return tokens, counts


def match(drawn: Tensor, inputs: Tensor, starts: Tensor, slots: int) -> tuple[Tensor, Tensor]:
    """Each request's tokens [requests, slots + 1], and how many of them it commits.

    A request's rows run from its entry in `starts` to the next. `inputs` has its last token and then its
    drafts, and `drawn` the token that the target drew after each.
    """
    return (match_reference if drawn.is_cpu else match_on_device)(drawn, inputs, starts, slots)
