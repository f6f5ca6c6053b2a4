"""The `vllm serve` options that a configuration amounts to. Nothing here imports vLLM."""

import copy
from typing import Any

from foredraft.cluster.config import Config, Pool
from foredraft.cluster.config.section import as_mapping, human_number
from foredraft.cluster.placement.hardware import CUDA
from foredraft.cluster.placement.memory import UTILISATION
from foredraft.drafters.checkpoints.pair import Pair, exceeds_drafter_context
from foredraft.drafters.methods import longest_proposal, method_of
from foredraft.engine.names import BORROWING_LOADER, CPU_LOADER, LONG_CONTEXT_METHOD, remote_method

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
_DRAFTER_CHECKPOINT_KEYS = ("model", "subfolder", "revision", "code_revision", "quantization")
_GPU_ONLY_SPECULATION = ("enable_adaptive_verification", "attention_backend", "moe_backend")
_SHARED_WITH_THE_DRAFTER = (
    "trust_remote_code",
    "code_revision",
    "config_format",
    "download_dir",
    "hf_token",
)
_FOLLOWED_ON_THE_SAME_GPUS = ("attention_backend", "attention_config", "block_size")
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


def pool_environment(config: Config, pool: Pool) -> dict[str, str]:
    """A drafter reads the target's configuration too, so it gets what that takes."""
    followed = ("HF_", "VLLM_ALLOW_LONG_MAX_MODEL_LEN")
    shared = {name: value for name, value in config.target.env.items() if name.startswith(followed)}
    return shared | pool.env


def engine_args(config: Config, pool: Pool) -> dict[str, Any]:
    skipped = _GPU_ONLY if config.rehearsal else ()
    return {name: value for name, value in pool.engine_args.items() if name.partition(".")[0] not in skipped}


def _speculation(pair: Pair, on_cpu: bool) -> dict[str, Any]:
    """As vLLM would take it to draft in place."""
    method, options = method_of(pair), pair.config.speculation.options
    config = {"method": method.vllm_name, "num_speculative_tokens": longest_proposal(pair), **options}
    if pair.separate and pair.separate.subfolder:
        config["subfolder"] = pair.separate.subfolder
    elif pair.separate:
        config["model"] = pair.separate.name
        if pair.separate.revision:
            config["revision"] = pair.separate.revision
    if method.name.startswith("ngram") and not config.keys() & {"prompt_lookup_min", "prompt_lookup_max"}:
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
            {"method": LONG_CONTEXT_METHOD}
            if method.name == "draft_model" and exceeds_drafter_context(pair)
            else {}
        )
    kept = _VERIFIER_KEYS + (() if method.takes == "tokens" else _DRAFTER_CHECKPOINT_KEYS)
    return {
        "method": remote_method(method),
        **{key: value for key, value in config.items() if key in kept},
        **({} if method.takes == "tokens" else {"draft_tensor_parallel_size": 1}),
    }


def _rests(pair: Pair) -> str:
    """Whether the drafter may skip tokens while nothing is proposed."""
    if pair.is_remote:
        return "freely"
    in_lockstep = int(pair.config.target.engine_args.get("data_parallel_size", 1)) > 1
    if pair.config.speculation.method == "draft_model" and not in_lockstep:
        return "with gaps"
    return "never"  # a head costs too little to bother


def _settings(pair: Pair, on_cpu: bool, arguments: dict[str, Any]) -> dict[str, Any]:
    """vLLM's `additional_config`, with a section for the parts of Foredraft that run inside it."""
    config = pair.config
    ours: dict[str, Any] = {
        "confidence": config.speculation.verifies_adaptively and config.speculation.method == "dspark"
    }
    ours["capture_text"] = config.tracing.capture_text
    ours["rests"] = _rests(pair)
    if pair.is_remote:
        drafts_on_cpu = on_cpu or (config.drafter.hardware or config.hardware[0]) == "cpu"
        ours["deadline_ms"] = config.drafter.deadline_ms or (2000 if drafts_on_cpu else 100)
        ours["overlap"] = config.drafter.overlap
        ours["eight_bit"] = config.drafter.eight_bit_features
        ours["gpu_share"] = config.drafter.gpus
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
        **engine_args(config, config.target),
        "model": pair.target.name,
        "revision": pair.target.revision,
        "tensor_parallel_size": config.target.tensor_parallel_size,
        "speculative_config": speculation,
        "worker_extension_cls": "foredraft.engine.worker.extension.WorkerExtension",
        "additional_config": _settings(pair, on_cpu, config.target.engine_args),
    }


