"""vLLM's own speculator, hosted without its target, with its checkpoint formats, graphs and kernels.

vLLM's engine core loads the drafter, sizes its KV cache and captures its graphs. Its scheduler then stays
idle: each pass here lays out the batch that the target's runner would have handed to `propose`. Relies on
the fields of `InputBatch`, and on the speculator finding its blocks in the runner's block tables.
"""

from collections.abc import Iterator
from itertools import accumulate, chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.model_executor.models import ModelRegistry
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor import Executor
from vllm.v1.kv_cache_interface import AttentionSpec

from foredraft.drafters.absent_target import AbsentTarget
from foredraft.drafters.batcher import Work
from foredraft.drafters.state import Capacity, DraftRequest

ModelRegistry.register_model(AbsentTarget.__name__, AbsentTarget)


class HostedSpeculator:
    """Build and use it on one thread."""

    def __init__(self, vllm_config: Any) -> None:
        self._core = EngineCore(vllm_config, Executor.get_class(vllm_config), collect_stats=False)
        self._runner = runner = self._core.model_executor.driver_worker.worker.model_runner
        group, *others = runner.kv_cache_config.kv_cache_groups
        if others or not all(isinstance(spec, AttentionSpec) for spec in group.kv_cache_specs.values()):
            raise ValueError(
                "speculation.model: a recurrent drafter cannot roll back remotely; use `placement: colocated`"
            )
        self.device: torch.device = runner.device
        self.capacity = Capacity(
            slots=runner.max_num_reqs,
            blocks=runner.kv_cache_config.num_blocks - 1,
            block_size=group.block_size,
            context=runner.max_model_len,
            vocab=min(runner.vocab_size, runner.speculator.vocab_size),
            length=runner.num_speculative_steps,
            pass_tokens=runner.max_num_tokens,
        )
        self._has_graphs = vllm_config.compilation_config.cudagraph_mode.has_full_cudagraphs()
        self._greedy = torch.zeros(runner.max_num_reqs, device=self.device)
        self._seeds = torch.zeros(runner.max_num_reqs, dtype=torch.int64, device=self.device)

    @torch.inference_mode()
    def draft(self, work: Work, length: int) -> list[list[int]]:
        runner = self._runner
        counts = [count for _, count in work]
        # Graphs exist for batches in which every request has a whole proposal, so pad with "rejected" rows.
        whole = self.capacity.length + 1
        padded = (
            self._has_graphs and max(counts) <= whole and len(work) * (whole + 1) <= self.capacity.pass_tokens
        )
        widths = [whole] * len(work) if padded else counts
        batch, following, rejected = self._lay_out(work, widths)
        runner.req_states.last_sampled_tokens[batch.idx_mapping, 0] = following
        self._map_blocks(work, batch.idx_mapping)
        hidden_states = self._features(work, widths)
        with runner.draft_context():
            drafts = runner.speculator.propose(
                input_batch=batch,
                attn_metadata=None,
                slot_mappings=None,
                last_hidden_states=hidden_states[-1] if hidden_states else None,
                aux_hidden_states=hidden_states or None,
                num_sampled=torch.ones_like(rejected),
                num_rejected=rejected,
                last_sampled=runner.req_states.last_sampled_tokens,
                next_prefill_tokens=runner.req_states.next_prefill_tokens,
                temperature=self._greedy,
                seeds=self._seeds,
                num_speculative_tokens=length,
            )
        # Reading the whole tensor waits for the device even at length 0, before its inputs are used again.
        return [row[:length] for row in drafts.tolist()]

    def warm_up(self) -> None:
        """Compile and capture now, and not against a target's deadline. Block 0 holds nothing."""
        capacity = self.capacity
        longest = min(capacity.context - capacity.length - 2, capacity.pass_tokens - 1)
        sizes = (1,) if self.device.type == "cpu" else (1, 14, 30, 62, 126, 254, 510)
        for count in (size for size in sizes if size <= longest):
            blocks = [0] * -(-(count + capacity.length + 2) // capacity.block_size)
            self.draft(
                [(DraftRequest((None, 0), 0, [0] * (count + 1), backlog=count, blocks=blocks), count)],
                capacity.length,
            )

    def _lay_out(self, work: Work, widths: list[int]) -> tuple[Any, Tensor, Tensor]:
        """The batch, each request's next token, and its number of padding rows."""
        from vllm.v1.worker.gpu.input_batch import InputBatch  # after the worker has set its platform up

        def column(name: str) -> Iterator[int]:
            return (getattr(request, name) for request, _ in work)

        tokens, positions = list[int](), list[int]()
        for (request, count), width in zip(work, widths, strict=True):
            tokens += request.tokens[request.computed : request.computed + count] + [0] * (width - count)
            positions += range(request.computed, request.computed + width)
        slots, computed, sizes = (
            np.fromiter(column("slot"), np.intp),
            np.fromiter(column("computed"), np.int32),
            np.array(widths, np.int32),
        )
        starts, lengths = np.array([0, *accumulate(widths)], np.int32), computed + sizes
        following = [request.tokens[request.computed + count] for request, count in work]
        rejected = [width - count for (_, count), width in zip(work, widths, strict=True)]
        columns = (tokens, positions, slots, starts, lengths, following, rejected)
        on_device = torch.from_numpy(np.fromiter(chain(*columns), np.int64)).to(self.device)  # one copy
        ids, places, indices, boundaries, ends, upcoming, padding = on_device.split([len(c) for c in columns])

        requests, prefilling = len(work), sizes > self.capacity.length + 1
        batch = InputBatch(
            req_ids=[str(slot) for slot in slots],
            num_reqs=requests,
            num_reqs_after_padding=requests,
            idx_mapping=indices.clone(),  # Triton compiles again for a view that is aligned otherwise
            idx_mapping_np=slots,
            num_scheduled_tokens=sizes,
            num_tokens=len(tokens),
            num_tokens_after_padding=len(tokens),
            query_start_loc=boundaries.int(),
            query_start_loc_np=starts,
            seq_lens=ends.int(),
            seq_lens_cpu_upper_bound=torch.from_numpy(lengths),
            num_computed_tokens_np=computed,
            is_prefilling_np=prefilling,
            has_prefill=bool(prefilling.any()),
            decode_graph_eligible=not prefilling.any(),
            input_ids=ids.int(),
            positions=places.clone(),
            num_draft_tokens=0,
            **dict.fromkeys(_FOR_SAMPLING),
        )
        return batch, upcoming, padding.int()

    def _map_blocks(self, work: Work, slots: Tensor) -> None:
        tables = self._runner.block_tables
        for request, _ in work:
            if fresh := request.blocks[request.blocks_mapped :]:
                tables.append_block_ids(request.slot, (fresh,), overwrite=not request.blocks_mapped)
                request.blocks_mapped = len(request.blocks)
        tables.apply_staged_writes()
        tables.gather_block_tables(slots, len(work))

    def _features(self, work: Work, widths: list[int]) -> list[Tensor]:
        """The target's hidden states, each [tokens, width], with zeros where it sent none."""
        out = None
        for (request, count), row in zip(work, accumulate(widths, initial=0), strict=False):
            if request.features is not None:
                features, first, rows = request.features
                if out is None:
                    out = features.new_zeros(len(features), sum(widths), features.shape[2])
                missing, skipped = max(request.backlog - rows, 0), max(rows - request.backlog, 0)
                if missing < count and features.shape[::2] == out.shape[::2]:
                    out[:, row + missing : row + count] = features[:, first + skipped :][:, : count - missing]
        return [] if out is None else list(out)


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
