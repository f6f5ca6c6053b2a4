"""Hidden states between a device and a frame's payload."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from foredraft.drafters.protocol import Features, ProtocolError
from foredraft.kernels import transfer


def to_payload(sources: Sequence[Tensor], rows: list[int], eight_bit: bool) -> tuple[Features, memoryview]:
    """The given rows of `sources`, each [tokens, width]."""
    first = sources[0]
    packed = transfer.pack(sources, torch.tensor(rows, dtype=torch.int32, device=first.device), eight_bit)
    if not packed.is_cpu:  # PyTorch keeps pinned buffers for reuse
        packed = torch.empty(packed.shape, dtype=torch.uint8, pin_memory=True).copy_(packed)
    dtype: Any = str(first.dtype).removeprefix("torch.")
    return Features(len(sources), first.shape[1], dtype, eight_bit), packed.view(-1).numpy().data


def from_payload(
    layout: Features | None, payload: memoryview, rows: int, device: torch.device
) -> Tensor | None:
    """[rows, sources * width], or None if the frame has no features."""
    if not rows and not payload:
        return None
    if layout is None:
        raise ProtocolError("features came without their layout")
    shape = (layout.sources, layout.width, getattr(torch, layout.dtype), layout.eight_bit)
    if len(payload) != rows * transfer.packed_row_bytes(*shape):
        raise ProtocolError(f"a payload of {len(payload)} bytes is not {rows} rows of {layout}")
    sources = transfer.unpack(torch.frombuffer(payload, dtype=torch.uint8).view(rows, -1).to(device), *shape)
    return sources.transpose(0, 1).flatten(1)
