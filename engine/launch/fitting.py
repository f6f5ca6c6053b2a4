"""Whether an engine can have proposals wider than its drafter's, and a length for each request.

Both are on by default, so neither may stop a configuration from starting. vLLM refuses some uses of adaptive
verification only while it loads the model. Foredraft therefore turns it on only for the kinds of model and
attention backend that are known to take it. An operator who sets `enable_adaptive_verification` overrules
that.

Relies on a backend's builder declaring its graphs in `_cudagraph_support`, and on vLLM keeping the models
that bring their own attention kernels in the package `vllm.models`.
"""

from vllm.config import ModelConfig, SpeculativeConfig, VllmConfig, set_current_vllm_config
from vllm.v1.attention.backend import AttentionCGSupport

from foredraft.cluster.engine_settings import EngineSettings, Trimming
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.engine.launch.lengths import is_steered, may_vary
from foredraft.engine.launch.proposals import Proposals, why_no_lookup, why_not_trimmed
from foredraft.engine.names import LONG_CONTEXT_METHOD

_OWN_KERNELS_PACKAGE = "vllm.models."
# Triton's attention divides a long context among programs only in graphs of at most this many rows a request.
_TRITON_SPLIT_ROWS = 8


def may_widen(speculation: SpeculativeConfig) -> bool:
    """Whether a proposal may have more slots than the drafter fills."""
    has_several_modules = speculation.method == "mtp" and speculation.num_mtp_modules() > 1
    if has_several_modules or speculation.method == "dfly":  # their length shapes their layers
        return False
    return _unusual_attention(speculation.target_model_config) is None


def may_time_plain_steps(pair: Pair, config: VllmConfig) -> bool:
    """Whether the engine may take a plain step now and then, to compare its rounds with.

    A model with its own kernels is left at a fixed length, since its fastest ones run at no other.
    """
    return is_steered(pair) or (may_vary(pair) and not _has_own_kernels(config.model_config))


def trimming_of(config: VllmConfig, is_wanted: bool) -> Trimming:
    """How an engine with this configuration gives each request its own length, if it does."""
    speculation = config.speculative_config
    if speculation is not None and speculation.enable_adaptive_verification:
        return Trimming.ON_DEVICE
    if is_wanted and can_trim_on_host(config):
        return Trimming.ON_HOST
    return Trimming.NONE


def can_trim_on_host(config: VllmConfig) -> bool:
    """Whether the scheduler sees each proposal before it schedules the step that verifies it."""
    is_cpu = config.device_config.device_type == "cpu"
    is_one_stage = config.parallel_config.pipeline_parallel_size == 1
    has_graphs = config.compilation_config.cudagraph_mode.has_full_cudagraphs()
    return is_cpu and is_one_stage and not has_graphs and not config.scheduler_config.async_scheduling


def why_no_adaptive_verification(config: VllmConfig) -> str | None:
    """Why vLLM's adaptive verification is off for this engine, as the end of a sentence, or None."""
    speculation = config.speculative_config
    assert speculation is not None
    compilation = config.compilation_config
    has_graphs = compilation.cudagraph_mode.has_full_cudagraphs()
    refused_uses = {
        "without full graphs": not has_graphs or not compilation.decode_cudagraph_capture_request_sizes,
        "with LoRA": config.lora_config is not None,
        "with pipeline parallelism": config.parallel_config.pipeline_parallel_size > 1,
        "with context parallelism": config.parallel_config.decode_context_parallel_size > 1
        or config.parallel_config.prefill_context_parallel_size > 1,
        "with use_local_argmax_reduction": speculation.use_local_argmax_reduction,
        "with chunked attention": config.model_config.attention_chunk_size is not None,
        "with attention backends by kind of layer": bool(config.attention_config.backend_per_kind),
        "with a multimodal prefix": config.model_config.is_mm_prefix_lm,
        # Its first pass would find no full graph.
        "with a colocated draft model": speculation.method in ("draft_model", LONG_CONTEXT_METHOD),
        "with dfly": speculation.method == "dfly",
        "with several MTP modules": speculation.use_multi_module_mtp(),
    }
    for use, applies in refused_uses.items():
        if applies:
            return f"adaptive verification is not used {use}"
    unusual = _unusual_attention(config.model_config)
    if unusual is not None:
        return f"adaptive verification is not used by default with {unusual}"
    return _why_backend_refuses(config)


def describe_proposals(pair: Pair, config: VllmConfig) -> Proposals | None:
    """How the target with this configuration shapes its proposals. None if it decodes plainly."""
    if config.speculative_config is None:
        return None
    settings = EngineSettings.of(config)
    reason = None
    if settings.trimming is Trimming.NONE:
        reason = why_not_trimmed(pair) or _why_hardware_does_not_trim(config)
    slots = config.num_speculative_tokens
    return Proposals(slots, settings.longest_draft or slots, why_no_lookup(pair), settings.trimming, reason)


def _why_hardware_does_not_trim(config: VllmConfig) -> str:
    if config.device_config.device_type == "cpu":
        return "a CPU trims proposals only without async_scheduling and pipeline parallelism"
    return why_no_adaptive_verification(config) or "vLLM refuses adaptive verification with these options"


def _unusual_attention(model: ModelConfig) -> str | None:
    """Name what makes a target's layers depend on the shape of a proposal, or return None."""
    if model.is_hybrid or model.is_attention_free:
        return "recurrent layers"  # which also keep a state for every slot
    if model.use_mla or hasattr(model.hf_text_config, "index_topk"):
        return "latent or sparse attention"
    if _has_own_kernels(model):
        return "a model that has its own attention kernels"
    return None


def _has_own_kernels(model: ModelConfig) -> bool:
    registered = model.registry.models.get(model.architecture)
    return getattr(registered, "module_name", "").startswith(_OWN_KERNELS_PACKAGE)


def _why_backend_refuses(config: VllmConfig) -> str | None:
    from vllm.v1.attention.selector import get_attn_backend

    model = config.model_config
    assert not isinstance(model.dtype, str)  # vLLM has resolved names such as "auto" by now
    try:
        with set_current_vllm_config(config):
            backend = get_attn_backend(
                head_size=model.get_head_size(),
                dtype=model.dtype,
                kv_cache_dtype=config.cache_config.cache_dtype,
                has_sink=model.hf_text_config.model_type == "gpt_oss",
                has_sliding_window=model.get_sliding_window() is not None,
            )
            takes_any_graph = backend.get_builder_cls()._cudagraph_support is AttentionCGSupport.ALWAYS
            takes_any_lengths = backend.supports_device_cpu_query_lens_mismatch()
    except (ImportError, RuntimeError, ValueError):  # the engine's own start will report a true fault
        return "vLLM cannot say here which attention backend it will use"
    if not takes_any_graph or not takes_any_lengths:
        return f"adaptive verification does not work with the attention backend {backend.get_name()}"
    if backend.get_name() == "TRITON_ATTN" and config.num_speculative_tokens >= _TRITON_SPLIT_ROWS:
        return "adaptive verification of such long proposals would keep TRITON_ATTN from splitting contexts"
    return None
