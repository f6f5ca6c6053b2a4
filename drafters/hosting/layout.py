"""Lay a pass out as the batch that the target's runner would have handed to its speculator.

A pass has a row for each token that it computes. Graphs are captured only for certain shapes, so a pass may
be padded twice: each request with dead rows, which the speculator is told were rejected, and the whole batch
up to the next captured size.

Relies on the fields of `InputBatch`, and on captured graphs reading the runner's own input buffers.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.config.compilation import decode_cudagraph_capture_max_tokens

from foredraft.drafters.service.model import PassWork

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager
    from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers

# The fields of `InputBatch` that only the target's own sampling reads. They are left as None.
_ONLY_FOR_SAMPLING: dict[str, Any] = {
    "expanded_idx_mapping": None,
    "expanded_local_pos": None,
    "num_draft_tokens_per_req": None,
    "dcp_local_seq_lens": None,
    "prefill_len_np": None,
    "num_computed_prefill_tokens_np": None,
    "is_padding": None,
    "logits_indices": None,
    "cu_num_logits": None,
    "cu_num_logits_np": None,
    "has_structured_output_reqs": None,
    "prompt_lens": None,
}


@dataclass(frozen=True)
class GraphLimits:
    """The passes that are worth padding to the shape of a graph."""

    decode_rows: int  # of each request in such a pass: its last token and a whole proposal
    drafting_rows: int  # those that the speculator adds to each request
    most_requests: int = 0
    most_rows: int = 0

    @classmethod
    def of(cls, vllm_config: VllmConfig, longest_proposal: int) -> "GraphLimits":
        """The limits of an engine whose graphs have been captured."""
        compilation = vllm_config.compilation_config
        speculation = vllm_config.speculative_config
        assert speculation is not None
        decode_rows = longest_proposal + 1
        drafting_rows = speculation.max_num_new_slots_for_drafting
        has_graphs = compilation.cudagraph_mode.has_full_cudagraphs()
        if not has_graphs or speculation.speculator_config.parallel_drafting:
            return cls(decode_rows, drafting_rows)
        assert compilation.max_decode_cudagraph_capture_requests is not None
        return cls(
            decode_rows=decode_rows,
            drafting_rows=drafting_rows,
            most_requests=compilation.max_decode_cudagraph_capture_requests,
            most_rows=decode_cudagraph_capture_max_tokens(compilation),
        )

    def row_counts(self, work: PassWork) -> list[int]:
        """How many rows each request gets.

        Graphs exist for batches in which each request has a whole proposal. So where there is a graph, each
        gets that many rows, and elsewhere one for each of its tokens.
        """
        token_counts = [count for _, count in work]
        padded_rows = len(work) * (self.decode_rows + self.drafting_rows)
        has_graph = (
            max(token_counts) <= self.decode_rows
            and len(work) <= self.most_requests
            and padded_rows <= self.most_rows
        )
        return [self.decode_rows] * len(work) if has_graph else token_counts


@dataclass(slots=True)
class PassInputs:
    """A pass, on the device."""

    batch: "InputBatch"
    next_tokens: Tensor  # [requests]: the token after each request's rows, from which drafting starts
    dead_rows: Tensor  # [requests]: how many of each request's rows are padding


def lay_out(
    work: PassWork,
    row_counts: list[int],
    decode_rows: int,
    buffers: "InputBuffers",
    graphs: "CudaGraphManager | None",
) -> PassInputs:
    """Write a pass into the runner's `buffers`, with `row_counts` rows for its requests.

    A request with more than `decode_rows` rows counts as a prefill. With `graphs`, the batch is padded to a
    shape that was captured.
    """
    from vllm.v1.worker.gpu.input_batch import InputBatch  # after the worker has set its platform up

    slots = np.array([request.slot for request, _ in work], np.intp)  # [requests]
    computed = np.array([request.computed for request, _ in work], np.int32)  # [requests]
    scheduled = np.array(row_counts, np.int32)  # [requests]
    is_prefilling = scheduled > decode_rows  # [requests]
    has_prefill = bool(is_prefilling.any())

    rows = sum(row_counts)
    padded_requests, padded_rows = _padded_shape(row_counts, has_prefill, graphs)
    extra_requests = padded_requests - len(work)
    starts = np.array([0, *accumulate(row_counts)] + [rows] * extra_requests, np.int32)  # [padded + 1]
    seq_lens = np.pad(computed + scheduled, (0, extra_requests))  # [padded requests]
    host = _token_columns(work, row_counts, padded_rows)

    columns = (host.tokens, host.positions, starts, seq_lens, slots, host.next_tokens, host.dead_rows)
    on_device = _in_one_copy(columns, buffers.device)
    tokens, positions, device_starts, device_seq_lens, device_slots, next_tokens, dead_rows = on_device
    buffers.query_start_loc[len(starts) :] = rows
    buffers.seq_lens[padded_requests:] = 0
    batch = InputBatch(
        req_ids=[str(slot) for slot in slots],
        num_reqs=len(work),
        num_reqs_after_padding=padded_requests,
        idx_mapping=device_slots.clone(),  # Triton compiles again for a view that is aligned otherwise
        idx_mapping_np=slots,
        num_scheduled_tokens=scheduled,
        num_tokens=rows,
        num_tokens_after_padding=padded_rows,
        query_start_loc=buffers.query_start_loc[: len(starts)].copy_(device_starts),
        query_start_loc_np=starts,
        seq_lens=buffers.seq_lens[:padded_requests].copy_(device_seq_lens),
        seq_lens_cpu_upper_bound=torch.from_numpy(seq_lens),
        num_computed_tokens_np=computed,
        is_prefilling_np=is_prefilling,
        has_prefill=has_prefill,
        decode_graph_eligible=not has_prefill,
        input_ids=buffers.input_ids[:padded_rows].copy_(tokens),
        positions=buffers.positions[:padded_rows].copy_(positions),
        num_draft_tokens=0,
        **_ONLY_FOR_SAMPLING,
    )
    return PassInputs(batch, next_tokens, dead_rows.int())


@dataclass(slots=True)
class _TokenColumns:
    """The tokens of a pass, on the host."""

    tokens: list[int]  # [padded rows]
    positions: list[int]  # [padded rows]
    next_tokens: list[int]  # [requests]
    dead_rows: list[int]  # [requests]


def _token_columns(work: PassWork, row_counts: list[int], padded_rows: int) -> _TokenColumns:
    """Read each request's tokens. A row of padding gets token 0."""
    columns = _TokenColumns(tokens=[], positions=[], next_tokens=[], dead_rows=[])
    for (request, count), row_count in zip(work, row_counts, strict=True):
        start = request.computed
        dead_rows = row_count - count
        columns.tokens += request.tokens[start : start + count] + [0] * dead_rows
        columns.positions += range(start, start + row_count)
        columns.next_tokens.append(request.tokens[start + count])
        columns.dead_rows.append(dead_rows)
    filler = [0] * (padded_rows - len(columns.tokens))
    columns.tokens += filler
    columns.positions += filler
    return columns


