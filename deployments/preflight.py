"""Checks that take a second, made before a start-up that takes a minute."""

import contextlib
import socket
from collections.abc import Iterable
from pathlib import Path

import psutil

from foredraft.cluster.config import Config
from foredraft.cluster.errors import DeployError
from foredraft.cluster.pools import Demand
from foredraft.drafters.checkpoints import weights_by_dtype
from foredraft.engine.options import cpu_cache_bytes, locate

_RUNTIME_BYTES = 2 << 30  # vLLM's front end and engine, before any weights
_BYTES_PER_WEIGHT = {"BF16": 2, "I8": 1, "U8": 1, "F8_E4M3": 1}  # on the CPU platform; the rest take 4


def checkpoints(config: Config, base: Path, is_drafter: bool) -> list[tuple[str, str, str | None]]:
    """(field, folder or hub name, revision) of each model whose weights a replica loads."""
    speculation = config.speculation
    found = (
        []
        if is_drafter
        else [("model", locate(config.model, base), config.target.engine_args.get("revision"))]
    )
    if speculation.checkpoint and is_drafter == (config.placement == "disaggregated"):
        found.append(
            ("speculation.model", locate(speculation.checkpoint, base), speculation.options.get("revision"))
        )
    return found


def check_model(field: str, model: str, revision: str | None, token: str | None = None) -> None:
    """Raise if there is no such folder and the hub does not serve the name."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache
    from huggingface_hub.errors import HfHubHTTPError, HFValidationError, RemoteEntryNotFoundError

    if Path(model).is_dir():
        if not any((Path(model) / name).is_file() for name in ("config.json", "params.json")):
            raise DeployError(f"{field}: the folder {model!r} holds no config.json")
        return
    if "://" in model or Path(model).is_file():  # object storage or a single file, which vLLM resolves
        return
    try:
        url = hf_hub_url(model, "config.json", revision=revision)
        if isinstance(try_to_load_from_cache(model, "config.json", revision=revision), str):
            return
        get_hf_file_metadata(url, token=token, timeout=20)
    except RemoteEntryNotFoundError:
        pass  # the repository exists, in a layout that vLLM may know
    except HFValidationError:
        raise DeployError(
            f"{field}: {model!r} is neither a folder nor a hub name such as Qwen/Qwen3-8B"
        ) from None
    except HfHubHTTPError as error:
        raise DeployError(
            f"{field}: {model!r} is not a folder, and the Hugging Face hub answered "
            f"{error.response.status_code}; check the spelling, and set HF_TOKEN if it is gated or private"
        ) from None
    except Exception as error:  # the hub's HTTP library raises its own kinds
        raise DeployError(
            f"{field}: {model!r} is not a folder, and the hub is unreachable: {error}"
        ) from None


def available_memory() -> int:
    """What this machine has free, or what the container's limit leaves if that is less."""
    available = psutil.virtual_memory().available
    for folder, limit, used in (("", "memory.max", "anon"), ("memory", "memory.limit_in_bytes", "total_rss")):
        with contextlib.suppress(OSError, ValueError, KeyError):
            group = Path("/sys/fs/cgroup", folder)
            usage = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
            available = min(available, int((group / limit).read_text()) - int(usage[used]))
    return available


def check_memory(config: Config, base: Path, replicas: Iterable[Demand]) -> None:
    """Raise if these CPU replicas would not fit. Weights whose size cannot be learnt count as nothing."""
    weights = cache = runtime = 0
    for demand in replicas:
        for _, model, revision in checkpoints(config, base, demand.is_drafter):
            counts = weights_by_dtype(model, revision)
            weights += sum(count * _BYTES_PER_WEIGHT.get(dtype, 4) for dtype, count in counts.items())
        cache += cpu_cache_bytes(demand.pool, demand.is_drafter) * demand.pool.ranks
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
