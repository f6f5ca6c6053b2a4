"""Have a colocated draft model read the tokens that it skipped. `core/backlog.py` decides which.

It is one more pass of the drafter, without a graph, and it fills the drafter's part of the requests' own
blocks. It waits for the device only where the attention backend does so for any prefill.

Relies on vLLM's speculator building attention metadata from its `input_buffers` and from the gathered block
tables, and on its filling those buffers anew for each proposal.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.attn_utils import build_slot_mappings_by_layer
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.standalone_ar.speculator import StandaloneARSpeculator
from vllm.v1.worker.gpu.states import RequestState

from foredraft.engine.marks import TokenRange
from foredraft.engine.worker.skipping import StepAwareSpeculator


class CatchingUpSpeculator(StepAwareSpeculator, StandaloneARSpeculator):
    """A draft model's speculator that reads missed tokens before it drafts. Set `requests` first."""

    requests: RequestState

    @torch.inference_mode()
    def propose(self, input_batch: InputBatch, *args: Any, **kwargs: Any) -> Tensor:  # [requests, length]
        if self.marks is not None and self.marks.catch_up:
            self._read(self.marks.catch_up)
            self.block_tables.gather_block_tables(input_batch.idx_mapping, input_batch.num_reqs_after_padding)
        return super().propose(input_batch, *args, **kwargs)

    def _read(self, ranges: Mapping[str, TokenRange]) -> None:
        """Run the drafter on these requests' ranges, as a batch of their own."""
        # Some attention backends expect a batch's short queries before its long ones.
        request_ids = sorted(ranges, key=lambda request_id: ranges[request_id].end - ranges[request_id].start)
        starts, ends = np.array([ranges[request_id] for request_id in request_ids], np.int32).T
        slots = np.array([self.requests.req_id_to_index[request_id] for request_id in request_ids])
        lengths = ends - starts  # [requests]
        query_starts = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)  # [requests + 1]
        requests = len(request_ids)
        tokens = int(query_starts[-1])

        buffers = self.input_buffers
        host_positions = np.arange(tokens) + (starts - query_starts[:-1]).repeat(lengths)  # [tokens]
        positions = async_tensor_h2d(host_positions, out=self.expanded_positions[:tokens])
        token_slots = async_tensor_h2d(slots.repeat(lengths), self.device, torch.int64)  # [tokens]
        input_ids = self.expanded_input_ids[:tokens]
        input_ids.copy_(self.requests.all_token_ids.gpu[token_slots, positions])
        request_slots = async_tensor_h2d(slots, out=self.idx_mapping[:requests])
        async_tensor_h2d(query_starts, out=buffers.query_start_loc[: requests + 1])
        async_tensor_h2d(np.ascontiguousarray(ends), out=buffers.seq_lens[:requests])

        self.block_tables.gather_block_tables(request_slots, requests)
        slot_mappings = self.block_tables.compute_slot_mappings(
            request_slots,
            buffers.query_start_loc[: requests + 1],
            positions,
            tokens,
            out=self.expanded_slot_mappings,
        )
        attn_metadata = self._build_attn_metadata(
            num_reqs=requests,
            batch_desc=BatchExecutionDescriptor(CUDAGraphMode.NONE, num_tokens=tokens, num_reqs=requests),
            query_start_loc_np=query_starts,
            seq_lens_cpu_upper_bound=torch.tensor(ends),
            step=0,
            slot_mappings=slot_mappings,
        )
        slots_by_layer = build_slot_mappings_by_layer(slot_mappings, self.kv_cache_config)
        self._run_model(input_ids, positions, attn_metadata, slots_by_layer, num_tokens_across_dp=None)
