"""The `vllm serve` options that a configuration amounts to. Nothing here imports vLLM."""

from typing import Any

from foredraft.cluster.config import Config, Pool
from foredraft.cluster.memory import UTILISATION
from foredraft.cluster.section import as_mapping, human_number
from foredraft.drafters.methods import longest_proposal, method_of
from foredraft.drafters.methods.method import Method
from foredraft.drafters.pair import Pair, outruns_drafter

OUTRUN_METHOD = "foredraft_outrun_draft_model"
BORROWING_LOADER, CPU_LOADER = "foredraft_borrowed", "foredraft_cpu"
SECRET_VARIABLE = "FOREDRAFT_DRAFTER_SECRET"  # not an option, since vLLM logs those

CPU_DEFAULTS: dict[str, Any] = {
    "enforce_eager": True,
    "async_scheduling": False,  # there is no device whose work the scheduler could overlap
    "max_model_len": -1,  # the model's own, or as much as the cache holds
    "max_num_seqs": 64,
    "max_num_batched_tokens": 512,  # a prefill chunk stalls running streams for this many tokens
}
_TARGET_CACHE_BYTES = 1792 << 20  # on a CPU: a context of over 4,096 tokens for the default pair
_DRAFTER_CACHE_BYTES = 512 << 20

_VERIFIER_KEYS: tuple[str, ...] = (
    "num_speculative_tokens",
    "num_speculative_tokens_per_batch_size",
    "rejection_sample_method",
    "enable_adaptive_verification",
)
_DRAFTER_CHECKPOINT_KEYS = ("model", "revision", "code_revision", "quantization")
_GPU_ONLY_SPECULATION = ("enable_adaptive_verification", "attention_backend", "moe_backend")
_SHARED_WITH_THE_DRAFTER = (
    "trust_remote_code",
    "revision",
    "code_revision",
    "config_format",
    "download_dir",
    "hf_token",
)
# A rehearsal leaves these out, so that a fleet's own configuration can be tried unchanged.
_GPU_ONLY = (
    "dtype",
    "kv_cache_dtype",
    "attention_backend",
    "attention_config",
    "block_size",
    "linear_backend",
)


def cpu_cache_bytes(pool: Pool, is_drafter: bool) -> int:
    """The KV cache of one CPU rank."""
    default = _DRAFTER_CACHE_BYTES if is_drafter else _TARGET_CACHE_BYTES
    return human_number(pool.engine_args.get("kv_cache_memory_bytes", default))


def _engine_args(config: Config, pool: Pool) -> dict[str, Any]:
    skipped = _GPU_ONLY if config.rehearsal else ()
    return {name: value for name, value in pool.engine_args.items() if name.partition(".")[0] not in skipped}


def _speculation(pair: Pair, on_cpu: bool) -> dict[str, Any]:
    """As vLLM would take it to draft in place."""
    method, options = method_of(pair), pair.config.speculation.options
    config = {"method": method.vllm_name, "num_speculative_tokens": longest_proposal(pair), **options}
    if pair.separate:
        config["model"] = pair.separate.name
    if method.name == "ngram" and not config.keys() & {"prompt_lookup_min", "prompt_lookup_max"}:
        # vLLM verifies a full proposal even without a match, so a short match can only help.
        config |= {"prompt_lookup_min": 2, "prompt_lookup_max": 5}
    if on_cpu:  # vLLM's adaptive verification needs graphs; `drafters.confidence` stands in for it
        config = {key: value for key, value in config.items() if key not in _GPU_ONLY_SPECULATION}
    return config


def _target_speculation(pair: Pair, on_cpu: bool) -> dict[str, Any] | None:
    method = method_of(pair)
    if not longest_proposal(pair):
        return None
    config = _speculation(pair, on_cpu)
    if not pair.is_remote:
        return config | (
            {"method": OUTRUN_METHOD} if method.name == "draft_model" and outruns_drafter(pair) else {}
        )
    kept = _VERIFIER_KEYS + (() if method.takes == "tokens" else _DRAFTER_CHECKPOINT_KEYS)
    return {
        "method": remote_method(method),
        **{key: value for key, value in config.items() if key in kept},
        **({} if method.takes == "tokens" else {"draft_tensor_parallel_size": 1}),
    }


def remote_method(method: Method) -> str:
    return f"foredraft_remote_{method.vllm_name}"


