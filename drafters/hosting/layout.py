"""Lay a pass out as the batch that the target's runner would have handed to its speculator.

Relies on the fields of `InputBatch`, and on captured graphs reading the runner's own input buffers.
"""

from itertools import accumulate, chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from foredraft.drafters.service.model import Work

# Fields that only the target's own sampling reads.
_FOR_SAMPLING = [
    "expanded_idx_mapping",
    "expanded_local_pos",
    "num_draft_tokens_per_req",
    "dcp_local_seq_lens",
    "prefill_len_np",
    "num_computed_prefill_tokens_np",
    "is_padding",
    "logits_indices",
    "cu_num_logits",
    "cu_num_logits_np",
    "has_structured_output_reqs",
    "prompt_lens",
]


def lay_out(
    work: Work, widths: list[int], whole: int, buffers: Any, graphs: Any
) -> tuple[Any, Tensor, Tensor]:
    """The batch, each request's next token, and its number of padding rows.

    Each request gets `widths` rows, and `whole` is the most that a decoding step has. With `graphs`, vLLM's
    manager of them, the batch is padded to a shape that was captured.
    """
    from vllm.v1.worker.gpu.input_batch import InputBatch  # after the worker has set its platform up

    tokens, positions = list[int](), list[int]()
    for (request, count), width in zip(work, widths, strict=True):
        tokens += request.tokens[request.computed : request.computed + count] + [0] * (width - count)
        positions += range(request.computed, request.computed + width)
    slots = np.array([request.slot for request, _ in work], np.intp)
    computed, sizes = (
        np.array([request.computed for request, _ in work], np.int32),
        np.array(widths, np.int32),
    )
    requests, rows, prefilling = len(work), len(tokens), sizes > whole
    all_requests, all_rows = requests, rows
    if graphs is not None:
        longest = None if prefilling.any() else max(widths)
        shape = graphs.dispatch(requests, rows, longest if longest == min(widths) else None, 0, longest)
        all_requests, all_rows = shape.num_reqs or requests, shape.num_tokens
    starts = np.array([0, *accumulate(widths), *[rows] * (all_requests - requests)], np.int32)
    lengths = np.pad(computed + sizes, (0, all_requests - requests))
    following = [request.tokens[request.computed + count] for request, count in work]
    rejected = [width - count for (_, count), width in zip(work, widths, strict=True)]
    filler = [0] * (all_rows - rows)
    columns = (tokens + filler, positions + filler, starts, lengths, slots, following, rejected)
    on_device = torch.from_numpy(np.fromiter(chain(*columns), np.int64)).to(buffers.device)  # one copy
    ids, places, boundaries, ends, indices, upcoming, padding = on_device.split([len(c) for c in columns])
    buffers.query_start_loc[len(starts) :] = rows
    buffers.seq_lens[all_requests:] = 0
    batch = InputBatch(
        req_ids=[str(slot) for slot in slots],
        num_reqs=requests,
        num_reqs_after_padding=all_requests,
        idx_mapping=indices.clone(),  # Triton compiles again for a view that is aligned otherwise
        idx_mapping_np=slots,
        num_scheduled_tokens=sizes,
        num_tokens=rows,
        num_tokens_after_padding=all_rows,
        query_start_loc=buffers.query_start_loc[: len(starts)].copy_(boundaries),
        query_start_loc_np=starts,
        seq_lens=buffers.seq_lens[:all_requests].copy_(ends),
        seq_lens_cpu_upper_bound=torch.from_numpy(lengths),
        num_computed_tokens_np=computed,
        is_prefilling_np=prefilling,
        has_prefill=bool(prefilling.any()),
        decode_graph_eligible=not prefilling.any(),
        input_ids=buffers.input_ids[:all_rows].copy_(ids),
        positions=buffers.positions[:all_rows].copy_(places),
        num_draft_tokens=0,
        **dict.fromkeys(_FOR_SAMPLING),
    )
    return batch, upcoming, padding.int()
