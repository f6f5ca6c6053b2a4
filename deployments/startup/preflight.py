"""Checks that take a second, made before a start-up that takes a minute."""

import contextlib
import socket
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import psutil

from foredraft.cluster.errors import DeployError, PassingError
from foredraft.cluster.placement.pools import TRAINER, DeploymentSpec
from foredraft.drafters.checkpoints.checkpoint import Checkpoint
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.engine.launch.options import cpu_cache_bytes

_RUNTIME_BYTES = 2 << 30  # vLLM's front end and engine, before any weights

# What a weight takes on the CPU platform, by its dtype in the checkpoint.
_BYTES_PER_WEIGHT = {"BF16": 2, "I8": 1, "U8": 1, "F8_E4M3": 1}
_BYTES_PER_OTHER_WEIGHT = 4


@dataclass(frozen=True)
class _MemoryCgroup:
    """Where one version of Linux's control groups shows a container's memory."""

    folder: Path
    limit_file: str
    used_statistic: str  # in memory.stat; it leaves out the page cache, which the kernel can free

    def limit_bytes(self) -> int:
        """Raises if this version is not in use, or sets no limit."""
        return int((self.folder / self.limit_file).read_text())

    def available_bytes(self) -> int:
        """What the limit leaves. Raises if this version is not in use, or sets no limit."""
        lines = (self.folder / "memory.stat").read_text().splitlines()
        statistics = dict(line.split() for line in lines)
        return self.limit_bytes() - int(statistics[self.used_statistic])


_CGROUPS = (
    _MemoryCgroup(Path("/sys/fs/cgroup"), "memory.max", "anon"),  # version 2
    _MemoryCgroup(Path("/sys/fs/cgroup/memory"), "memory.limit_in_bytes", "total_rss"),  # version 1
)


def available_memory() -> int:
    """The bytes that this machine has free, or what the container's limit leaves if that is less."""
    available = psutil.virtual_memory().available
    for cgroup in _CGROUPS:
        with contextlib.suppress(OSError, ValueError, KeyError):
            available = min(available, cgroup.available_bytes())
    return available


def total_memory() -> int:
    """The bytes that this machine has, or the container's limit if that is less."""
    total = psutil.virtual_memory().total
    for cgroup in _CGROUPS:
        with contextlib.suppress(OSError, ValueError):
            total = min(total, cgroup.limit_bytes())
    return total


def check_memory(pair: Pair, replicas: Iterable[DeploymentSpec]) -> None:
    """Raise if these CPU replicas would not fit. Weights whose size cannot be learnt count as nothing.

    The error is a `PassingError` if they would fit once other processes have freed their memory.
    """
    weights = 0
    cache = 0
    runtime = 0
    training = 0
    for spec in replicas:
        if spec.is_for_learning:
            training += _training_bytes(pair) if spec.name == TRAINER else 0
            continue
        weights += sum(_weight_bytes(checkpoint) for checkpoint in pair.loaded_by(spec.is_drafter))
        cache += cpu_cache_bytes(spec.pool, spec.is_drafter) * spec.pool.ranks
        runtime += _RUNTIME_BYTES

    needed = weights + cache + runtime + training
    available = available_memory()
    if needed > available:
        error_type = DeployError if needed > total_memory() else PassingError
        for_training = f", {training / 1e9:.1f} for the trainer and its buffer" if training else ""
        raise error_type(
            f"not enough memory: {needed / 1e9:.1f} GB is needed ({weights / 1e9:.1f} for weights, "
            f"{cache / 1e9:.1f} for the KV cache, {runtime / 1e9:.1f} for vLLM{for_training}) and "
            f"{available / 1e9:.1f} GB is available; free some, choose a smaller model, or lower "
            "engine_args.kv_cache_memory_bytes"
        )


def check_port(host: str, port: int) -> None:
    """Raise if Serve's proxy could not listen on this port."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.socket(family) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((host, port))
        except OSError as error:
            raise DeployError(
                f"cannot listen on {host}:{port}: {error.strerror}; stop the program that holds the port, "
                "or set http_options.port in a config file"
            ) from None


def _training_bytes(pair: Pair) -> int:
    learning = pair.config.learning
    assert learning is not None
    buffer = 0 if learning.buffer_directory else round(learning.buffer_megabytes * 1e6)
    return buffer + _RUNTIME_BYTES * learning.trainer.workers


def _weight_bytes(checkpoint: Checkpoint) -> int:
    counts = checkpoint.weights_by_dtype()
    return sum(
        count * _BYTES_PER_WEIGHT.get(dtype, _BYTES_PER_OTHER_WEIGHT) for dtype, count in counts.items()
    )