def _followed_by_the_drafter(config: Config, on_cpu: bool) -> dict[str, Any]:
    """The target's options that a colocated drafter would run under too."""
    followed = {*_SHARED_WITH_THE_DRAFTER, "max_model_len"}
    # An attention backend belongs to one maker's GPUs.
    drafts_on_cuda = (config.drafter.hardware or config.hardware[0]) == CUDA.name
    if not on_cpu and all((name == CUDA.name) == drafts_on_cuda for name in config.hardware):
        followed.update(_FOLLOWED_ON_THE_SAME_GPUS)
    own = {name.partition(".")[0] for name in config.drafter.engine_args}
    if own & {"attention_backend", "attention_config"}:  # vLLM refuses a backend that is named in both
        followed -= {"attention_backend", "attention_config"}
    arguments = engine_args(config, config.target)
    return {name: value for name, value in arguments.items() if name.partition(".")[0] in followed}


def _hf_overrides(config: Config) -> dict[str, Any]:
    """The target's, which may lengthen its context, whether they are one mapping or dotted keys."""
    arguments = config.target.engine_args
    overrides: dict[str, Any] = copy.deepcopy(dict(as_mapping(arguments.get("hf_overrides"))))
    for name, value in arguments.items():
        if name.startswith("hf_overrides."):
            *sections, key = name.split(".")[1:]
            section = overrides
            for inner in sections:
                section = section.setdefault(inner, {})
            section[key] = value
    return overrides


def drafter_options(pair: Pair, on_cpu: bool) -> dict[str, Any]:
    """An engine whose target is absent, so that only its speculator loads. See `drafters.hosted`."""
    config, speculation = pair.config, _speculation(pair, on_cpu)
    speculation.pop("enable_adaptive_verification", None)  # the target does that
    sizes: dict[str, Any] = {"max_num_seqs": 1024, "dtype": config.target.engine_args.get("dtype")}
    if on_cpu:
        sizes = CPU_DEFAULTS | {"kv_cache_memory_bytes": _DRAFTER_CACHE_BYTES, "max_num_seqs": 256}
    own = engine_args(config, config.drafter)
    share = float(own.get("gpu_memory_utilization", UTILISATION))  # of the drafter's part of the GPU
    chunk = human_number(config.target.engine_args.get("max_num_batched_tokens")) or (
        512 if on_cpu else 16_384
    )
    # A pass holds a target's whole step, or a whole proposal for every request.
    requests = human_number(own.get("max_num_seqs")) or sizes["max_num_seqs"]
    rows = max(chunk + requests, requests * (longest_proposal(pair) + 2))
    inside_target = pair.separate is None  # a native head, which is quantised as its target is
    loader = BORROWING_LOADER if inside_target else CPU_LOADER if on_cpu else "auto"
    return {
        **sizes,
        "max_model_len": -1,
        "max_num_batched_tokens": rows,
        "revision": pair.target.revision,
        **_followed_by_the_drafter(config, on_cpu),
        **own,
        "gpu_memory_utilization": None if on_cpu else share * config.drafter.gpus,
        "model": pair.target.name,
        "hf_overrides": _hf_overrides(config)
        | {"architectures": ["AbsentTarget"]}
        | ({} if inside_target else {"quantization_config": None}),
        "load_format": BORROWING_LOADER,
        "skip_tokenizer_init": True,
        "enable_prefix_caching": False,
        "disable_hybrid_kv_cache_manager": True,
        "async_scheduling": False,
        "distributed_executor_backend": "uni",
        "speculative_config": {"draft_load_config": {"load_format": loader}, **speculation},
        "worker_extension_cls": "foredraft.drafters.hosting.runner.DrafterExtension",
        "additional_config": _settings(pair, on_cpu, own),
    }
