"""Between the tensors of a target's step and the session's lists. Only `read_step` waits for the device."""

from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.states import RequestState

EMPTY = -1  # vLLM's mark for a draft slot without a draft


class Progress(NamedTuple):
    """What one step did for one request."""

    request: str
    start: int  # the position of `kept`
    kept: list[int]  # the tokens that the target computed and did not reject
    sampled: int | None  # the token that follows them, or None in the middle of a prefill
    row: int  # of the first kept token, in the step's packed features


class Reading(NamedTuple):
    """One step, as the host sees it."""

    progress: list[Progress]
    skipped: dict[str, list[int]]  # by request: the tokens of earlier steps that were not read


def kept_rows(batch: "InputBatch", num_rejected: Tensor) -> Tensor:
    """[tokens]: the rows that were not rejected, in order, then filler. Only the device knows how many."""
    requests, tokens = batch.num_reqs, batch.num_tokens
    rejected_so_far = num_rejected.cumsum(0)
    kept_so_far = batch.query_start_loc[1 : requests + 1] - rejected_so_far
    places = torch.arange(tokens, device=num_rejected.device)
    owners = torch.searchsorted(kept_so_far, places, right=True).clamp(max=requests - 1)
    rejected_before = (rejected_so_far - num_rejected)[owners]
    return (places + rejected_before).clamp(max=tokens - 1).int()


def read_step(
    batch: "InputBatch",
    num_sampled: Tensor,
    num_rejected: Tensor,
    states: "RequestState",
    known: Mapping[str, int],
) -> Reading:
    """Read the verifier's results in one copy from the device.

    `known` has the requests that took steps which were not read, each with the number of its tokens that the
    host has. The rest come from the runner's history, in the same copy.
    """
    behind = [(index, name) for index, name in enumerate(batch.req_ids) if name in known] if known else []
    # The scheduler's count of computed tokens may run ahead of the device's, but never behind.
    histories = [
        states.all_token_ids.gpu[
            batch.idx_mapping_np[index], known[name] : batch.num_computed_tokens_np[index]
        ]
        for index, name in behind
    ]
    last_sampled = states.last_sampled_tokens[batch.idx_mapping, 0]
    columns = [
        last_sampled,
        batch.query_start_loc,
        batch.seq_lens,
        num_sampled,
        num_rejected,
        batch.input_ids,
    ]
    columns += histories
    values = torch.cat(columns).tolist()
    bounds = accumulate((column.shape[0] for column in columns), initial=0)
    last, rows, lengths, sampled, rejected, tokens, *earlier = (values[a:b] for a, b in pairwise(bounds))

    progress, packed_row = [], 0
    for index, name in enumerate(batch.req_ids):
        first, end = rows[index], rows[index + 1]
        kept = tokens[first : end - rejected[index]]
        following = last[index] if sampled[index] else None
        progress.append(Progress(name, lengths[index] - (end - first), kept, following, packed_row))
        packed_row += len(kept)
    skipped = {
        name: history[: max(progress[index].start - known[name], 0)]
        for (index, name), history in zip(behind, earlier, strict=True)
    }
    return Reading(progress, skipped)


def to_slots(proposals: list[list[Any]], slots: int, device: torch.device, empty: float = EMPTY) -> Tensor:
    """[requests, slots], with `empty` after a shorter proposal, in int64 or float32 as `empty` is."""
    dtype = torch.int64 if isinstance(empty, int) else torch.float32
    # A copy from pinned memory does not wait for the device. PyTorch reuses the buffer once it is done.
    staged = torch.empty(len(proposals), slots, dtype=dtype, pin_memory=device.type != "cpu")
    staged.numpy()[:] = [
        drafts if len(drafts) == slots else drafts + [empty] * (slots - len(drafts)) for drafts in proposals
    ]
    return staged.to(device, non_blocking=True)
