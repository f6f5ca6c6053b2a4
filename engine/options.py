"""The `vllm serve` options that a configuration amounts to. Nothing here imports vLLM."""

import re
from pathlib import Path
from typing import Any

from foredraft.cluster.config import Config, Pool
from foredraft.cluster.memory import UTILISATION
from foredraft.cluster.speculation import Speculation

REMOTE_METHOD = "foredraft_remote"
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

_VERIFIER_KEYS = ("rejection_sample_method", "num_speculative_tokens_per_batch_size")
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


def locate(model: str, base: Path) -> str:
    """A folder relative to `base` as a full path; a hub name as it is."""
    folder = base / Path(model).expanduser()
    return str(folder) if folder.is_dir() else model


def human_number(value: Any) -> int:
    """As vLLM reads it: `2g` is 2e9 and `2G` is 2 GiB. Anything else gives 0, and vLLM's parser judges it."""
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgt]?)", str(value), re.IGNORECASE):
        number, unit = match.groups()
        return int(float(number) * (1024 if unit.isupper() else 1000) ** " kmgt".index(unit.lower() or " "))
    return 0


def cpu_cache_bytes(pool: Pool, is_drafter: bool) -> int:
    """The KV cache of one CPU rank."""
    default = _DRAFTER_CACHE_BYTES if is_drafter else _TARGET_CACHE_BYTES
    return human_number(pool.engine_args.get("kv_cache_memory_bytes", default))


def _engine_args(config: Config, pool: Pool) -> dict[str, Any]:
    skipped = _GPU_ONLY if config.rehearsal else ()
    return {name: value for name, value in pool.engine_args.items() if name.partition(".")[0] not in skipped}


def _colocated(speculation: Speculation, base: Path) -> dict[str, Any] | None:
    if speculation.method == "none":
        return None
    config = {
        "method": speculation.method,
        "num_speculative_tokens": speculation.length,
        **speculation.options,
    }
    if speculation.model:
        config["model"] = locate(speculation.model, base)
    if speculation.method == "ngram" and not config.keys() & {"prompt_lookup_min", "prompt_lookup_max"}:
        # vLLM verifies a full proposal even without a match, so a short match can only help.
        config |= {"prompt_lookup_min": 2, "prompt_lookup_max": 5}
    return config


def _remote(config: Config, on_cpu: bool) -> dict[str, Any]:
    options = config.speculation.options
    drafts_on_cpu = on_cpu or (config.drafter.hardware or config.hardware[0]) == "cpu"
    deadline = config.drafter.deadline_ms or (2000 if drafts_on_cpu else 100)
    return {
        "method": REMOTE_METHOD,
        "num_speculative_tokens": config.speculation.length,
        "speculator_options": {"deadline_ms": deadline, **(options.get("speculator_options") or {})},
        **{key: options[key] for key in _VERIFIER_KEYS if key in options},
    }


def target_options(config: Config, on_cpu: bool, base: Path) -> dict[str, Any]:
    """On a GPU, vLLM's own defaults stand: its platform, graphs and asynchronous scheduling."""
    remote = config.placement == "disaggregated"
    speculation = _remote(config, on_cpu) if remote else _colocated(config.speculation, base)
    return {
        **(CPU_DEFAULTS | {"kv_cache_memory_bytes": _TARGET_CACHE_BYTES} if on_cpu else {}),
        "served_model_name": config.model,
        "enable_prompt_tokens_details": True,
        "per_request_spec_decode_metrics": "summary" if speculation else None,
        "distributed_executor_backend": "mp" if config.target.ranks > 1 else None,
        **_engine_args(config, config.target),
        "model": locate(config.model, base),
        "tensor_parallel_size": config.target.tensor_parallel_size,
        "speculative_config": speculation,
        "worker_extension_cls": "foredraft.engine.extension.WorkerExtension",
    }


def drafter_options(config: Config, on_cpu: bool, base: Path) -> dict[str, Any]:
    """An engine whose target is absent, so that only its speculator loads. See `drafters.hosted`."""
    speculation = _colocated(config.speculation, base) or {}
    speculation.pop("speculator_options", None)
    if on_cpu:
        sizes = CPU_DEFAULTS | {"kv_cache_memory_bytes": _DRAFTER_CACHE_BYTES, "max_num_seqs": 256}
    else:
        sizes = {"max_num_seqs": 1024, "dtype": config.target.engine_args.get("dtype")}
    own = _engine_args(config, config.drafter)
    share = float(own.get("gpu_memory_utilization", UTILISATION))  # of the drafter's part of the GPU
    shared = {
        name: value for name, value in config.target.engine_args.items() if name in _SHARED_WITH_THE_DRAFTER
    }
    chunk = human_number(config.target.engine_args.get("max_num_batched_tokens")) or (
        512 if on_cpu else 16_384
    )
    return {
        **sizes,
        "max_model_len": -1,
        "max_num_batched_tokens": chunk + sizes["max_num_seqs"],  # a target's whole step fits in one pass
        **shared,
        **own,
        "gpu_memory_utilization": None if on_cpu else share * config.drafter.gpus,
        "model": locate(config.model, base),
        "hf_overrides": {"architectures": ["AbsentTarget"], "quantization_config": None},
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "enable_prefix_caching": False,
        "disable_hybrid_kv_cache_manager": True,
        "async_scheduling": False,
        "distributed_executor_backend": "uni",
        "speculative_config": {"draft_load_config": {"load_format": "auto"}, **speculation},
    }