def _settings(pair: Pair, on_cpu: bool, arguments: dict[str, Any]) -> dict[str, Any]:
    """vLLM's `additional_config`, with a section for the parts of Foredraft that run inside it."""
    config = pair.config
    ours: dict[str, Any] = {"confidence": config.speculation.trims and config.speculation.method == "dspark"}
    ours["capture_text"] = config.tracing.capture_text
    # Whether the drafter may skip tokens while nothing is proposed. A head costs too little to bother.
    ours["rests"] = (
        "freely" if pair.is_remote else "with gaps" if config.speculation.method == "draft_model" else "never"
    )
    if pair.is_remote:
        drafts_on_cpu = on_cpu or (config.drafter.hardware or config.hardware[0]) == "cpu"
        ours["deadline_ms"] = config.drafter.deadline_ms or (2000 if drafts_on_cpu else 100)
        ours["overlap"] = config.drafter.overlap
        ours["eight_bit"] = config.drafter.eight_bit_features
    return {**as_mapping(arguments.get("additional_config")), "foredraft": ours}


def target_options(pair: Pair, on_cpu: bool) -> dict[str, Any]:
    """On a GPU, vLLM's own defaults stand: its platform, graphs and asynchronous scheduling."""
    config, speculation = pair.config, _target_speculation(pair, on_cpu)
    return {
        **(CPU_DEFAULTS | {"kv_cache_memory_bytes": _TARGET_CACHE_BYTES} if on_cpu else {}),
        "served_model_name": config.model,
        "enable_prompt_tokens_details": True,
        "per_request_spec_decode_metrics": "summary" if speculation else None,
        "distributed_executor_backend": "mp" if config.target.ranks > 1 else None,
        **_engine_args(config, config.target),
        "model": pair.target.name,
        "tensor_parallel_size": config.target.tensor_parallel_size,
        "speculative_config": speculation,
        "worker_extension_cls": "foredraft.engine.extension.WorkerExtension",
        "additional_config": _settings(pair, on_cpu, config.target.engine_args),
    }


def drafter_options(pair: Pair, on_cpu: bool) -> dict[str, Any]:
    """An engine whose target is absent, so that only its speculator loads. See `drafters.hosted`."""
    config, speculation = pair.config, _speculation(pair, on_cpu)
    speculation.pop("enable_adaptive_verification", None)  # the target does that
    sizes: dict[str, Any] = {"max_num_seqs": 1024, "dtype": config.target.engine_args.get("dtype")}
    if on_cpu:
        sizes = CPU_DEFAULTS | {"kv_cache_memory_bytes": _DRAFTER_CACHE_BYTES, "max_num_seqs": 256}
    own = _engine_args(config, config.drafter)
    share = float(own.get("gpu_memory_utilization", UTILISATION))  # of the drafter's part of the GPU
    shared = {
        name: value for name, value in config.target.engine_args.items() if name in _SHARED_WITH_THE_DRAFTER
    }
    chunk = human_number(config.target.engine_args.get("max_num_batched_tokens")) or (
        512 if on_cpu else 16_384
    )
    # A pass holds a target's whole step, or a whole proposal for every request.
    rows = max(chunk + sizes["max_num_seqs"], sizes["max_num_seqs"] * (longest_proposal(pair) + 2))
    inside_target = pair.separate is None  # a native head, which is quantised as its target is
    loader = BORROWING_LOADER if inside_target else CPU_LOADER if on_cpu else "auto"
    return {
        **sizes,
        "max_model_len": -1,
        "max_num_batched_tokens": rows,
        **shared,
        **own,
        "gpu_memory_utilization": None if on_cpu else share * config.drafter.gpus,
        "model": pair.target.name,
        "hf_overrides": {"architectures": ["AbsentTarget"]}
        | ({} if inside_target else {"quantization_config": None}),
        "load_format": BORROWING_LOADER,
        "skip_tokenizer_init": True,
        "enable_prefix_caching": False,
        "disable_hybrid_kv_cache_manager": True,
        "async_scheduling": False,
        "distributed_executor_backend": "uni",
        "speculative_config": {"draft_load_config": {"load_format": loader}, **speculation},
        "worker_extension_cls": "foredraft.drafters.hosted.DrafterExtension",
        "additional_config": _settings(pair, on_cpu, own),
    }
