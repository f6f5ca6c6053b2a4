"""Learning how long a round takes."""

import numpy as np
import pytest

from foredraft.cluster.ladder import ladder
from foredraft.cluster.policies.costs import RoundCost, verifying_on_cpu


def test_it_learns_the_time_of_a_round_at_each_batch_size_from_noisy_rounds():
    rng = np.random.default_rng(0)
    cost = RoundCost(lengths=(0, 3), max_batch=64)
    for batch in (1, 6, 40) * 150:
        true_seconds = 0.01 + 0.0005 * batch
        cost.observe(batch, 3, true_seconds * rng.normal(1, 0.05))

    at_length_3 = cost.seconds([1, 6, 40])[:, 1]
    assert at_length_3 == pytest.approx([0.0105, 0.013, 0.03], rel=0.06)


def test_a_machine_that_speeds_up_during_wide_rounds_does_not_make_the_first_draft_seem_dear():
    def true_seconds(width):
        return 0.053 + 0.003 * width

    cost = RoundCost(ladder(23), max_batch=16, guess=verifying_on_cpu, goes_by_rows=True)
    for width in [7, 7, 0, 0, 0, 0] + [7] * 30:
        cost.observe(1, width, true_seconds(width) + 0.02)
    for width in [23, 23, 7] * 20:
        cost.observe(1, width, true_seconds(width))

    plain, one_draft, *_ = cost.seconds([1])[0]
    assert one_draft - plain == pytest.approx(0.003, abs=0.001)
