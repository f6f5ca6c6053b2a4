"""Record which tensors some PyTorch code reads and writes, even if they have shapes and no data.

It relies on PyTorch's private `TorchDispatchMode` seeing every operation, and on an operation that works in
place writing to its first tensor.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from foredraft.drafters.checkpoints.checkpoint import UnreadError


class TensorUses(TorchDispatchMode):
    """A context that notes whose memory each operation reads and writes. Taking a view does neither."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._read: set[torch.UntypedStorage] = set()
        self._written: set[torch.UntypedStorage] = set()

    def has_read(self, tensor: Tensor) -> bool:
        """Return whether any operation took this tensor, or a view of it, as an argument."""
        return tensor.untyped_storage() in self._read

    def has_written(self, tensor: Tensor) -> bool:
        """Return whether any operation changed this tensor, or a view of it."""
        return tensor.untyped_storage() in self._written

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        tensors = [argument for argument in tree_leaves(args) if isinstance(argument, Tensor)]
        takes_a_value = func is torch.ops.aten._local_scalar_dense.default  # as `Tensor.item` does
        if takes_a_value and tensors[0].is_meta:
            raise UnreadError("vLLM's loader needs the values of its tensors")

        if tensors and not func.is_view:
            self._read.update(tensor.untyped_storage() for tensor in tensors)
            if func._schema.is_mutable:
                self._written.add(tensors[0].untyped_storage())
        return func(*args, **(kwargs or {}))
