"""Load some of a checkpoint's tensors, downloading only the files that hold them.

Weights are read from safetensors files or, for a checkpoint that has none, from PyTorch's pickle.
"""

from collections.abc import Collection, Iterator

import torch
from safetensors import safe_open
from torch import Tensor

from foredraft.drafters.checkpoints.checkpoint import PICKLE, Checkpoint, UnreadError


def tensor_names(checkpoint: Checkpoint) -> Collection[str]:
    """Return the names of all of a checkpoint's tensors."""
    try:
        return checkpoint.tensors.keys()
    except UnreadError:
        return unpickled(checkpoint).keys()


def read_tensors(checkpoint: Checkpoint, names: Collection[str]) -> Iterator[tuple[str, Tensor]]:
    """Yield each of the named tensors with its name, on the CPU, one file at a time."""
    try:
        stored = checkpoint.tensors
    except UnreadError:
        for name, tensor in unpickled(checkpoint).items():
            if name in names:
                yield name, tensor
        return

    names_by_file: dict[str, list[str]] = {}
    for name in names:
        names_by_file.setdefault(stored[name].file, []).append(name)
    for file in sorted(names_by_file):
        with safe_open(str(checkpoint.file(file)), framework="pt") as opened:
            for name in names_by_file[file]:
                yield name, opened.get_tensor(name)


def unpickled(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Return the tensors in a checkpoint's pickle, mapped from the file. No code in the pickle is run."""
    path = checkpoint.file(PICKLE)
    if path is None:
        raise checkpoint.error(
            f"remote drafting reads safetensors, which {checkpoint.name} lacks; convert it"
        )
    return dict(torch.load(path, map_location="cpu", weights_only=True, mmap=True))
