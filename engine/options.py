"""The `vllm serve` options that a configuration amounts to. Nothing here imports vLLM."""

import re
from pathlib import Path
from typing import Any

from foredraft.cluster.config import Config
from foredraft.cluster.speculation import Speculation

CPU_DEFAULTS: dict[str, Any] = {
    "enforce_eager": True,
    "async_scheduling": False,  # there is no device whose work the scheduler could overlap
    "kv_cache_memory_bytes": 1792 << 20,  # a context of over 4,096 tokens for the default pair
    "max_model_len": -1,  # the model's own, or as much as the cache holds
    "max_num_seqs": 64,
    "max_num_batched_tokens": 512,  # a prefill chunk stalls running streams for this many tokens
}


def speculative_config(speculation: Speculation) -> dict[str, Any] | None:
    if speculation.method == "none":
        return None
    config = {
        "method": speculation.method,
        "num_speculative_tokens": speculation.length,
        **speculation.options,
    }
    if speculation.model:
        config["model"] = speculation.model
    if speculation.method == "ngram" and not config.keys() & {"prompt_lookup_min", "prompt_lookup_max"}:
        # vLLM verifies a full proposal even without a match, so a short match can only help.
        config |= {"prompt_lookup_min": 2, "prompt_lookup_max": 5}
    return config


def target_options(config: Config, on_cpu: bool, base: Path) -> dict[str, Any]:
    """On a GPU, vLLM's own defaults stand: its platform, graphs and asynchronous scheduling."""
    speculation = speculative_config(config.speculation)
    if speculation and "model" in speculation:
        speculation["model"] = locate(speculation["model"], base)
    return {
        **(CPU_DEFAULTS if on_cpu else {}),
        "served_model_name": config.model,
        "enable_prompt_tokens_details": True,
        "per_request_spec_decode_metrics": "summary" if speculation else None,
        "distributed_executor_backend": "mp" if config.target.ranks > 1 else None,
        **config.target.engine_args,
        "model": locate(config.model, base),
        "tensor_parallel_size": config.target.tensor_parallel_size,
        "speculative_config": speculation,
        "worker_extension_cls": "foredraft.engine.timing.TimingExtension",
    }


def locate(model: str, base: Path) -> str:
    """A folder relative to `base` as a full path; a hub name as it is."""
    folder = base / Path(model).expanduser()
    return str(folder) if folder.is_dir() else model


def cache_bytes(engine_args: dict[str, Any]) -> int:
    """The KV cache of one CPU rank. vLLM reads `2g` as 2e9 and `2G` as 2 GiB."""
    size = str((CPU_DEFAULTS | engine_args)["kv_cache_memory_bytes"])
    if match := re.fullmatch(r"([\d.]+)([kmgt]?)", size, re.IGNORECASE):
        number, unit = match.groups()
        return int(float(number) * (1024 if unit.isupper() else 1000) ** " kmgt".index(unit.lower() or " "))
    return 0  # vLLM's parser names what is wrong with it
