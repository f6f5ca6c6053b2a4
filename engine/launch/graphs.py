"""Give every proposal length its graphs, within the budget of `cluster/placement/graphs.py`.

vLLM captures a full graph for each pair of a batch size and a query length, which is the number of rows that
each request has in a step: its last token and its drafts. `fit_graphs` chooses the batch sizes, and
`count_graphs` works out how many graphs a configuration amounts to.

Relies on the runner and the speculators taking their shapes from the two methods that `BudgetedConfig`
overrides, and on a `VllmConfig` resolving its sizes again when it is copied, as vLLM itself copies it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields

from vllm.config import CompilationConfig, CUDAGraphMode, ModelConfig, VllmConfig
from vllm.config.compilation import decode_cudagraph_capture_max_tokens, decode_cudagraph_capture_shapes
from vllm.config.utils import is_init_field

from foredraft.cluster.engine_settings import EngineSettings, Trimming, set_graph_lengths
from foredraft.cluster.placement.graphs import GraphCount, batch_grids

_ALL_REDUCES_PER_LAYER = 2  # after its attention, and after its MLP
_ALL_REDUCES_PER_LAYER_WITH_SHARDED_ADAPTERS = 4


class BudgetedConfig(VllmConfig):
    """A configuration whose lengths, and whose drafter's later steps, share one grid of batch sizes."""

    def get_decode_cudagraph_query_lens(self, decode_query_len: int) -> dict[int, int]:
        """For each query length that gets graphs, its largest batch, which here is the largest of all.

        vLLM would give each length only the batch sizes that its schedule pairs it with.
        """
        lengths = EngineSettings.of(self).graph_lengths
        rows_beside_drafts = decode_query_len - self.num_speculative_tokens
        if not lengths or rows_beside_drafts <= 0:
            return dict(super().get_decode_cudagraph_query_lens(decode_query_len))
        return {rows_beside_drafts + length: self.scheduler_config.max_num_seqs for length in lengths}

    def get_draft_decode_cudagraph_request_sizes(self) -> list[int]:
        """The batch sizes of the drafter's later steps: the target's, if those steps get graphs at all."""
        if not super().get_draft_decode_cudagraph_request_sizes():
            return []
        return list(_batch_sizes(self))


def fit_graphs(
    config: VllmConfig, asked: CompilationConfig, lengths: Sequence[int], is_drafter: bool
) -> VllmConfig:
    """Return `config` with graphs for each of `lengths`, on the finest grid that the budget allows.

    `config` was resolved for one length, and `asked` is what the operator set. Without `lengths`, vLLM's own
    sizes stand if they fit.
    """
    if not has_decode_graphs(config):
        return config
    if not lengths and count_graphs(config, is_drafter).fits:
        return config
    if not is_drafter and _captures_one_length(config.model_config):
        lengths = lengths[-1:]
    set_graph_lengths(config, lengths)
    most_rows = decode_cudagraph_capture_max_tokens(config.compilation_config)
    config.compilation_config.max_decode_cudagraph_capture_tokens = most_rows
    if asked.decode_cudagraph_capture_request_sizes is not None:
        return _with_batch_sizes(config, _batch_sizes(config))

    largest_batch = min(config.scheduler_config.max_num_seqs, most_rows)
    if asked.max_decode_cudagraph_capture_requests is not None:
        largest_batch = min(largest_batch, asked.max_decode_cudagraph_capture_requests)
    for sizes in batch_grids(largest_batch):
        config = _with_batch_sizes(config, sizes)
        if count_graphs(config, is_drafter).fits:
            break
    return config


def _with_batch_sizes(config: VllmConfig, sizes: list[int]) -> BudgetedConfig:
    """A copy of `config` whose decode graphs have these batch sizes. The two share their sections."""
    compilation = config.compilation_config
    compilation.decode_cudagraph_capture_request_sizes = sizes
    # vLLM works these out again.
    compilation.max_decode_cudagraph_capture_requests = None
    compilation.cudagraph_capture_sizes = None  # type: ignore[assignment]
    compilation.max_cudagraph_capture_size = None  # type: ignore[assignment]
    names = [field.name for field in fields(VllmConfig) if is_init_field(VllmConfig, field.name)]
    return BudgetedConfig(**{name: getattr(config, name) for name in names})


