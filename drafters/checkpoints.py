"""What can be learnt about a checkpoint, by folder or hub name, without loading it."""

import contextlib
import json
import math
import threading
from collections import Counter
from pathlib import Path


def weight_files(model: str, revision: str | None) -> list[Path]:
    """The safetensors files that are on this machine already."""
    from huggingface_hub import try_to_load_from_cache  # late: it reads its environment on import

    if Path(model).is_dir():
        return sorted(Path(model).glob("*.safetensors"))
    with contextlib.suppress(ValueError):  # not a hub name
        if isinstance(config := try_to_load_from_cache(model, "config.json", revision=revision), str):
            return sorted(Path(config).parent.glob("*.safetensors"))
    return []


def weights_by_dtype(model: str, revision: str | None) -> Counter[str]:
    """How many weights the checkpoint has of each safetensors dtype. Empty if its headers cannot be read."""
    from huggingface_hub import get_safetensors_metadata

    counts = Counter[str]()
    try:
        if not (files := weight_files(model, revision)):
            return Counter(get_safetensors_metadata(model, revision=revision, timeout=20).parameter_count)
        for path in files:
            with path.open("rb") as file:
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            header.pop("__metadata__", None)
            for tensor in header.values():
                counts[tensor["dtype"]] += math.prod(tensor["shape"])
    except Exception:  # another format, no access or a damaged file: vLLM says which when it loads
        counts.clear()
    return counts


def read_ahead(model: str, revision: str | None) -> None:
    """Bring the weights into the page cache in the background, while vLLM is being imported."""

    def read() -> None:
        buffer = bytearray(64 << 20)
        for path in weight_files(model, revision):
            with contextlib.suppress(OSError), path.open("rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass

    threading.Thread(target=read, name="foredraft-read-ahead", daemon=True).start()
