"""What can be learnt about a checkpoint, by folder or hub name, without loading it."""

import contextlib
import json
import math
import re
import threading
from collections import Counter
from pathlib import Path

from foredraft.cluster.memory import ModelSize


def weight_files(model: str, revision: str | None) -> list[Path]:
    """The safetensors files that are on this machine already."""
    from huggingface_hub import try_to_load_from_cache  # late: it reads its environment on import

    if Path(model).is_dir():
        return sorted(Path(model).glob("*.safetensors"))
    with contextlib.suppress(ValueError):  # not a hub name
        if isinstance(config := try_to_load_from_cache(model, "config.json", revision=revision), str):
            return sorted(Path(config).parent.glob("*.safetensors"))
    return []


def weights_by_dtype(model: str, revision: str | None, token: str | None = None) -> Counter[str]:
    """How many weights the checkpoint has of each safetensors dtype. Empty if its headers cannot be read."""
    from huggingface_hub import get_safetensors_metadata

    counts = Counter[str]()
    try:
        if not (files := weight_files(model, revision)):
            return Counter(
                get_safetensors_metadata(model, revision=revision, token=token, timeout=20).parameter_count
            )
        for path in files:
            with path.open("rb") as file:
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            header.pop("__metadata__", None)
            for tensor in header.values():
                counts[tensor["dtype"]] += math.prod(tensor["shape"])
    except Exception:  # another format, no access or a damaged file: vLLM says which when it loads
        counts.clear()
    return counts


def weight_bytes(model: str, revision: str | None, token: str | None = None) -> int:
    """On a GPU, where vLLM loads float32 weights as 16 bits. 0 if unknown."""
    total = 0
    for dtype, count in weights_by_dtype(model, revision, token).items():
        bits = 16 if dtype == "F32" else int(match[0]) if (match := re.search(r"\d+", dtype)) else 8
        total += count * bits // 8
    return total


def model_size(model: str, revision: str | None, token: str | None = None) -> ModelSize | None:
    from huggingface_hub import hf_hub_download

    try:
        is_folder = Path(model).is_dir()
        path = (
            f"{model}/config.json"
            if is_folder
            else hf_hub_download(model, "config.json", revision=revision, token=token)
        )
        size = ModelSize.from_config(
            json.loads(Path(path).read_bytes()), weight_bytes(model, revision, token)
        )
    except Exception:  # no access, or a configuration of an unfamiliar shape
        return None
    return size if size.weight_bytes else None


def read_ahead(model: str, revision: str | None) -> None:
    """Bring the weights into the page cache in the background, while vLLM is being imported."""

    def read() -> None:
        buffer = bytearray(64 << 20)
        for path in weight_files(model, revision):
            with contextlib.suppress(OSError), path.open("rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass

    threading.Thread(target=read, name="foredraft-read-ahead", daemon=True).start()
