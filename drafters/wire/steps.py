"""Between the tensors of a target's step and the session's lists. Only `read_step` waits for the device.

A step computes some tokens of each request: a chunk of its prompt, or its last token and its drafts. Those
that the verifier did not reject are the kept tokens, which the drafter must be told of.

Relies on the fields of vLLM's `InputBatch`, and on `RequestState` keeping each request's tokens.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.states import RequestState

EMPTY = -1  # vLLM's mark for a draft slot without a draft
UNKNOWN_CONFIDENCE = -1.0


class Progress(NamedTuple):
    """What one step did for one request."""

    request: str
    start: int  # the position of the first kept token
    kept: list[int]  # the tokens that the target computed and did not reject
    sampled: int | None  # the token that follows them, or None in the middle of a prefill
    row: int  # of the first kept token, in the step's packed features


class Reading(NamedTuple):
    """One step, as the host sees it."""

    progress: list[Progress]
    skipped: dict[str, list[int]]  # by request: the tokens of earlier steps that were not read


def kept_rows(batch: "InputBatch", num_rejected: Tensor) -> Tensor:
    """The step's rows that were not rejected, in order, as int32 [tokens].

    Only the device knows how many they are, so filler follows them.
    """
    requests = batch.num_reqs
    tokens = batch.num_tokens
    rejected_so_far = num_rejected.cumsum(0)  # [requests], up to the end of each
    kept_so_far = batch.query_start_loc[1 : requests + 1] - rejected_so_far  # [requests]
    places = torch.arange(tokens, device=num_rejected.device)  # [tokens], in the result
    owners = torch.searchsorted(kept_so_far, places, right=True).clamp(max=requests - 1)  # [tokens]
    rejected_before = (rejected_so_far - num_rejected)[owners]  # [tokens]
    return (places + rejected_before).clamp(max=tokens - 1).int()


def read_step(
    batch: "InputBatch",
    num_sampled: Tensor,  # [requests]
    num_rejected: Tensor,  # [requests]
    states: "RequestState",
    known: Mapping[str, int],
) -> Reading:
    """Read the verifier's results in one copy from the device.

    `known` has the requests that took steps which were not read, each with the number of its tokens that the
    host has. Their other tokens come from the runner's history, in the same copy.
    """
    histories = _unread_histories(batch, states, known)
    last_tokens, first_rows, lengths, sampled_counts, rejected_counts, tokens, *unread = _to_lists(
        [
            states.last_sampled_tokens[batch.idx_mapping, 0],  # [requests]
            batch.query_start_loc,  # [requests + 1]
            batch.seq_lens,  # [requests]
            num_sampled,
            num_rejected,
            batch.input_ids,  # [tokens]
            *histories.values(),
        ]
    )

    progress: list[Progress] = []
    packed_row = 0
    for index, name in enumerate(batch.req_ids):
        first_row = first_rows[index]
        end_row = first_rows[index + 1]
        start = lengths[index] - (end_row - first_row)
        kept = tokens[first_row : end_row - rejected_counts[index]]
        sampled = last_tokens[index] if sampled_counts[index] else None
        progress.append(Progress(name, start, kept, sampled, packed_row))
        packed_row += len(kept)

    skipped: dict[str, list[int]] = {}
    for index, history in zip(histories, unread, strict=True):
        name = progress[index].request
        missing = max(progress[index].start - known[name], 0)
        skipped[name] = history[:missing]
    return Reading(progress, skipped)


def _unread_histories(
    batch: "InputBatch", states: "RequestState", known: Mapping[str, int]
) -> dict[int, Tensor]:
    """The tokens after the known ones, by the request's index in the batch.

    They end at the scheduler's count of computed tokens. That may run ahead of the device's count but never
    behind it, so a history may be too long and is never too short.
    """
    histories: dict[int, Tensor] = {}
    if not known:
        return histories
    for index, name in enumerate(batch.req_ids):
        if name in known:
            slot = batch.idx_mapping_np[index]
            end = batch.num_computed_tokens_np[index]
            histories[index] = states.all_token_ids.gpu[slot, known[name] : end]
    return histories


def _to_lists(vectors: list[Tensor]) -> list[list[int]]:
    """Each vector as a list, for the price of one copy from the device."""
    values = torch.cat(vectors).tolist()
    bounds = accumulate((vector.shape[0] for vector in vectors), initial=0)
    return [values[start:end] for start, end in pairwise(bounds)]


def to_slots(
    proposals: Sequence[Sequence[float]], slots: int, device: torch.device, empty: float = EMPTY
) -> Tensor:
    """Drafts or their confidences as [requests, slots] on the device, with `empty` after a short proposal.

    The result is int64 if `empty` is an integer, and float32 otherwise.
    """
    padding = [empty] * slots
    rows = [row if len(row) == slots else [*row, *padding[len(row) :]] for row in proposals]
    dtype = torch.int64 if isinstance(empty, int) else torch.float32
    # A copy from pinned memory does not wait for the device. PyTorch reuses the buffer once it is done.
    staged = torch.empty(len(rows), slots, dtype=dtype, pin_memory=device.type != "cpu")
    staged.numpy()[:] = rows
    return staged.to(device, non_blocking=True)
