"""How many GPU graphs a replica may capture, and the batch sizes that they are spent on.

A full graph records a whole forward pass for one batch size and one proposal length, so that a step replays
it and launches no kernels one by one. Each proposal length thus needs a set of its own.
"""

from collections.abc import Iterator
from dataclasses import dataclass

MOST_FULL_GRAPHS = 200  # of a replica's own model; each costs start-up time and memory
# vLLM's custom all-reduce registers a buffer for each all-reduce in each graph, in a table of 65,536. A
# tenth is left for those that our count of a model's layers cannot know of.
MOST_ALL_REDUCES = 65_536 * 9 // 10

# The grids of batch sizes, from the finest to the coarsest.
_SIZES_PER_DOUBLING = (6, 5, 4, 3, 2, 1, 1 / 2, 1 / 4)


@dataclass(frozen=True)
class GraphCount:
    """The number of graphs that one replica captures."""

    full: int = 0  # of the target, with its adapters; on a Drafter replica, of the drafter
    colocated_drafter: int = 0  # full graphs of a drafter that runs inside the target
    all_reduces: int = 0  # in all graphs, piecewise ones included

    @property
    def fits(self) -> bool:
        """Whether the replica keeps within both budgets."""
        return self.full <= MOST_FULL_GRAPHS and self.all_reduces <= MOST_ALL_REDUCES


def batch_grids(largest: int) -> Iterator[list[int]]:
    """Yield ever shorter lists of batch sizes, each of which runs from 1 to `largest`.

    A batch is padded to the next size in the list. The sizes grow by a ratio, so that the share of a batch
    that is padding is about the same at any size.
    """
    for sizes_per_doubling in _SIZES_PER_DOUBLING:
        steps = int(largest.bit_length() * sizes_per_doubling) + 1
        sizes = {round(2 ** (step / sizes_per_doubling)) for step in range(steps)}
        smaller = sorted(size for size in sizes if size < largest)
        yield [*smaller, largest]
