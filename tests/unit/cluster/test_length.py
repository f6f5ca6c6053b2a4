"""The length controller, against made-up machines whose best length is known.

Throughout, `chance` is the probability that a draft is accepted if all before it were.
"""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foredraft.cluster.ladder import ladder
from foredraft.cluster.policies.length import LengthController
from foredraft.cluster.policies.rounds import Drafting
from foredraft.cluster.simulation.lengths import simulate_length
from foredraft.cluster.simulation.sweeps import Point, Sweep

pytestmark = pytest.mark.simulation

LENGTHS = ladder(7)


def round_seconds(batch, length):
    """The machine is bound by memory up to 32 rows, and by arithmetic after that."""
    rows = batch * (1 + length)
    return 0.01 * max(1, rows / 32) + 0.001 * length


def round_tokens(length, chance):
    return sum(chance**position for position in range(length + 1))


def rate(batch, length, chance):
    return round_tokens(length, chance) / round_seconds(batch, length)


def draw_accepted(rng, requests, length, chance):
    until_first_rejection = rng.geometric(1 - chance, requests) - 1
    return np.minimum(until_first_rejection, length).tolist()


def serve(controller, *, rounds, batch, chance, slowdown=1.0):
    """Run rounds at the lengths that the controller plans, and return those lengths."""
    rng = np.random.default_rng(0)
    used = []
    for _ in range(rounds):
        length = controller.plan[batch]
        accepted = draw_accepted(rng, batch, length, chance)
        seconds = slowdown * round_seconds(batch, length) * rng.normal(1, 0.05)
        controller.observe(batch, length, accepted, seconds)
        used.append(length)
    return used


def share_of_best(used, *, batch, chance):
    """Return the rate of rounds at these lengths, over that of the best fixed length."""
    tokens = sum(round_tokens(length, chance) for length in used)
    seconds = sum(round_seconds(batch, length) for length in used)
    best_rate = max(rate(batch, length, chance) for length in LENGTHS)
    return tokens / seconds / best_rate


