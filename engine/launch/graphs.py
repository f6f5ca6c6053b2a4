"""Give every proposal length its graphs, within the budget of `cluster/placement/graphs.py`.

Relies on the runner and the speculators taking their shapes from the two methods that `BudgetedConfig`
overrides, and on a `VllmConfig` resolving its sizes again when it is copied, as vLLM itself copies it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import fields

from vllm.config import CompilationConfig, CUDAGraphMode, ModelConfig, VllmConfig
from vllm.config.compilation import decode_cudagraph_capture_max_tokens, decode_cudagraph_capture_shapes
from vllm.config.utils import is_init_field

from foredraft.cluster.placement.graphs import GraphCount, batch_grids


class BudgetedConfig(VllmConfig):
    """A configuration whose lengths, and whose drafter's later steps, share one grid of batch sizes."""

    def get_decode_cudagraph_query_lens(self, decode_query_len: int) -> dict[int, int]:
        """vLLM would give each length only the batch sizes that its schedule pairs it with."""
        lengths = self.additional_config["foredraft"]["graph_lengths"]
        undrafted = decode_query_len - self.num_speculative_tokens
        if not lengths or undrafted <= 0:
            return dict(super().get_decode_cudagraph_query_lens(decode_query_len))
        return {undrafted + length: self.scheduler_config.max_num_seqs for length in lengths}

    def get_draft_decode_cudagraph_request_sizes(self) -> list[int]:
        if not super().get_draft_decode_cudagraph_request_sizes():
            return []
        return list(self.compilation_config.decode_cudagraph_capture_request_sizes)


def fit_graphs(
    config: VllmConfig, asked: CompilationConfig, lengths: Sequence[int], is_drafter: bool
) -> VllmConfig:
    """`config`, with graphs for each of `lengths` on the finest grid that the budget allows.

    `config` was resolved for one length, and `asked` is what the operator set. Without `lengths`, vLLM's own
    sizes stand if they fit.
    """
    resolved = config.compilation_config
    if not _has_decode_graphs(config) or (not lengths and count_graphs(config, is_drafter).fits):
        return config
    if not is_drafter and _captures_one_length(config.model_config):
        lengths = lengths[-1:]
    config.additional_config["foredraft"]["graph_lengths"] = list(lengths)
    resolved.max_decode_cudagraph_capture_tokens = decode_cudagraph_capture_max_tokens(resolved)
    if asked.decode_cudagraph_capture_request_sizes is not None:
        return _with_batch_sizes(config, resolved.decode_cudagraph_capture_request_sizes)
    largest = min(config.scheduler_config.max_num_seqs, resolved.max_decode_cudagraph_capture_tokens)
    if asked.max_decode_cudagraph_capture_requests is not None:
        largest = min(largest, asked.max_decode_cudagraph_capture_requests)
    for sizes in batch_grids(largest):
        config = _with_batch_sizes(config, sizes)
        if count_graphs(config, is_drafter).fits:
            break
    return config


def count_graphs(config: VllmConfig, is_drafter: bool) -> GraphCount:
    """At most: an attention backend may still turn some off, once the model is loaded."""
    from vllm.v1.worker.gpu.lora_utils import get_lora_capture_cases

    if config.compilation_config.cudagraph_mode == CUDAGraphMode.NONE:
        return GraphCount()
    drafter_graphs, drafter_passes = _drafter_graphs(config)
    if is_drafter:
        return GraphCount(full=drafter_graphs)
    adapter_cases = len(get_lora_capture_cases(config.lora_config, config.compilation_config))
    full, piecewise = _step_graphs(config, config.uniform_decode_query_len)
    all_reduces = 0
    parallel = config.parallel_config
    if parallel.tensor_parallel_size > 1 and not parallel.disable_custom_all_reduce:
        shards_adapters = config.lora_config is not None and config.lora_config.fully_sharded_loras
        each_pass = _all_reduces_in_a_pass(config.model_config, 4 if shards_adapters else 2)
        all_reduces = (full + piecewise) * adapter_cases * each_pass
        if drafter_passes:
            draft = config.speculative_config.draft_model_config
            all_reduces += drafter_passes * _all_reduces_in_a_pass(draft, 2)
    return GraphCount(full * adapter_cases, drafter_graphs, all_reduces)


def graph_batches(config: VllmConfig) -> dict[int, int]:
    """For each length, the largest batch that has a full graph. Empty if graphs favour no length."""
    if not _has_decode_graphs(config) or _captures_one_length(config.model_config):
        return {}
    sizes = config.compilation_config.decode_cudagraph_capture_request_sizes
    query_lengths = config.get_decode_cudagraph_query_lens(config.num_speculative_tokens + 1)
    return {rows - 1: batch for batch, rows in sorted(_shapes(config, sizes, query_lengths))}


