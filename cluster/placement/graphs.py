"""How many GPU graphs a replica may capture, and the batch sizes that they are spent on."""

from collections.abc import Iterator
from dataclasses import dataclass

MOST_FULL_GRAPHS = 200  # of a replica's own model; each costs start-up time and memory
# vLLM's custom all-reduce registers a buffer for each all-reduce in each graph, in a table of 65,536. A
# tenth is left for those that our count of a model's layers cannot know of.
MOST_ALL_REDUCES = 65_536 * 9 // 10

_SIZES_PER_DOUBLING = (6, 5, 4, 3, 2, 1, 1 / 2, 1 / 4)


@dataclass(frozen=True)
class GraphCount:
    """What one replica captures."""

    full: int = 0  # of the target, with its adapters; on a Drafter replica, of the drafter
    colocated_drafter: int = 0  # full graphs
    all_reduces: int = 0  # in all graphs, piecewise ones included

    @property
    def fits(self) -> bool:
        return self.full <= MOST_FULL_GRAPHS and self.all_reduces <= MOST_ALL_REDUCES


def batch_grids(largest: int) -> Iterator[list[int]]:
    """Batch sizes from 1 to `largest`, ever fewer. A batch is padded to the next, so they grow by a ratio."""
    for per_doubling in _SIZES_PER_DOUBLING:
        steps = int(largest.bit_length() * per_doubling) + 1
        sizes = {round(2 ** (step / per_doubling)) for step in range(steps)}
        yield [*sorted(size for size in sizes if size < largest), largest]
