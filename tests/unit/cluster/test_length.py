"""The length controller, against made-up machines whose best length is known."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foredraft.cluster.policies.acceptance import AcceptanceModel, DrafterHealth
from foredraft.cluster.policies.costs import RoundCost
from foredraft.cluster.policies.length import LengthController, ladder
from foredraft.engine.launch.lengths import declaring_schedule

LENGTHS = ladder(7)


def seconds(batch, length):
    """Bound by memory up to 32 rows, and by arithmetic after."""
    return 0.01 * max(1, batch * (1 + length) / 32) + 0.001 * length


def rate(batch, length, chance):
    return sum(chance**position for position in range(length + 1)) / seconds(batch, length)


def serve(controller, rounds, batch, chance, slowdown=1.0, seed=0):
    rng, used = np.random.default_rng(seed), []
    for _ in range(rounds):
        used.append(length := controller.plan[batch])
        accepted = np.minimum(rng.geometric(1 - chance, batch) - 1, length).tolist()
        controller.observe(batch, length, accepted, slowdown * seconds(batch, length) * rng.normal(1, 0.05))
    return used


def share_of_best(used, batch, chance):
    tokens = sum(rate(batch, length, chance) * seconds(batch, length) for length in used)
    return tokens / sum(seconds(batch, n) for n in used) / max(rate(batch, n, chance) for n in LENGTHS)


@pytest.mark.parametrize(("batch", "chance"), [(1, 0.9), (1, 0.5), (8, 0.8), (64, 0.8), (4, 0.0)])
def test_it_nears_the_best_fixed_length_with_its_probing_included(batch, chance):
    controller = LengthController(LENGTHS, 64)
    assert share_of_best(serve(controller, 1500, batch, chance), batch, chance) > 0.97
    assert controller.changes <= 6


def test_each_batch_size_gets_its_own_length():
    controller = LengthController(LENGTHS, 64)
    for batch in (2, 64) * 3:
        serve(controller, 200, batch, 0.85)
    chosen = dict(zip(controller.tiers, controller.chosen(), strict=True))
    assert rate(2, LENGTHS[chosen[2]], 0.85) > 0.98 * rate(2, 7, 0.85)
    assert LENGTHS[chosen[64]] == 0


@pytest.mark.parametrize("batch", [1, 4])
def test_it_turns_off_on_useless_traffic_and_back_on_when_that_ends(batch):
    controller = LengthController(LENGTHS, 64)
    serve(controller, 2000, batch, 0.9)
    assert Counter(serve(controller, 1000, batch, 0.0)[300:])[0] > 0.85 * 700
    assert controller.decision().length == 0
    assert share_of_best(serve(controller, 1000, batch, 0.9)[500:], batch, 0.9) > 0.93


def test_a_slow_spell_of_the_machine_is_not_blamed_on_the_length():
    controller = LengthController(LENGTHS, 64)
    serve(controller, 500, 8, 0.8)
    assert share_of_best(serve(controller, 1000, 8, 0.8, slowdown=1.5), 8, 0.8) > 0.96


def test_it_keeps_to_lengths_with_a_graph_at_that_batch_size():
    controller = LengthController(LENGTHS, 64, {length: 16 // (length + 1) for length in LENGTHS})
    assert set(serve(controller, 1000, 5, 0.95)) <= {0, 1, 2}
    assert controller.decision().length == 2


@pytest.mark.parametrize("batch", [70, 200, 400, 1000])
def test_it_still_steers_at_batches_too_large_for_some_lengths_graphs(batch):
    def chosen(acceptance):
        controller = LengthController(LENGTHS, 1024, {length: 512 // (length + 1) for length in LENGTHS})
        rng = np.random.default_rng(0)
        for _ in range(1500):
            length = controller.plan[batch]
            accepted = np.minimum(rng.geometric(1 - acceptance, 20) - 1, length).tolist()
            controller.observe(batch, length, accepted, 0.02 * (1 + 0.1 * length))
        return controller.decision().length

    assert chosen(0.95) >= 5  # from there on, the lengths are within 5% of each other
    assert chosen(0.02) == 0


@given(st.integers(1, 15), st.integers(1, 300))
def test_the_declared_schedule_gives_every_length_nearly_every_batch_size(longest, max_batch):
    schedule = declaring_schedule(ladder(longest), max_batch)
    covered = [batch for start, end, _ in schedule for batch in range(start, end + 1)]
    assert covered == list(range(1, max_batch + 1))
    count = len(lengths := ladder(longest))
    assert max_batch < count or {length for _, end, length in schedule if end > max_batch - count} == {
        *lengths
    }


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.integers(1, 40), st.integers(0, 7), st.none() | st.floats(1e-7, 1e3)), max_size=60)
)
def test_any_history_leaves_a_valid_plan_and_a_reason(history):
    controller = LengthController(LENGTHS, 32)
    for batch, accepted, took in history:
        length = controller.plan[min(batch, 32)]
        controller.observe(batch, length, [min(accepted, length)] * batch, took)
    assert (len(controller.plan), set(controller.plan) <= set(LENGTHS)) == (33, True)
    assert "nan" not in controller.decision().reason


def test_it_learns_per_position_acceptance_and_round_costs():
    acceptance, cost, rng = AcceptanceModel((0, 3)), RoundCost((0, 3), 64), np.random.default_rng(0)
    for batch in (1, 6, 40) * 150:
        acceptance.observe(3, rng.choice(4, batch, p=[0.1, 0.3, 0.4, 0.2]).tolist())
        cost.observe(batch, 3, (0.01 + 0.0005 * batch) * rng.normal(1, 0.05))
    assert acceptance.survival() == pytest.approx([0.9, 0.6, 0.2], abs=0.02)
    assert cost.seconds([1, 6, 40])[:, 1] == pytest.approx([0.0105, 0.013, 0.03], rel=0.06)


def test_a_broken_drafter_is_told_from_hard_traffic_and_from_one_odd_request():
    def health_after(requests, every):
        health = DrafterHealth()
        for index in range(400):
            health.observe(str(index % requests), index % every == 5)
        return health

    assert [health_after(*case).broken for case in ((9, 10), (1, 1000), (9, 1000))] == [False, False, True]
    mended = health_after(9, 1000)
    for _ in range(15):
        mended.observe("new", True)
    assert not mended.broken
