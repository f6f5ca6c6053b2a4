"""Checks that take a second, made before a start-up that takes a minute."""

import contextlib
import socket
from collections.abc import Iterable
from pathlib import Path

import psutil

from foredraft.cluster.errors import DeployError
from foredraft.cluster.placement.pools import DeploymentSpec
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.engine.launch.options import cpu_cache_bytes

_RUNTIME_BYTES = 2 << 30  # vLLM's front end and engine, before any weights
_BYTES_PER_WEIGHT = {"BF16": 2, "I8": 1, "U8": 1, "F8_E4M3": 1}  # on the CPU platform; the rest take 4


def available_memory() -> int:
    """What this machine has free, or what the container's limit leaves if that is less."""
    available = psutil.virtual_memory().available
    for folder, limit, used in (("", "memory.max", "anon"), ("memory", "memory.limit_in_bytes", "total_rss")):
        with contextlib.suppress(OSError, ValueError, KeyError):
            group = Path("/sys/fs/cgroup", folder)
            usage = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
            available = min(available, int((group / limit).read_text()) - int(usage[used]))
    return available


def check_memory(pair: Pair, replicas: Iterable[DeploymentSpec]) -> None:
    """Raise if these CPU replicas would not fit. Weights whose size cannot be learnt count as nothing."""
    weights = cache = runtime = 0
    for spec in replicas:
        for checkpoint in pair.loaded_by(spec.is_drafter):
            counts = checkpoint.weights_by_dtype()
            weights += sum(count * _BYTES_PER_WEIGHT.get(dtype, 4) for dtype, count in counts.items())
        cache += cpu_cache_bytes(spec.pool, spec.is_drafter) * spec.pool.ranks
        runtime += _RUNTIME_BYTES
    if (needed := weights + cache + runtime) > (available := available_memory()):
        raise DeployError(
            f"not enough memory: {needed / 1e9:.1f} GB is needed ({weights / 1e9:.1f} for weights, "
            f"{cache / 1e9:.1f} for the KV cache, {runtime / 1e9:.1f} for vLLM) and "
            f"{available / 1e9:.1f} GB is available; free some, choose a smaller model, or lower "
            "engine_args.kv_cache_memory_bytes"
        )


def check_port(host: str, port: int) -> None:
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((host, port))
        except OSError as error:
            raise DeployError(
                f"cannot listen on {host}:{port}: {error.strerror}; stop the program that holds the port, "
                "or set http_options.port in a config file"
            ) from None
