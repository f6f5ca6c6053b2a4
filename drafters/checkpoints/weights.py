"""Load some of a checkpoint's tensors, downloading only the files that hold them."""

from collections.abc import Collection, Iterator

import torch
from safetensors import safe_open
from torch import Tensor

from foredraft.drafters.checkpoints.checkpoint import PICKLE, Checkpoint, UnreadError


def unpickled(checkpoint: Checkpoint) -> dict[str, Tensor]:
    if not (path := checkpoint.file(PICKLE)):
        raise checkpoint.error(
            f"remote drafting reads safetensors, which {checkpoint.name} lacks; convert it"
        )
    return dict(torch.load(path, "cpu", weights_only=True, mmap=True))


def tensor_names(checkpoint: Checkpoint) -> Collection[str]:
    try:
        return checkpoint.tensors.keys()
    except UnreadError:
        return unpickled(checkpoint).keys()


def read_tensors(checkpoint: Checkpoint, names: Collection[str]) -> Iterator[tuple[str, Tensor]]:
    try:
        files = {name: checkpoint.tensors[name].file for name in names}
    except UnreadError:
        yield from ((name, tensor) for name, tensor in unpickled(checkpoint).items() if name in names)
        return
    for file in sorted(set(files.values())):
        with safe_open(str(checkpoint.file(file)), "pt") as opened:
            yield from ((name, opened.get_tensor(name)) for name in names if files[name] == file)
