"""The header of a safetensors file, which gives each tensor's name, type and shape without its values."""

import math
import re
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from foredraft.drafters.checkpoints.errors import BadCheckpointError

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"  # of a checkpoint in several files: which one holds each tensor


class StoredTensor(NamedTuple):
    """One tensor, as a header describes it."""

    file: str
    dtype: str  # as safetensors names it, such as BF16 or F8_E4M3
    shape: tuple[int, ...]

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


def read_header(path: Path) -> dict[str, StoredTensor]:
    """Return a file's tensors by name, in the order in which they are stored.

    The library checks that the tensors fill the file exactly, so a broken download is found here.
    """
    tensors: dict[str, StoredTensor] = {}
    try:
        # No values are read. Naming NumPy as the framework keeps the library from importing PyTorch.
        with safe_open(path, framework="numpy") as file:
            for name in file.offset_keys():
                tensor = file.get_slice(name)
                tensors[name] = StoredTensor(path.name, tensor.get_dtype(), tuple(tensor.get_shape()))
    except (OSError, SafetensorError):
        if not path.exists():  # the library calls any file that it cannot open "not found"
            raise BadCheckpointError(f"{path} is missing; download it") from None
        raise BadCheckpointError(f"{path} is cut short or damaged; download it again") from None
    return tensors


def loaded_bytes(dtype: str, elements: int, float_bytes: int) -> int:
    """Return what so many elements take on a GPU whose engine computes in floats of `float_bytes`."""
    if dtype in ("F32", "F16", "BF16"):
        return elements * float_bytes
    return elements * bits_when_loaded(dtype) // 8


def bits_when_loaded(dtype: str) -> int:
    """Return the bits that one element takes on a GPU, where vLLM loads float32 weights as 16 bits."""
    if dtype == "F32":
        return 16
    width = re.search(r"\d+", dtype)
    if width is None:  # BOOL
        return 8
    return int(width.group())
