"""Hidden states on their way between a device and a frame's payload.

The target packs them with `pack_rows` and sends `PackedRows.payload`. The drafter calls `from_payload`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from foredraft.drafters.wire.protocol import FeatureDtype, Features, ProtocolError
from foredraft.kernels.gpu import transfer


@dataclass(frozen=True)
class PackedRows:
    """Hidden states in the payload's format, on the host or on their way there."""

    layout: Features
    packed: Tensor  # uint8 [rows, bytes of a row]

    def payload(self, rows: list[int]) -> memoryview:
        """The bytes of these rows, which ascend. Call it only after a wait for the device."""
        array = self.packed.numpy()
        is_prefix = rows[-1] == len(rows) - 1  # the usual case, which needs no copy
        chosen = array[: len(rows)] if is_prefix else array[rows]
        return chosen.reshape(-1).data


def dtype_name(dtype: torch.dtype) -> FeatureDtype:
    """A dtype as `Features` names it. The drafter refuses any that the protocol does not list."""
    return cast(FeatureDtype, str(dtype).removeprefix("torch."))


def pack_rows(sources: Sequence[Tensor], rows: Tensor, eight_bit: bool) -> PackedRows:
    """Start to copy the given rows of `sources`, each [tokens, width], to the host."""
    first = sources[0]
    layout = Features(
        sources=len(sources), width=first.shape[1], dtype=dtype_name(first.dtype), eight_bit=eight_bit
    )
    on_device = transfer.pack(sources, rows, eight_bit)  # uint8 [rows, bytes of a row]
    on_host = on_device.to("cpu", non_blocking=True)  # into pinned memory, which PyTorch reuses
    return PackedRows(layout, on_host)


def from_payload(
    layout: Features | None, payload: memoryview, rows: int, device: torch.device
) -> Tensor | None:
    """A frame's features as [rows, sources * width], or None if it has none."""
    if not rows and not payload:
        return None
    if layout is None:
        raise ProtocolError("features came without their layout")
    dtype: torch.dtype = getattr(torch, layout.dtype)
    row_bytes = transfer.packed_row_bytes(layout.sources, layout.width, dtype, layout.eight_bit)
    if len(payload) != rows * row_bytes:
        raise ProtocolError(f"a payload of {len(payload)} bytes is not {rows} rows of {layout}")

    packed = torch.frombuffer(payload, dtype=torch.uint8).view(rows, -1).to(device)  # [rows, row_bytes]
    # [sources, rows, width]
    unpacked = transfer.unpack(packed, layout.sources, layout.width, dtype, layout.eight_bit)
    return unpacked.transpose(0, 1).flatten(1)