def _padded_shape(
    row_counts: list[int], has_prefill: bool, graphs: "CudaGraphManager | None"
) -> tuple[int, int]:
    """The requests and the rows of the graph that will run the pass, or its own if there is none."""
    requests = len(row_counts)
    rows = sum(row_counts)
    if graphs is None:
        return requests, rows
    longest = None if has_prefill else max(row_counts)
    is_uniform = longest == min(row_counts)
    shape = graphs.dispatch(
        num_reqs=requests,
        num_tokens=rows,
        uniform_token_count=longest if is_uniform else None,
        num_active_loras=0,
        max_query_len=longest,
    )
    return shape.num_reqs or requests, shape.num_tokens


def _in_one_copy(columns: Sequence[Collection[int]], device: torch.device) -> tuple[Tensor, ...]:
    """Copy all the columns to `device` at once, and return a view of each."""
    joined = np.fromiter(chain.from_iterable(columns), np.int64)
    on_device = torch.from_numpy(joined).to(device)
    return on_device.split_with_sizes([len(column) for column in columns])


def gather_features(work: PassWork, row_counts: list[int], padded_rows: int, device: torch.device) -> Tensor:
    """The target's features for each row of a pass, [padded rows, feature width].

    A request's features are runs of rows in the tensors of the frames that brought them. Those tensors are
    joined, so that one gather serves however many requests there are. A padding row gets row 0.
    """
    frames = {id(run.tensor): run.tensor for request, _ in work for run in request.features}
    frame_starts = dict(zip(frames, accumulate(map(len, frames.values()), initial=0), strict=False))

    index: list[int] = []
    for (request, count), row_count in zip(work, row_counts, strict=True):
        end = len(index) + count  # its runs may hold more of its backlog than this pass takes
        for frame, first, rows in request.features:
            start = frame_starts[id(frame)] + first
            index += range(start, start + min(rows, end - len(index)))
        index += [0] * (row_count - count)
    index += [0] * (padded_rows - len(index))

    tensors: list[Tensor] = list(frames.values())
    joined = torch.cat(tensors) if len(tensors) > 1 else tensors[0]
    return joined[torch.tensor(index).to(device)]