def _has_decode_graphs(config: VllmConfig) -> bool:
    """Whether batches of decodes have graphs of their own, which differ by length."""
    mode = config.compilation_config.cudagraph_mode
    return bool(mode.separate_routine() and mode.decode_mode() == CUDAGraphMode.FULL)


def _captures_one_length(model: ModelConfig) -> bool:
    """vLLM captures Mamba and short-convolution layers only at the longest length. Of the recurrent kinds,
    only the gated delta net is known to take any."""
    is_recurrent = model.is_hybrid or model.is_attention_free
    return bool(is_recurrent) and not hasattr(model.hf_text_config, "linear_num_key_heads")


def _with_batch_sizes(config: VllmConfig, sizes: list[int]) -> BudgetedConfig:
    compilation = config.compilation_config
    compilation.decode_cudagraph_capture_request_sizes = sizes
    # vLLM works these out again.
    compilation.max_decode_cudagraph_capture_requests = None
    compilation.cudagraph_capture_sizes = None
    compilation.max_cudagraph_capture_size = None
    names = [field.name for field in fields(VllmConfig) if is_init_field(VllmConfig, field.name)]
    return BudgetedConfig(**{name: getattr(config, name) for name in names})


def _shapes(config: VllmConfig, sizes: list[int], query_lengths: Mapping[int, int]) -> list[tuple[int, int]]:
    """Each full graph's requests, and the rows of each."""
    if not _has_decode_graphs(config):
        return []
    most_rows = decode_cudagraph_capture_max_tokens(config.compilation_config)
    return list(decode_cudagraph_capture_shapes(sizes, query_lengths, most_rows))


def _step_graphs(config: VllmConfig, query_length: int) -> tuple[int, int]:
    """The full and the piecewise graphs of a pass over a step's whole batch."""
    compilation, speculation = config.compilation_config, config.speculative_config
    sizes = compilation.decode_cudagraph_capture_request_sizes
    full = len(_shapes(config, sizes, config.get_decode_cudagraph_query_lens(query_length)))
    if full and speculation is not None and speculation.enable_adaptive_verification:
        full = len(config.get_varlen_decode_cudagraph_token_sizes(query_length))
    mixed_mode = compilation.cudagraph_mode.mixed_mode()
    mixed = len(compilation.prefill_cudagraph_capture_token_sizes)
    if mixed_mode == CUDAGraphMode.FULL:
        return full + mixed, 0
    if mixed_mode == CUDAGraphMode.NONE:
        return full, 0
    # Without the extensible cache, vLLM captures these once before, to measure them.
    return full, mixed if config.cache_config.enable_extensible_kv_cache else 2 * mixed


def _drafter_graphs(config: VllmConfig) -> tuple[int, int]:
    """The full graphs of a draft model in this engine, and the forward passes in all of its graphs."""
    speculation = config.speculative_config
    if speculation is None or not speculation.speculator_config.num_lookahead_tokens:
        return 0, 0  # a lookup, or a remote drafter
    speculator, longest = speculation.speculator_config, speculation.num_speculative_tokens
    most_requests = config.scheduler_config.max_num_seqs
    if speculator.parallel_drafting:
        sizes = config.compilation_config.decode_cudagraph_capture_request_sizes
        blocks = len(_shapes(config, sizes, {speculator.num_query_tokens: most_requests}))
        return blocks, blocks

    # The first pass takes the target's batch. The others of a proposal are one graph for each length.
    full, piecewise = _step_graphs(config, longest + 1 + speculator.max_num_new_slots_for_drafting)
    if not speculator.one_token_draft_decodes:  # several modules, which all take the target's batch
        return full, (full + piecewise) * longest
    schedule = speculation.num_speculative_tokens_per_batch_size
    lengths = {min(length, longest) for _, _, length in schedule} if schedule else {longest}
    later_passes = [length - 1 for length in lengths if length > 1]
    batches = len(_shapes(config, config.get_draft_decode_cudagraph_request_sizes(), {1: most_requests}))
    return full + batches * len(later_passes), full + piecewise + batches * sum(later_passes)


def _all_reduces_in_a_pass(model: ModelConfig, each_layer: int) -> int:
    """After each attention and each MLP, and one after the embedding."""
    return each_layer * int(model.get_total_num_hidden_layers()) + 1
