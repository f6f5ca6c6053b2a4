"""Sample the features of the requests that the replica has marked, for a drafter to learn from.

The step loop only starts a copy of those requests' rows to the host, and never waits for the device. The
thread of `assembling.py` does the rest.

Relies on `InputBatch.num_scheduled_tokens` bounding each request's rows, and on the rejected rows of a
request being its last.
"""

import logging
from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.worker.gpu.input_batch import InputBatch

from foredraft.drafters.learning.examples import MOST_STEP_ROWS, SAMPLE_KEY
from foredraft.engine.worker.assembling import Assembler, SampledRequest, SampledRows
from foredraft.telemetry.guard import Guard

logger = logging.getLogger(__name__)


class FeatureSampler:
    """Rank 0's sampler. A fault in it costs examples, and never a step."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._requests: dict[str, SampledRequest] = {}
        self._assembler = Assembler(device)
        self._guard = Guard(logger, "Lost the sampled features of a step")

    def add_requests(self, new_requests: Sequence[NewRequestData]) -> None:
        """Take up those that are marked. One that resumes after preemption keeps what it has."""
        for new in new_requests:
            options = new.sampling_params
            most_tokens = (options.extra_args or {}).get(SAMPLE_KEY) if options else None
            is_text = new.prompt_embeds is None and not new.mm_features
            if options and most_tokens and is_text and new.prompt_token_ids:
                sampled = SampledRequest.of(new.req_id, new.prompt_token_ids, options.max_tokens, most_tokens)
                self._requests.setdefault(new.req_id, sampled)

    def finish_requests(self, request_ids: Collection[str]) -> None:
        for request_id in self._requests.keys() & request_ids:
            self._assembler.finish(self._requests.pop(request_id))

    def sample(self, batch: InputBatch, hidden_states: Sequence[Tensor], num_rejected: Tensor) -> None:
        """Start to copy the marked requests' rows of `hidden_states`, each of which is [tokens, width]."""
        if not self._requests or not self._assembler.has_room():
            return
        with self._guard:
            requests, indices, offsets = self._choose_rows(batch)
            if requests:
                self._copy(batch, hidden_states, num_rejected, requests, indices, offsets)

    def _choose_rows(self, batch: InputBatch) -> tuple[list[SampledRequest], list[int], list[range]]:
        """Return the requests to sample, their indices in the batch, and which of their own rows to take."""
        requests: list[SampledRequest] = []
        indices: list[int] = []
        offsets: list[range] = []
        room = MOST_STEP_ROWS
        for index, request_id in enumerate(batch.req_ids):
            request = self._requests.get(request_id)
            if request is None:
                continue
            # This is exact in a prefill. After one it may run a little ahead, which only ends a sample early.
            position = int(batch.num_computed_tokens_np[index])
            scheduled = int(batch.num_scheduled_tokens[index])
            wanted = range(max(request.first - position, 0), min(request.end - position, scheduled))
            if 0 < len(wanted) <= room:
                room -= len(wanted)
                requests.append(request)
                indices.append(index)
                offsets.append(wanted)
        return requests, indices, offsets

    def _copy(
        self,
        batch: InputBatch,
        hidden_states: Sequence[Tensor],
        num_rejected: Tensor,  # [requests]
        requests: list[SampledRequest],
        indices: list[int],
        offsets: list[range],
    ) -> None:
        counts = [len(wanted) for wanted in offsets]
        staged = torch.empty(2, sum(counts), dtype=torch.int64, pin_memory=self._device.type != "cpu")
        staged.numpy()[0] = np.repeat(indices, counts)
        staged.numpy()[1] = [offset for wanted in offsets for offset in wanted]
        owners, own_offsets = staged.to(self._device, non_blocking=True)  # each [rows]

        # Under adaptive verification, only the device knows where each request's rows begin and end.
        rows = batch.query_start_loc[owners] + own_offsets
        is_kept = rows < batch.query_start_loc[1:][owners] - num_rejected[owners]
        rows = rows.clamp(max=batch.num_tokens - 1)
        facts = torch.stack([is_kept.long(), batch.positions[rows], batch.input_ids[rows].long()])
        features = torch.cat([states.index_select(0, rows) for states in hidden_states], dim=1)

        host_facts = facts.to("cpu", non_blocking=True)
        host_features = features.bfloat16().to("cpu", non_blocking=True)
        arrived = torch.cuda.Event(blocking=True)
        arrived.record()
        self._assembler.add(SampledRows(requests, counts, host_facts, host_features, arrived))