def graph_batches(config: VllmConfig) -> dict[int, int]:
    """For each proposal length, the largest batch that has a full graph. Empty if graphs favour no length."""
    if not has_decode_graphs(config) or _captures_one_length(config.model_config):
        return {}
    if EngineSettings.of(config).trimming is Trimming.ON_DEVICE:  # its graphs take any mix of lengths
        return {}
    query_lengths = config.get_decode_cudagraph_query_lens(config.num_speculative_tokens + 1)
    largest_batches = {}
    for batch, query_length in sorted(_full_graph_shapes(config, _batch_sizes(config), query_lengths)):
        largest_batches[query_length - 1] = batch
    return largest_batches


@dataclass(frozen=True)
class _StepGraphs:
    """The graphs of a pass over a step's whole batch."""

    full: int
    piecewise: int

    @property
    def total(self) -> int:
        return self.full + self.piecewise


@dataclass(frozen=True)
class _DrafterGraphs:
    """The graphs of a draft model."""

    full: int = 0
    forward_passes: int = 0  # in all of its graphs, piecewise ones included


def count_graphs(config: VllmConfig, is_drafter: bool) -> GraphCount:
    """How many graphs an engine captures at most. An attention backend may turn some off as it loads."""
    from vllm.v1.worker.gpu.lora_utils import get_lora_capture_cases

    if config.compilation_config.cudagraph_mode == CUDAGraphMode.NONE:
        return GraphCount()
    drafter = _drafter_graphs(config)
    if is_drafter:
        return GraphCount(full=drafter.full)
    adapter_cases = len(get_lora_capture_cases(config.lora_config, config.compilation_config))
    target = _step_graphs(config, config.uniform_decode_query_len)
    return GraphCount(
        full=target.full * adapter_cases,
        colocated_drafter=drafter.full,
        all_reduces=_custom_all_reduces(config, target.total * adapter_cases, drafter.forward_passes),
    )


def _step_graphs(config: VllmConfig, query_length: int) -> _StepGraphs:
    """Count the graphs of a pass over a step's batch, whose longest decode has `query_length` rows."""
    query_lengths = config.get_decode_cudagraph_query_lens(query_length)
    decode_graphs = len(_full_graph_shapes(config, _batch_sizes(config), query_lengths))
    speculation = config.speculative_config
    if decode_graphs and speculation is not None and speculation.enable_adaptive_verification:
        decode_graphs = len(config.get_varlen_decode_cudagraph_token_sizes(query_length))

    # A mixed batch is one with a prefill in it.
    mixed_mode = config.compilation_config.cudagraph_mode.mixed_mode()
    mixed_graphs = len(config.compilation_config.prefill_cudagraph_capture_token_sizes or ())
    if mixed_mode == CUDAGraphMode.FULL:
        return _StepGraphs(full=decode_graphs + mixed_graphs, piecewise=0)
    if mixed_mode == CUDAGraphMode.NONE:
        return _StepGraphs(full=decode_graphs, piecewise=0)
    # Without the extensible cache, vLLM captures the piecewise graphs once before, to measure them.
    captures = 1 if config.cache_config.enable_extensible_kv_cache else 2
    return _StepGraphs(full=decode_graphs, piecewise=captures * mixed_graphs)


