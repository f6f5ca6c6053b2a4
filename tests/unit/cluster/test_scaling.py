"""How many replicas a pool needs, given its replicas' reports."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foredraft.cluster.policies.capacity import Load
from foredraft.cluster.policies.scaling import ScalingState, decide

MIN_REPLICAS = 1
MAX_REPLICAS = 50


def scale(loads, *, running=None, wanted=None, memory=None, now=0):
    """Decide for a pool that, unless told otherwise, has just the replicas that reported."""
    if running is None:
        running = len(loads)
    return decide(
        loads,
        running=running,
        wanted=wanted or running,
        bounds=(MIN_REPLICAS, MAX_REPLICAS),
        attainment=0.95,
        now=now,
        memory=memory or ScalingState(),
    )


def test_it_holds_while_most_statistics_are_missing():
    assert scale([], running=4).replicas == 4
    assert scale([Load(served=5)], running=4).replicas == 4
    assert scale([], running=0, wanted=1).replicas == 1


def test_it_shrinks_only_when_all_have_reported():
    assert scale([Load(served=0.1)] * 3, running=4).replicas == 4
    assert scale([Load(served=0.1)] * 4, running=4).replicas == 1


def test_it_grows_as_if_a_silent_replica_were_like_the_others():
    assert scale([Load(served=2)] * 3, running=4).replicas == 10  # 4 x 2, with a headroom of 1.2


def test_an_idle_pool_returns_to_its_minimum_whatever_came_before():
    busy_past = ScalingState(at=0, level=30, trend=1, headroom=2)
    scaling = scale([Load(finished=3, missed=3)] * 9, memory=busy_past, now=1)
    assert scaling.replicas == MIN_REPLICAS
    assert scaling.reason == "idle"


def test_a_pool_at_zero_is_idle_and_not_missing_statistics():
    scaling = decide([], running=0, wanted=0, bounds=(0, 5), attainment=0.95, now=0, memory=ScalingState())
    assert scaling.reason == "idle"


def test_missed_objectives_raise_the_headroom_and_met_ones_lower_it():
    def headroom_after(utilisation, missed):
        return scale([Load(offered=utilisation, finished=10, missed=missed)] * 5).memory.headroom

    assert headroom_after(utilisation=0.8, missed=3) > ScalingState().headroom
    assert headroom_after(utilisation=1, missed=0) < ScalingState().headroom


ANY_AMOUNT = st.floats(0, 1e6)
ANY_LOAD = st.builds(
    Load,
    offered=ANY_AMOUNT,
    served=ANY_AMOUNT,
    queued=ANY_AMOUNT,
    finished=ANY_AMOUNT,
    missed=ANY_AMOUNT,
    startup_seconds=ANY_AMOUNT,
    most_useful=ANY_AMOUNT,
    too_long=ANY_AMOUNT,
    too_slow=ANY_AMOUNT,
    reach=ANY_AMOUNT,
)


@pytest.mark.simulation
@pytest.mark.filterwarnings("error::RuntimeWarning")
@settings(deadline=None)
@given(
    history=st.lists(st.lists(ANY_LOAD, max_size=6), max_size=16),
    wanted=st.integers(MIN_REPLICAS, MAX_REPLICAS),
)
def test_any_reports_give_a_count_within_bounds(history, wanted):
    memory = ScalingState()
    for now, loads in enumerate(history):
        scaling = scale(loads, running=4, wanted=wanted, memory=memory, now=30 * now)
        memory = scaling.memory
        wanted = scaling.replicas
        assert MIN_REPLICAS <= wanted <= MAX_REPLICAS
        assert math.isfinite(memory.level)
        assert math.isfinite(memory.trend)
        assert math.isfinite(memory.headroom)


@given(demand=st.floats(0.01, 40), more=st.floats(0, 10))
def test_more_demand_never_asks_for_fewer(demand, more):
    before = scale([Load(offered=demand)] * 2)
    after = scale([Load(offered=demand + more)] * 2)
    assert after.replicas >= before.replicas


def scale_with_stalled(loads, stalled, wanted, max_replicas=MAX_REPLICAS, memory=None):
    return decide(
        loads,
        running=len(loads) + stalled,
        wanted=wanted,
        bounds=(MIN_REPLICAS, max_replicas),
        attainment=0.95,
        now=1,
        memory=memory or ScalingState(),
        stalled=stalled,
    )


def test_a_stalled_replica_is_no_capacity_and_brings_no_demand_of_its_own():
    scaling = scale_with_stalled([Load(served=1)] * 2, stalled=1, wanted=3)
    assert scaling.replicas == 4  # 2 x 1.2 needs three that serve
    assert scaling.reason.endswith("and 1 stalled")


def test_a_pool_that_is_all_stalled_asks_for_one_more_within_its_maximum():
    assert scale_with_stalled([], stalled=1, wanted=1).replicas == 2
    assert scale_with_stalled([], stalled=1, wanted=2).replicas == 2  # that one is starting
    assert scale_with_stalled([], stalled=1, wanted=1, max_replicas=1).replicas == 1


def test_a_stall_neither_shrinks_the_pool_nor_raises_the_headroom():
    assert scale_with_stalled([Load()] * 3, stalled=1, wanted=4).replicas == 4
    missing = [Load(served=0.7, finished=10, missed=10)]
    assert scale(missing).memory.headroom > 1.2
    assert scale_with_stalled(missing, stalled=1, wanted=2).memory.headroom == 1.2


def test_a_replica_on_a_draining_node_and_its_successor_count_as_one():
    before_its_first_report = scale([Load(served=0.8)] * 2, running=3, wanted=2)
    sharing = scale([Load(served=0.8), Load(served=0.4), Load(served=0.4)], wanted=2)
    assert before_its_first_report.replicas == 2
    assert sharing.replicas == 2
