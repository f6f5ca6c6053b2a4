"""Between the tensors of a target's step and the session's lists."""

from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

EMPTY = -1  # vLLM's mark for a draft slot without a draft


class Progress(NamedTuple):
    """What one step did for one request."""

    request: str
    start: int  # the position of `kept`
    kept: list[int]  # the tokens that the target computed and did not reject
    sampled: int | None  # the token that follows them, or None in the middle of a prefill
    row: int  # of the first kept token, in the step's hidden states


def read_progress(
    batch: Any, num_sampled: Tensor, num_rejected: Tensor, last_sampled: Tensor
) -> list[Progress]:
    """From vLLM's `InputBatch` and the verifier's results, in one copy from the device."""
    columns = (batch.query_start_loc, batch.seq_lens, num_sampled, num_rejected, batch.input_ids)
    values = torch.cat([last_sampled[batch.idx_mapping, 0], *columns]).tolist()
    ends = list(accumulate((len(batch.req_ids), *(column.shape[0] for column in columns)), initial=0))
    last, rows, lengths, sampled, rejected, tokens = (values[start:end] for start, end in pairwise(ends))
    return [
        Progress(name, length - (end - row), tokens[row : end - dropped], token if any_sampled else None, row)
        for name, (row, end), length, any_sampled, dropped, token in zip(
            batch.req_ids, pairwise(rows), lengths, sampled, rejected, last, strict=False
        )
    ]


def to_slots(proposals: list[list[Any]], slots: int, device: torch.device, empty: float = EMPTY) -> Tensor:
    """[requests, slots], with `empty` after a shorter proposal, in int64 or float32 as `empty` is."""
    rows = [
        drafts if len(drafts) == slots else drafts + [empty] * (slots - len(drafts)) for drafts in proposals
    ]
    return torch.from_numpy(np.array(rows, np.int64 if isinstance(empty, int) else np.float32)).to(device)
