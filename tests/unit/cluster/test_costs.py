"""Learning how long a round takes."""

import numpy as np
import pytest

from foredraft.cluster.policies.costs import RoundCost


def test_it_learns_the_time_of_a_round_at_each_batch_size_from_noisy_rounds():
    rng = np.random.default_rng(0)
    cost = RoundCost(lengths=(0, 3), max_batch=64)
    for batch in (1, 6, 40) * 150:
        true_seconds = 0.01 + 0.0005 * batch
        cost.observe(batch, 3, true_seconds * rng.normal(1, 0.05))

    at_length_3 = cost.seconds([1, 6, 40])[:, 1]
    assert at_length_3 == pytest.approx([0.0105, 0.013, 0.03], rel=0.06)