def graphs_up_to(rows):
    """Return each length's largest batch with a graph, if graphs are captured up to this many rows."""
    return {length: rows // (length + 1) for length in LENGTHS}


@pytest.mark.parametrize(("batch", "chance"), [(1, 0.9), (1, 0.5), (8, 0.8), (64, 0.8), (4, 0.0)])
def test_it_nears_the_best_fixed_length_with_its_probing_included(batch, chance):
    controller = LengthController(LENGTHS, max_batch=64)
    used = serve(controller, rounds=1500, batch=batch, chance=chance)
    assert share_of_best(used, batch=batch, chance=chance) > 0.97
    assert controller.changes <= 6


def test_each_batch_size_gets_its_own_length():
    controller = LengthController(LENGTHS, max_batch=64)
    for batch in (2, 64) * 3:
        serve(controller, rounds=200, batch=batch, chance=0.85)

    chosen = [LENGTHS[column] for column in controller.chosen()]
    length_at = dict(zip(controller.tiers, chosen, strict=True))
    assert rate(2, length_at[2], chance=0.85) > 0.98 * rate(2, 7, chance=0.85)
    assert length_at[64] == 0


@pytest.mark.parametrize("batch", [1, 4])
def test_it_turns_off_on_useless_traffic_and_back_on_when_that_ends(batch):
    controller = LengthController(LENGTHS, max_batch=64)
    serve(controller, rounds=2000, batch=batch, chance=0.9)

    settled = serve(controller, rounds=1000, batch=batch, chance=0.0)[300:]
    assert settled.count(0) > 0.85 * len(settled)
    assert controller.decision().length == 0

    settled = serve(controller, rounds=1000, batch=batch, chance=0.9)[500:]
    assert share_of_best(settled, batch=batch, chance=0.9) > 0.93


@pytest.mark.parametrize("plain_gain", [1.03, 1.15, 2])
def test_it_finds_plain_decoding_where_drafting_at_all_is_dear_and_long_proposals_are_the_next_best(
    plain_gain,
):
    survival = tuple(0.85 ** np.arange(1, 8))
    points = {length: Point(700 + 40 * length, survival[:length]) for length in range(1, 8)}
    sweep = Sweep("plain wins", points | {0: Point(plain_gain * 980)})
    run = simulate_length(sweep, rounds=1500, batch=16, noise=0.05, seed=0)
    assert (run.most_used, run.share_of_best > 0.97) == (0, True)


def test_it_shortens_its_proposals_within_a_few_rounds_of_a_jump_in_the_batch():
    controller = LengthController(LENGTHS, max_batch=64)
    serve(controller, rounds=500, batch=1, chance=0.85)
    used = serve(controller, rounds=150, batch=64, chance=0.85)
    assert share_of_best(used, batch=64, chance=0.85) > 0.95


@pytest.mark.parametrize("may_vary", [True, False])
def test_at_a_fixed_length_the_speedup_rests_on_plain_steps_that_were_timed(may_vary):
    controller = LengthController((0, 7), max_batch=64, fixed=7, drafting=Drafting(may_vary=may_vary))
    serve(controller, rounds=100, batch=32, chance=0.5)
    assert controller.speedup.over_plain is None
    used = serve(controller, rounds=1400, batch=32, chance=0.5)
    if may_vary:
        assert 0 < used.count(0) < 0.01 * len(used)
        assert controller.speedup.over_plain == pytest.approx(rate(32, 7, 0.5) / rate(32, 0, 0.5), rel=0.1)
    else:
        assert (set(used), controller.speedup.over_plain) == ({7}, None)


def test_a_slow_spell_of_the_machine_is_not_blamed_on_the_length():
    controller = LengthController(LENGTHS, max_batch=64)
    serve(controller, rounds=500, batch=8, chance=0.8)
    used = serve(controller, rounds=1000, batch=8, chance=0.8, slowdown=1.5)
    assert share_of_best(used, batch=8, chance=0.8) > 0.96


def test_it_keeps_to_lengths_with_a_graph_at_that_batch_size():
    controller = LengthController(LENGTHS, max_batch=64, graph_batches=graphs_up_to(16))
    used = serve(controller, rounds=1000, batch=5, chance=0.95)
    assert set(used) <= {0, 1, 2}
    assert controller.decision().length == 2


@pytest.mark.parametrize("batch", [70, 200, 400, 1000])
def test_it_still_steers_at_batches_too_large_for_some_lengths_graphs(batch):
    def length_chosen_at(chance):
        controller = LengthController(LENGTHS, max_batch=1024, graph_batches=graphs_up_to(512))
        rng = np.random.default_rng(0)
        for _ in range(1500):
            length = controller.plan[batch]
            accepted = draw_accepted(rng, 20, length, chance)
            controller.observe(batch, length, accepted, seconds=0.02 * (1 + 0.1 * length))
        return controller.decision().length

    assert length_chosen_at(chance=0.95) >= 5  # From there on, the lengths are within 5% of each other.
    assert length_chosen_at(chance=0.02) == 0


# A round's batch size, each request's accepted drafts, and its time.
ANY_ROUND = st.tuples(st.integers(1, 40), st.integers(0, 7), st.none() | st.floats(1e-7, 1e3))


@settings(max_examples=40, deadline=None, derandomize=True)
@given(history=st.lists(ANY_ROUND, max_size=60))
def test_any_history_leaves_a_valid_plan_and_a_reason(history):
    max_batch = 32
    controller = LengthController(LENGTHS, max_batch)
    for batch, accepted, seconds in history:
        length = controller.plan[min(batch, max_batch)]
        controller.observe(batch, length, [min(accepted, length)] * batch, seconds)

    assert len(controller.plan) == max_batch + 1
    assert set(controller.plan) <= set(LENGTHS)
    assert "nan" not in controller.decision().reason
