"""vLLM's own speculator, hosted without its target, with its checkpoint formats, graphs and kernels.

vLLM's engine core loads the drafter, sizes its KV cache and captures its graphs. Its scheduler then stays
idle: each pass here lays out the batch that the target's runner would have handed to `propose`. Relies on
the speculator finding its blocks in the runner's block tables.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor import Executor
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig

from foredraft.cluster.engine_settings import DisaggregatedSettings
from foredraft.cluster.policies.overlap import CANDIDATES, Candidates
from foredraft.cluster.prices import Prices, is_worth_another_pass
from foredraft.drafters.hosting.confidence import StoppingSpeculator
from foredraft.drafters.hosting.layout import GraphLimits, gather_features, lay_out
from foredraft.drafters.hosting.swapping import read_version, room_to_swap, swap_weights
from foredraft.drafters.hosting.vllm_types import draft_model_of, dtype_of
from foredraft.drafters.hosting.warm_up import ONE_TOKEN, FeatureFormat, made_up_work, warm_up_shapes
from foredraft.drafters.service.model import PassWork
from foredraft.drafters.service.state import DrafterCapacity
from foredraft.drafters.wire.drafts import Drafts
from foredraft.drafters.wire.projection import is_projected
from foredraft.drafters.wire.steps import EMPTY

if TYPE_CHECKING:
    from vllm.v1.core.kv_cache_utils import KVCacheBlockCopy
    from vllm.v1.executor.uniproc_executor import UniProcExecutor
    from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator
    from vllm.v1.worker.gpu_worker import Worker

    from foredraft.drafters.hosting.absent_target import AbsentTarget
    from foredraft.drafters.hosting.runner import DrafterRunner, SurveyingSpeculator

_SURVEY_ROWS = 32  # of logits at a time, since vLLM has set no memory aside for them


class HostedSpeculator:
    """A Drafter replica's model, which runs the passes that its server asks for. Keep it to one thread."""

    def __init__(self, vllm_config: VllmConfig) -> None:
        self._core = EngineCore(vllm_config, Executor.get_class(vllm_config), collect_stats=False)
        self._worker = _worker_of(self._core)
        runner = cast("DrafterRunner", self._worker.model_runner)
        block_size = _only_block_size(runner.kv_cache_config)
        speculation = vllm_config.speculative_config
        assert speculation is not None
        self._runner = runner
        self._speculator = cast("DraftModelSpeculator", runner.speculator)
        self._model = draft_model_of(self._speculator)
        self._settings = DisaggregatedSettings.of(vllm_config)
        self.device = runner.device

        # Several layers' hidden states are combined into one here, unless the target has done that already.
        self._combines_features = speculation.uses_aux_hidden_states and not is_projected(vllm_config)
        self._features = self._feature_format() if speculation.uses_target_hidden_states else None
        self.capacity = DrafterCapacity(
            slots=vllm_config.scheduler_config.max_num_active_seqs or runner.max_num_reqs,
            blocks=runner.kv_cache_config.num_blocks - 1,  # block 0 holds nothing
            block_size=block_size,
            context=runner.max_model_len,
            vocab=min(runner.vocab_size, self._speculator.vocab_size),
            length=runner.num_speculative_steps,
            pass_tokens=runner.max_num_tokens,
            feature_width=0 if self._features is None else self._features.sources * self._features.width,
        )

        self._graph_limits = GraphLimits.of(vllm_config, self.capacity.length)
        # EAGLE-3 and MTP take their first step on the target's batch, so that must have a graph's shape.
        self._first_step_graphs: CudaGraphManager | None = None
        if self._features is not None:
            self._first_step_graphs = getattr(self._speculator, "prefill_cudagraph_manager", None)

        # Drafts are greedy. Each of these is [most requests].
        self._temperatures = torch.zeros(runner.max_num_reqs, device=self.device)
        self._seeds = torch.zeros(runner.max_num_reqs, dtype=torch.int64, device=self.device)

    def _feature_format(self) -> FeatureFormat:
        target = self._runner.model_config
        sources = 1
        width = self._speculator.hidden_size
        if self._combines_features:
            sources = len(cast("AbsentTarget", self._runner.model).read_layers)
            width = target.get_hidden_size()
        return FeatureFormat(sources, width, dtype_of(target), self._settings.eight_bit_features)

    def warm_up(self) -> None:
        """Compile every kernel of a pass now, and not against a target's deadline."""
        for shape in warm_up_shapes(self.capacity, self._graph_limits, self.device):
            work = made_up_work(shape, self.capacity, self._features, self.device)
            self.draft(work, self.capacity.length)
            self.draft(work, 0)
        if self._settings.overlap:
            self.survey(made_up_work(ONE_TOKEN, self.capacity, self._features, self.device))
            self.copy_blocks([(0, 1)])

    def prepare_version(self, file: str | None) -> Callable[[], None]:
        """Read and check a version's weights, on any thread. Return what loads them, on the model's own."""
        weights = read_version(self._worker.vllm_config, file)

        def load_weights() -> None:
            with room_to_swap(self._worker):
                swap_weights(self._worker, weights)

        return load_weights

    def draft(self, work: PassWork, length: int, prices: Prices | None = None) -> Drafts:
        """Compute the work, then draft `length` tokens after each request's next token.

        With `prices`, a drafter on a CPU stops once more drafts are not worth them to the awaited requests.
        """
        # Shortest first: some attention backends give their fast path only to the decodes that open a batch.
        token_counts = [count for _, count in work]
        order = sorted(range(len(work)), key=token_counts.__getitem__)
        drafts = self._run_pass([work[index] for index in order], length, prices)

        places = sorted(range(len(work)), key=order.__getitem__)  # where each request went in that order
        tokens = [drafts.tokens[place] for place in places]
        if drafts.confidences is None:
            return Drafts(tokens)
        return Drafts(tokens, [drafts.confidences[place] for place in places])

    @torch.inference_mode()
    def survey(self, work: PassWork) -> list[list[Candidates]]:
        """Compute the work and each next token, and say what may follow each of them but the first."""
        self._run_pass(work, 1)

        # In the speculator's pass each request has one more row, for its next token.
        rows: list[int] = []
        start = 0
        for (_, count), row_count in zip(work, self._graph_limits.row_counts(work), strict=True):
            rows += range(start + 1, start + 1 + count)
            start += row_count + 1
        speculator = cast("SurveyingSpeculator", self._speculator)
        hidden_states = speculator.latest_hidden_states[rows]  # [rows, width]

        candidates: list[Candidates] = []
        for chunk in hidden_states.split(_SURVEY_ROWS):
            candidates += self._candidates(chunk)
        remaining = iter(candidates)
        return [list(islice(remaining, count)) for _, count in work]

    def _candidates(self, hidden_states: Tensor) -> list[Candidates]:
        """For each row of `hidden_states`, its likeliest next tokens and their probabilities."""
        logits = self._model.compute_logits(hidden_states)[:, : self.capacity.vocab].float()  # [rows, vocab]
        best = logits.topk(min(CANDIDATES, logits.shape[1]))  # [rows, candidates]
        probabilities = (best.values - logits.logsumexp(-1, keepdim=True)).exp().nan_to_num()
        return [
            dict(zip(row_tokens, row_probabilities, strict=True))
            for row_tokens, row_probabilities in zip(
                best.indices.tolist(), probabilities.tolist(), strict=True
            )
        ]

    @torch.inference_mode()
    def copy_blocks(self, pairs: Sequence[tuple[int, int]]) -> None:
        """Copy KV cache blocks, from the first of each pair to the second."""
        from vllm.v1.worker.utils import copy_kv_cache_blocks_inplace

        copies = cast("Sequence[KVCacheBlockCopy]", pairs)  # which is such a pair
        copy_kv_cache_blocks_inplace(self._runner.kv_caches, self._runner.kv_cache_config.num_blocks, copies)

    @torch.inference_mode()
    def _run_pass(self, work: PassWork, length: int, prices: Prices | None = None) -> Drafts:
        """Hand the work to vLLM's speculator, as if a target had just verified it."""
        runner = self._runner
        limits = self._graph_limits
        row_counts = limits.row_counts(work)
        inputs = lay_out(work, row_counts, limits.decode_rows, runner.input_buffers, self._first_step_graphs)
        batch = inputs.batch
        runner.req_states.last_sampled_tokens[batch.idx_mapping, 0] = inputs.next_tokens
        self._map_blocks(work, batch)
        if isinstance(self._speculator, StoppingSpeculator):
            self._speculator.goes_on = partial(self._is_worth_another_pass, work, prices) if prices else None
        with runner.draft_context():
            hidden_states = self._hidden_states(work, row_counts, batch.num_tokens_after_padding)
            # A `LoneSpeculator` builds its own attention metadata, and a draft model takes no hidden states.
            drafts = self._speculator.propose(  # [requests, longest proposal]
                input_batch=batch,
                attn_metadata=None,  # type: ignore[arg-type]
                slot_mappings=None,  # type: ignore[arg-type]
                last_hidden_states=hidden_states,  # type: ignore[arg-type]
                aux_hidden_states=None,
                num_sampled=torch.ones_like(inputs.dead_rows),
                num_rejected=inputs.dead_rows,
                last_sampled=runner.req_states.last_sampled_tokens,
                next_prefill_tokens=runner.req_states.next_prefill_tokens,
                temperature=self._temperatures,
                seeds=self._seeds,
                num_speculative_tokens=length,
            )

        # Reading the whole tensor waits for the device even at length 0, before its inputs are used again.
        tokens = [[token for token in row[:length] if token != EMPTY] for row in drafts.tolist()]
        if not length or not self._settings.uses_confidence:
            return Drafts(tokens)
        all_confidences = self._speculator.draft_token_confidence_probs[: len(work), : len(tokens[0])]
        rows = all_confidences.nan_to_num().clamp(max=1).tolist()
        return Drafts(tokens, [row if min(row, default=0) >= 0 else [] for row in rows])

    def _is_worth_another_pass(self, work: PassWork, prices: Prices, drafts_made: int) -> bool:
        """Whether to go on. Only a target learns what a confidence stands for, so this takes the usual."""
        is_awaited = [request.awaited for request, _ in work]
        confidences = self._speculator.draft_token_confidence_probs.numpy()[: len(work), :drafts_made]
        chances = np.sqrt(np.abs(confidences[is_awaited]))  # an unknown confidence is -1, and counts as sure
        return is_worth_another_pass(chances.prod(axis=1), len(chances), prices)

    def _map_blocks(self, work: PassWork, batch: "InputBatch") -> None:
        """Add each request's new blocks to the runner's block tables, and gather the tables of `batch`."""
        tables = self._runner.block_tables
        for request, _ in work:
            new_blocks = request.blocks[request.blocks_mapped :]
            if new_blocks:
                tables.append_block_ids(request.slot, (new_blocks,), overwrite=request.blocks_mapped == 0)
                request.blocks_mapped = len(request.blocks)
        tables.apply_staged_writes()
        tables.gather_block_tables(batch.idx_mapping, batch.num_reqs_after_padding)
        if self._first_step_graphs is not None:
            tables.compute_slot_mappings(
                batch.idx_mapping, batch.query_start_loc, batch.positions, batch.num_tokens_after_padding
            )

    def _hidden_states(self, work: PassWork, row_counts: list[int], padded_rows: int) -> Tensor | None:
        """What the drafter takes from the target, [padded rows, its width]. None if it takes only tokens."""
        if self._features is None:
            return None
        features = gather_features(work, row_counts, padded_rows, self.device).to(self._features.dtype)
        if self._combines_features:
            return self._model.combine_hidden_states(features)
        return features


def _worker_of(core: EngineCore) -> "Worker":
    """The one worker of an engine, which is in this process."""
    executor = cast("UniProcExecutor", core.model_executor)
    return cast("Worker", executor.driver_worker.worker)


def _only_block_size(kv_cache: KVCacheConfig) -> int:
    """The block size of the drafter's KV cache, which must be one group of attention layers."""
    group, *other_groups = kv_cache.kv_cache_groups
    is_attention = all(isinstance(spec, AttentionSpec) for spec in group.kv_cache_specs.values())
    if other_groups or not is_attention:
        raise ValueError(
            "speculation.model: a recurrent drafter cannot roll back remotely; use `placement: colocated`"
        )
    return group.block_size
