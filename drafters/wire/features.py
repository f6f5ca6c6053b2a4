"""Hidden states between a device and a frame's payload."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from foredraft.drafters.wire.protocol import Features, ProtocolError
from foredraft.kernels.gpu import transfer


@dataclass(frozen=True)
class PackedRows:
    """Hidden states in the payload's format, on the host or on their way there."""

    layout: Features
    packed: Tensor  # uint8 [rows, bytes]

    def payload(self, rows: list[int]) -> memoryview:
        """These rows, which ascend. Call it only after a wait for the device."""
        array = self.packed.numpy()
        is_prefix = rows[-1] == len(rows) - 1
        chosen = array[: len(rows)] if is_prefix else array[rows]
        return chosen.reshape(-1).data


def pack_rows(sources: Sequence[Tensor], rows: Tensor, eight_bit: bool) -> PackedRows:
    """Start to copy the given rows of `sources`, each [tokens, width], to the host."""
    first = sources[0]
    dtype: Any = str(first.dtype).removeprefix("torch.")
    layout = Features(len(sources), first.shape[1], dtype, eight_bit)
    packed = transfer.pack(sources, rows, eight_bit)
    return PackedRows(layout, packed.to("cpu", non_blocking=True))  # into pinned memory, which PyTorch reuses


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
