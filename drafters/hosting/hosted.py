"""vLLM's own speculator, hosted without its target, with its checkpoint formats, graphs and kernels.

vLLM's engine core loads the drafter, sizes its KV cache and captures its graphs. Its scheduler then stays
idle: each pass here lays out the batch that the target's runner would have handed to `propose`. Relies on
the speculator finding its blocks in the runner's block tables.
"""

from collections.abc import Sequence
from itertools import accumulate, chain, islice
from typing import Any

import torch
from torch import Tensor
from vllm.config.compilation import decode_cudagraph_capture_max_tokens
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor import Executor
from vllm.v1.kv_cache_interface import AttentionSpec

from foredraft.cluster.policies.overlap import CANDIDATES, Candidates
from foredraft.drafters.hosting.layout import lay_out
from foredraft.drafters.service.model import Work
from foredraft.drafters.service.state import Capacity, DraftRequest, Rows
from foredraft.drafters.wire.drafts import Drafts
from foredraft.drafters.wire.features import from_payload
from foredraft.drafters.wire.projection import is_projected
from foredraft.drafters.wire.protocol import Features
from foredraft.kernels.gpu.transfer import packed_row_bytes

_SURVEY_ROWS = 32  # of logits at a time, since vLLM has set no memory aside for them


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
        speculator, speculation = runner.speculator, vllm_config.speculative_config
        self._combines = speculation.uses_aux_hidden_states and not is_projected(vllm_config)
        self._settings = vllm_config.additional_config["foredraft"]
        self._sources, self._source_width = 1, speculator.hidden_size
        if self._combines:
            self._sources = len(runner.model.read_layers)
            self._source_width = vllm_config.model_config.get_hidden_size()
        width = self._sources * self._source_width if speculation.uses_target_hidden_states else 0
        self.capacity = Capacity(
            slots=vllm_config.scheduler_config.max_num_active_seqs or runner.max_num_reqs,
            blocks=runner.kv_cache_config.num_blocks - 1,
            block_size=group.block_size,
            context=runner.max_model_len,
            vocab=min(runner.vocab_size, runner.speculator.vocab_size),
            length=runner.num_speculative_steps,
            pass_tokens=runner.max_num_tokens,
            feature_width=width,
        )
        compilation = vllm_config.compilation_config
        self._padded_requests = self._padded_rows = 0  # the largest batch worth padding to a graph's shape
        if (
            compilation.cudagraph_mode.has_full_cudagraphs()
            and not speculation.speculator_config.parallel_drafting
        ):
            self._padded_requests = compilation.max_decode_cudagraph_capture_requests
            self._padded_rows = decode_cudagraph_capture_max_tokens(compilation)
        # EAGLE-3 and MTP take their first step on the target's batch, so that must have a graph's shape.
        self._graphs = getattr(speculator, "prefill_cudagraph_manager", None) if width else None
        self._greedy = torch.zeros(runner.max_num_reqs, device=self.device)
        self._seeds = torch.zeros(runner.max_num_reqs, dtype=torch.int64, device=self.device)

    def draft(self, work: Work, length: int) -> Drafts:
        """Some attention backends give their fast path only to the decodes that open a batch."""
        order = sorted(range(len(work)), key=lambda index: work[index][1])
        drafts, places = (
            self._draft([work[index] for index in order], length),
            sorted(range(len(work)), key=order.__getitem__),
        )
        return Drafts(
            [drafts.tokens[i] for i in places], drafts.confidences and [drafts.confidences[i] for i in places]
        )

    @torch.inference_mode()
    def survey(self, work: Work) -> list[list[Candidates]]:
        self._draft(work, 1)
        speculator, counts = self._runner.speculator, [count for _, count in work]
        starts = accumulate((width + 1 for width in self._widths(work)), initial=0)
        rows = [start + 1 + row for start, count in zip(starts, counts, strict=False) for row in range(count)]
        found = chain.from_iterable(map(self._candidates, speculator.latest[rows].split(_SURVEY_ROWS)))
        return [list(islice(found, count)) for count in counts]

    def _candidates(self, hidden_states: Tensor) -> list[Candidates]:
        logits = self._runner.speculator.model.compute_logits(hidden_states)[:, : self.capacity.vocab].float()
        best = logits.topk(min(CANDIDATES, logits.shape[1]))
        probabilities = (best.values - logits.logsumexp(-1, keepdim=True)).exp().nan_to_num()
        return [
            dict(zip(*row, strict=True))
            for row in zip(best.indices.tolist(), probabilities.tolist(), strict=True)
        ]

    @torch.inference_mode()
    def copy_blocks(self, pairs: Sequence[tuple[int, int]]) -> None:
        from vllm.v1.worker.utils import copy_kv_cache_blocks_inplace

        copy_kv_cache_blocks_inplace(self._runner.kv_caches, self._runner.kv_cache_config.num_blocks, pairs)

    def _widths(self, work: Work) -> list[int]:
        """Graphs exist for batches in which each request has a whole proposal, so pad with dead rows."""
        counts, whole = [count for _, count in work], self.capacity.length + 1
        rows = len(work) * (whole + self._runner.speculative_config.max_num_new_slots_for_drafting)
        has_graph = max(counts) <= whole and len(work) <= self._padded_requests and rows <= self._padded_rows
        return [whole] * len(work) if has_graph else counts

    @torch.inference_mode()
    def _draft(self, work: Work, length: int) -> Drafts:
        runner, widths, whole = self._runner, self._widths(work), self.capacity.length + 1
        batch, following, rejected = lay_out(work, widths, whole, runner.input_buffers, self._graphs)
        runner.req_states.last_sampled_tokens[batch.idx_mapping, 0] = following
        self._map_blocks(work, batch)
        with runner.draft_context():
            drafts = runner.speculator.propose(
                input_batch=batch,
                attn_metadata=None,
                slot_mappings=None,
                last_hidden_states=self._features(work, widths, batch.num_tokens_after_padding),
                aux_hidden_states=None,
                num_sampled=torch.ones_like(rejected),
                num_rejected=rejected,
                last_sampled=runner.req_states.last_sampled_tokens,
                next_prefill_tokens=runner.req_states.next_prefill_tokens,
                temperature=self._greedy,
                seeds=self._seeds,
                num_speculative_tokens=length,
            )
        # Reading the whole tensor waits for the device even at length 0, before its inputs are used again.
        tokens = [row[:length] for row in drafts.tolist()]
        if not (length and getattr(runner.speculator, "use_confidence_head", False)):
            return Drafts(tokens)
        confidences = runner.speculator.draft_token_confidence_probs[: len(work), :length]
        return Drafts(tokens, confidences.nan_to_num().clamp(0, 1).tolist())

    def warm_up(self) -> None:
        """Compile every kernel of a pass now, and not against a target's deadline."""
        capacity = self.capacity
        shapes = [(1, 1)]  # requests, and tokens of each
        if self.device.type != "cpu":  # Triton compiles anew for a count of one, and for multiples of 16
            shapes += [(1, count) for count in (14, 30, 62, 126, 254, 510)] + [(2, 2), (16, 2)]
            # And for each power of two of the longest request, which only padding would hide.
            too_many = min(self._padded_requests, self._padded_rows // (capacity.length + 1)) + 1
            shapes += [(too_many, count) for count in (1, 4)]
        for requests, count in shapes:
            fits_context = count <= capacity.context - capacity.length - 2
            if fits_context and requests <= capacity.slots and requests * (count + 1) <= capacity.pass_tokens:
                work = [(self._made_up_request(slot, count), count) for slot in range(requests)]
                self.draft(work, capacity.length)
                self.draft(work, 0)
        if self._settings["overlap"]:
            self.survey([(self._made_up_request(0, 1), 1)])
            self.copy_blocks([(0, 1)])

    def _made_up_request(self, slot: int, count: int) -> DraftRequest:
        """It lives in block 0, which holds nothing, and its features come as a target's would."""
        capacity = self.capacity
        blocks = [0] * -(-(count + capacity.length + 2) // capacity.block_size)
        request = DraftRequest((None, slot), slot, [0] * (count + 1), backlog=count, blocks=blocks)
        if capacity.feature_width:
            dtype, eight_bit = self._runner.dtype, self._settings["eight_bit"]
            dtype_name: Any = str(dtype).removeprefix("torch.")
            layout = Features(self._sources, self._source_width, dtype_name, eight_bit)
            payload = bytearray(count * packed_row_bytes(self._sources, self._source_width, dtype, eight_bit))
            request.features = [Rows(from_payload(layout, memoryview(payload), count, self.device), 0, count)]
        return request

    def _map_blocks(self, work: Work, batch: Any) -> None:
        tables = self._runner.block_tables
        for request, _ in work:
            if fresh := request.blocks[request.blocks_mapped :]:
                tables.append_block_ids(request.slot, (fresh,), overwrite=not request.blocks_mapped)
                request.blocks_mapped = len(request.blocks)
        tables.apply_staged_writes()
        tables.gather_block_tables(batch.idx_mapping, batch.num_reqs_after_padding)
        if self._graphs is not None:
            rows = (batch.query_start_loc, batch.positions, batch.num_tokens_after_padding)
            tables.compute_slot_mappings(batch.idx_mapping, *rows)

    def _features(self, work: Work, widths: list[int], total: int) -> Tensor | None:
        """[total, the drafter's width], in one gather however many requests there are."""
        if not self.capacity.feature_width:
            return None
        sources = {id(run.tensor): run.tensor for request, _ in work for run in request.features}
        offsets = dict(zip(sources, accumulate(map(len, sources.values()), initial=0), strict=False))
        index = list[int]()
        for (request, count), width in zip(work, widths, strict=True):
            end = len(index) + count
            for tensor, first, rows in request.features:
                first += offsets[id(tensor)]
                index += range(first, first + min(rows, end - len(index)))
            index += [0] * (width - count)
        index += [0] * (total - len(index))
        speculator = self._runner.speculator
        joined = torch.cat(list(sources.values())) if len(sources) > 1 else sources.popitem()[1]
        features = joined[torch.tensor(index).to(self.device)].to(speculator.dtype)
        return speculator.model.combine_hidden_states(features) if self._combines else features
