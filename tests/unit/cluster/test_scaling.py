"""Capacity, the autoscaling policy and routing."""

import math
import random
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from foredraft.cluster.config import Slo
from foredraft.cluster.policies.capacity import DrafterMeter, Load, LoadMeter, Speed, capacity
from foredraft.cluster.policies.length import LengthController
from foredraft.cluster.policies.routing import Backlog, PrefixHomes, prefixes, route, usual_speed
from foredraft.cluster.policies.scaling import ScalingState, decide
from foredraft.cluster.simulation.serve import Delays, RequestCount

BATCHES = np.arange(1.0, 101)


def scale(loads, running=None, wanted=None, memory=None, now=0):
    running = len(loads) if running is None else running
    return decide(loads, running, wanted or running, (1, 50), 0.95, now, memory or ScalingState())


def test_capacity_is_the_throughput_of_the_largest_batch_within_the_slo():
    pace = (0.010 + 0.001 * BATCHES) / 2  # a round commits two tokens
    found = capacity(BATCHES, pace, 0, 100, Slo(tpot_ms=20))  # aims for 17 ms, which is a round of 34
    assert (found.batch, found.limit, found.tokens_per_second) == (24, "tpot", pytest.approx(24 / 0.017))
    assert capacity(BATCHES, pace, 0, 100, Slo(tpot_ms=100)).limit == "batch"
    assert capacity(BATCHES, pace, 0.2, 100, Slo(tpot_ms=900, ttft_ms=400)).limit == "ttft"
    assert capacity(BATCHES, pace, 0, 100, Slo(tpot_ms=1)).limit == "unreachable"


def test_the_load_rises_as_acceptance_falls_with_nothing_yet_queued():
    controller = LengthController((0, 4), 8, fixed=4)
    meter, loads = LoadMeter(controller, Slo(), 0), []
    for second in range(1, 61):
        for _ in range(50):
            controller.observe(8, 4, [3 if second <= 40 else 0] * 8, 0.02)
        meter.total.arrived += 8
        for _ in range(8):
            meter.total.finish(100, False)
        loads.append(meter.measure(second, 8, 0))
    assert (loads[39].offered, loads[43].offered) == pytest.approx((0.5, 2), rel=0.1)
    assert [scale([load]).replicas for load in (loads[39], loads[43])] == [1, 3]
    assert [meter.measure(second, 0, 0) for second in (70, 90)][-1] == Load()


def test_data_parallel_engines_add_to_one_replicas_capacity():
    (controller := LengthController((0,), 8, fixed=0)).observe(8, 0, [0] * 8, 0.02)
    meters = [LoadMeter(controller, Slo(), 0, engines) for engines in (1, 4)]
    for meter in meters:
        meter.total.arrived += 8
    one, four = (meter.measure(2, 8, 0).offered for meter in meters)
    assert (four, meters[1].speed.max_batch) == (pytest.approx(one / 4), 32)


def test_it_holds_on_missing_statistics_and_shrinks_only_when_all_have_reported():
    assert (scale([], 4).replicas, scale([Load(served=5)], 4).replicas, scale([], 0, wanted=1).replicas) == (
        4,
        4,
        1,
    )
    assert scale([Load(served=0.1)] * 3, 4).replicas == 4
    assert scale([Load(served=0.1)] * 4, 4).replicas == 1
    assert scale([Load(served=2)] * 3, 4).replicas == 10


def test_an_idle_pool_returns_to_its_minimum_whatever_came_before():
    result = scale([Load(finished=3, missed=3)] * 9, memory=ScalingState(0, 30, 1, 2), now=1)
    assert (result.replicas, result.reason) == (1, "idle")
    assert decide([], 0, 0, (0, 5), 0.95, 0, ScalingState()).reason == "idle"


def test_it_asks_ahead_of_rising_demand_by_its_start_up_time():
    def replicas(startup):
        result = scale([Load(offered=5)], 1)
        for now in range(1, 1500):
            result = scale(
                [Load(offered=5 + now / 100, startup_seconds=startup)], memory=result.memory, now=now
            )
        return result.replicas

    assert replicas(120) > replicas(1) == 25  # 20 replicas of demand, with headroom