def _drafter_graphs(config: VllmConfig) -> _DrafterGraphs:
    """Count the graphs of the draft model in this engine, if it has one."""
    speculation = config.speculative_config
    if speculation is None or not speculation.speculator_config.num_lookahead_tokens:
        return _DrafterGraphs()  # a lookup, or a remote drafter
    speculator = speculation.speculator_config
    slots = speculation.num_speculative_tokens
    longest = EngineSettings.of(config).longest_draft or slots
    max_batch = config.scheduler_config.max_num_seqs
    if speculator.parallel_drafting:  # a whole block in one pass
        block_rows = speculator.num_query_tokens - slots + longest  # type: ignore[attr-defined]
        blocks = _full_graph_shapes(config, _batch_sizes(config), {block_rows: max_batch})
        return _DrafterGraphs(full=len(blocks), forward_passes=len(blocks))

    # The first pass of a proposal takes the target's batch.
    first_pass = _step_graphs(config, slots + 1 + speculator.max_num_new_slots_for_drafting)
    if not speculator.one_token_draft_decodes:  # several modules, which all take the target's batch
        return _DrafterGraphs(full=first_pass.full, forward_passes=first_pass.total * longest)

    # Its later passes are one graph, for each length and each batch size.
    schedule = speculation.num_speculative_tokens_per_batch_size
    lengths = {min(length, longest) for _, _, length in schedule} if schedule else {longest}
    later_passes = [length - 1 for length in lengths if length > 1]
    sizes = config.get_draft_decode_cudagraph_request_sizes()
    batches = len(_full_graph_shapes(config, sizes, {1: max_batch}))
    return _DrafterGraphs(
        full=first_pass.full + batches * len(later_passes),
        forward_passes=first_pass.total + batches * sum(later_passes),
    )


def _custom_all_reduces(config: VllmConfig, target_passes: int, drafter_passes: int) -> int:
    """Count the calls to vLLM's custom all-reduce in so many captured passes."""
    parallel = config.parallel_config
    if parallel.tensor_parallel_size == 1 or parallel.disable_custom_all_reduce:
        return 0
    per_layer = _ALL_REDUCES_PER_LAYER
    if config.lora_config is not None and config.lora_config.fully_sharded_loras:
        per_layer = _ALL_REDUCES_PER_LAYER_WITH_SHARDED_ADAPTERS
    all_reduces = target_passes * _all_reduces_in_a_pass(config.model_config, per_layer)
    if drafter_passes:
        assert config.speculative_config is not None
        drafter = config.speculative_config.draft_model_config
        all_reduces += drafter_passes * _all_reduces_in_a_pass(drafter, _ALL_REDUCES_PER_LAYER)
    return all_reduces


def _all_reduces_in_a_pass(model: ModelConfig, per_layer: int) -> int:
    """Those of every layer, and one after the embedding."""
    return per_layer * model.get_total_num_hidden_layers() + 1


def _full_graph_shapes(
    config: VllmConfig, batch_sizes: list[int], query_lengths: Mapping[int, int]
) -> list[tuple[int, int]]:
    """The batch size and query length of each full graph. `query_lengths` maps to the largest batches."""
    if not has_decode_graphs(config):
        return []
    most_rows = decode_cudagraph_capture_max_tokens(config.compilation_config)
    return list(decode_cudagraph_capture_shapes(batch_sizes, query_lengths, most_rows))


def _batch_sizes(config: VllmConfig) -> list[int]:
    """The batch sizes of the decode graphs."""
    return config.compilation_config.decode_cudagraph_capture_request_sizes or []


def has_decode_graphs(config: VllmConfig) -> bool:
    """Whether batches of decodes have graphs of their own, which differ by length."""
    mode = config.compilation_config.cudagraph_mode
    return mode.separate_routine() and mode.decode_mode() == CUDAGraphMode.FULL


def _captures_one_length(model: ModelConfig) -> bool:
    """Whether vLLM captures this model only at the longest length.

    It does so for Mamba and short-convolution layers. Of the recurrent kinds, only the gated delta net is
    known to take any length.
    """
    is_recurrent = model.is_hybrid or model.is_attention_free
    is_gated_delta_net = hasattr(model.hf_text_config, "linear_num_key_heads")
    return is_recurrent and not is_gated_delta_net
