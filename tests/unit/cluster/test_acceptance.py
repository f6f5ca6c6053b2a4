"""Learning how many drafts are accepted, and telling when a drafter is broken."""

import numpy as np
import pytest

from foredraft.cluster.policies.acceptance import AcceptanceModel, DrafterHealth


def test_it_learns_the_acceptance_of_each_position():
    rng = np.random.default_rng(0)
    model = AcceptanceModel(lengths=(0, 3))
    for batch in (1, 6, 40) * 150:
        accepted = rng.choice([0, 1, 2, 3], size=batch, p=[0.1, 0.3, 0.4, 0.2])
        model.observe(3, accepted.tolist())

    assert model.survival() == pytest.approx([0.9, 0.6, 0.2], abs=0.02)
    tokens, _ = model.tokens()
    assert tokens == pytest.approx([1, 2.7], abs=0.05)


def health_after(*, requests, accepted_once_in):
    health = DrafterHealth()
    for trial in range(400):
        health.observe(str(trial % requests), any_accepted=trial % accepted_once_in == 5)
    return health


def test_hard_traffic_is_not_a_broken_drafter():
    assert not health_after(requests=9, accepted_once_in=10).broken


def test_one_odd_request_is_not_a_broken_drafter():
    assert not health_after(requests=1, accepted_once_in=1000).broken


def test_a_drafter_that_fails_on_every_request_is_broken_until_drafts_are_accepted_again():
    health = health_after(requests=9, accepted_once_in=1000)
    assert health.broken
    for _ in range(15):
        health.observe("new", any_accepted=True)
    assert not health.broken