def test_missed_objectives_raise_the_headroom_and_met_ones_lower_it():
    def headroom(missed):
        return scale(
            [Load(offered=1, finished=10, missed=missed)] * 5, memory=ScalingState(0, 5), now=60
        ).memory.headroom

    assert headroom(3) > ScalingState().headroom > headroom(0)


def test_drafters_scale_on_their_time_at_work_but_never_past_their_targets():
    assert [scale([DrafterMeter(0.6, 0).measure(10, 9, 0.1, targets)]).replicas for targets in (1, 3)] == [
        1,
        2,
    ]
    assert scale([DrafterMeter(0.6, 0).measure(10, 0.1, 0.9, 3)]).replicas == 2


amounts = st.floats(0, 1e6)


@given(st.lists(st.lists(st.builds(Load, *[amounts] * 7), max_size=6), max_size=8), st.integers(1, 50))
def test_any_reports_give_a_count_within_bounds(history, wanted):
    memory = ScalingState()
    for now, loads in enumerate(history):
        result = scale(loads, 4, wanted, memory, now)
        assert 1 <= result.replicas <= 50
        assert all(map(math.isfinite, (result.memory.level, result.memory.trend, result.memory.headroom)))
        memory, wanted = result.memory, result.replicas


@given(st.floats(0.01, 40), st.floats(0, 10))
def test_more_demand_never_asks_for_fewer(demand, more):
    assert scale([Load(offered=demand + more)] * 2).replicas >= scale([Load(offered=demand)] * 2).replicas


def test_the_simulators_default_policy_and_delays_are_rays():
    from ray.serve import autoscaling_policy as theirs
    from ray.serve.config import AutoscalingConfig

    config = AutoscalingConfig(
        target_ongoing_requests=7, upscale_delay_s=4, downscale_delay_s=10, max_replicas=99
    )
    delays, state, wanted, rng, seen = Delays(4, 10), {}, 5, random.Random(0), set()
    for now in range(2000):
        ongoing = int(60 + 50 * math.sin(now / 40)) + rng.randrange(9)
        given = SimpleNamespace(current_num_replicas=wanted, config=config, total_num_requests=ongoing)
        desired = math.ceil(round(theirs.default_autoscaling_policy(given)[0], 9))
        assert RequestCount(7).desired(ongoing, now) == desired
        expected, state = theirs._apply_delay_logic(desired, wanted, config, state, now)
        wanted = delays.apply(desired, wanted, now)
        assert wanted == expected
        seen.add(wanted)
    assert len(seen) > 8


FAST, SLOW = Speed(0.005, 0.0002, 1e-4, 200, 64), Speed(0.010, 0.0004, 2e-4, 200, 64)


def choose(backlogs, prompt=100, cached=None):
    return route(backlogs, backlogs, usual_speed(backlogs.values()), prompt, math.inf, cached or {})


def test_unlike_replicas_are_filled_to_the_same_pace_and_not_to_the_same_count():
    backlogs = {"fast": Backlog(FAST), "slow": Backlog(SLOW)}
    for _ in range(70):
        backlogs[choose(backlogs).replica].requests += 1
    assert backlogs["slow"].requests == pytest.approx(16, abs=2)  # 5 + 0.2 x 55 = 10 + 0.4 x 15


def test_prompts_that_are_waiting_count_and_an_unmeasured_replica_gets_tried():
    assert choose({"a": Backlog(FAST, 1, 8000), "b": Backlog(FAST, 9)}).replica == "b"
    assert choose({"a": Backlog(FAST, 1), "new": Backlog()}).replica == "new"


def test_a_conversation_stays_with_its_cache_only_while_that_costs_little():
    homes, turns = PrefixHomes(), ["You are terse.", "x" * 2000]
    homes.remember(prefixes(turns), "home")
    cached = homes.cached(prefixes([*turns, "An answer.", "And then?"]))
    assert (cached, homes.cached(prefixes(turns, "another salt"))) == ({"home": 503}, {})
    routes = [choose({"home": Backlog(FAST, busy), "idle": Backlog(FAST)}, 520, cached) for busy in (3, 20)]
    assert [each[:2] for each in routes] == [("home", "cached prefix"), ("idle", "shortest wait")]
