"""Group batch sizes into tiers, and say which proposal lengths each may use, given the captured graphs."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_LAUNCH_BOUND_ROWS = 256  # In a step of more rows, the arithmetic hides the launches that a graph would save.


def make_tiers(max_batch: int, graph_limits: list[int]) -> list[int]:
    """Return the largest batch size of each tier. A tier ends at every half doubling, and where graphs do."""
    ends = {round(2 ** (half_doublings / 2)) for half_doublings in range(32)}
    ends.update(graph_limits)
    ends.add(max_batch)
    return sorted(batch for batch in ends if 0 < batch <= max_batch)


def allowed_lengths(tiers: list[int], lengths: Sequence[int], graph_limits: list[int]) -> NDArray[np.bool_]:
    """Return which lengths each tier may use, as [tiers, lengths].

    A small step without a graph is slow, so it is allowed only in a tier where no length has one.
    """
    batches = np.array(tiers)[:, None]  # [tiers, 1]
    has_graph = batches <= np.array(graph_limits)  # [tiers, lengths]
    rows = batches * (np.array(lengths) + 1)  # [tiers, lengths]
    needs_no_graph = rows > _LAUNCH_BOUND_ROWS  # [tiers, lengths]
    tier_has_no_graph = ~has_graph.any(axis=1, keepdims=True)  # [tiers, 1]
    return np.asarray(has_graph | needs_no_graph | tier_has_no_graph)
