"""A model of how Ray hands out GPUs, by which a placement can be worked out before anything starts."""

from collections.abc import Sequence
from typing import NamedTuple

from foredraft.cluster.placement.hardware import Node

_WHOLE_GPU = 10_000  # Ray counts resources in ten-thousandths.


class Allocation(NamedTuple):
    """The GPUs that one replica was given."""

    node: Node
    gpus: tuple[int, ...]  # indices among the node's GPUs


def replicas_per_gpu(fraction: float) -> int:
    """Return how many replicas fit on one GPU if each takes this fraction of it."""
    return _WHOLE_GPU // round(fraction * _WHOLE_GPU)


class FreeGpus:
    """What is still free of each GPU of each node."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._free = {node: [_WHOLE_GPU] * node.gpus for node in nodes}

    def whole_gpus(self, node: Node) -> int:
        """Return how many of a node's GPUs are entirely free."""
        return self._free[node].count(_WHOLE_GPU)

    def take(self, order: Sequence[Node], gpus: float) -> Allocation | None:
        """Take `gpus` from the first node in `order` that has room, or return None if none has.

        A fraction goes to the fullest GPU that can hold it, as it does in Ray.
        """
        count = max(int(gpus), 1)
        share_of_each = round(min(gpus, 1) * _WHOLE_GPU)
        for node in order:
            free = self._free[node]
            fitting = [index for index, left in enumerate(free) if left >= share_of_each]
            if len(fitting) < count:
                continue
            fullest_first = sorted(fitting, key=free.__getitem__)
            chosen = tuple(fullest_first[:count])
            for index in chosen:
                free[index] -= share_of_each
            return Allocation(node, chosen)
        return None
