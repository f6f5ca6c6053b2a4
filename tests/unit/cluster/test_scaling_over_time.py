"""The scaling policy over an hour or so, on a stand-in pool whose requests all miss past its capacity."""

import math
from collections import deque
from typing import NamedTuple

import pytest

from foredraft.cluster.policies.capacity import Load
from foredraft.cluster.policies.scaling import Patience, Scaling, ScalingState, decide

pytestmark = pytest.mark.simulation

STEP = 10
MINUTE = 60
REQUESTS = 10  # a second, for each replica of demand


class Moment(NamedTuple):
    now: float
    demand: float
    running: int
    scaling: Scaling


def run(
    demand_at, minutes, *, first, startup=120, bounds=(1, 100), max_hold=None, too_long=0, takes=None, floor=0
):
    """`startup` is what replicas report, and `takes` is how long a new one really takes."""
    running = first
    starting = deque()
    memory = ScalingState()
    moments = []
    for now in range(0, minutes * MINUTE, STEP):
        while starting and starting[0] <= now:
            starting.popleft()
            running += 1
        demand = demand_at(now)
        share = demand / max(running, 1)
        finished = REQUESTS * share
        load = Load(
            offered=share,
            served=min(share, 1.2),
            finished=finished,
            missed=finished * (1 - too_long) if share > 1 else finished * floor,
            too_long=finished * too_long,
            startup_seconds=startup,
            reach=1.2,
        )
        wanted = running + len(starting)
        patience = Patience(max_hold=max_hold)
        scaling = decide([load] * running, running, wanted, bounds, 0.95, now, memory, patience=patience)
        memory = scaling.memory
        moments.append(Moment(now, demand, running, scaling))
        starting.extend([now + (takes or startup)] * (scaling.replicas - wanted))
        for _ in range(wanted - scaling.replicas):
            if starting:
                starting.pop()
            else:
                running -= 1
    return moments


def after(moments, minutes):
    return [moment for moment in moments if moment.now >= minutes * MINUTE]


def bursts(now):
    """A minute of 20 in every five, and otherwise 2."""
    return 20 if now % 300 >= 240 else 2


def test_it_keeps_replicas_for_bursts_that_are_over_before_one_could_start():
    moments = after(run(bursts, 50, first=3), 20)
    assert all(moment.running >= 20 for moment in moments)
    assert moments[-1].running <= 27 < moments[0].running  # its margin narrows as the bursts stay alike


def test_it_lets_them_go_once_the_bursts_have_stayed_away_for_the_hold():
    moments = run(lambda now: bursts(now) if now < 1200 else 2, 45, first=3, max_hold=600)
    assert after(moments, 28)[0].running >= 20
    assert moments[-1].running == 3


def test_it_follows_a_slow_cycle_down_and_stays_ahead_of_it_on_the_way_up():
    moments = after(run(lambda now: 25 + 15 * math.cos(2 * math.pi * now / 7200), 120, first=45), 10)
    assert all(moment.running >= 0.97 * moment.demand for moment in moments)
    assert min(moment.running for moment in moments) <= 13


def test_it_asks_ahead_of_rising_demand_by_its_start_up_time():
    def asked_for(startup):
        last = run(lambda now: 10 + now / 100, 30, first=12, startup=startup)[-1]
        assert last.scaling.replicas >= last.demand + startup / 100
        return last.scaling.replicas

    assert asked_for(startup=600) > asked_for(startup=20)


def test_it_frees_no_replica_in_a_dip_that_is_shorter_than_a_start_up():
    moments = run(lambda now: 2 if 1800 <= now < 1900 else 10, 35, first=12)
    assert min(moment.running for moment in after(moments, 29)) >= 10


def test_a_new_policy_frees_nothing_until_it_has_watched_for_three_start_ups():
    moments = run(lambda now: 1, 8, first=10)
    assert after(moments, 5)[0].running == 10
    assert moments[-1].running <= 2


def minute_of_reaching_zero(demand_at, **options):
    moments = run(demand_at, 70, first=2, bounds=(0, 9), **options)
    return next(moment.now for moment in moments if moment.scaling.replicas == 0) / MINUTE


@pytest.mark.parametrize(("startup", "minute"), [(30, 10 + 2.5), (600, 10 + 50)])
def test_it_waits_for_five_start_ups_before_it_scales_to_zero(startup, minute):
    assert minute_of_reaching_zero(lambda now: now <= 600, startup=startup) == minute


def test_it_waits_longer_after_it_has_seen_traffic_come_back_from_a_long_gap():
    def demand_at(now):
        return now <= 600 or 1140 < now <= 1800  # with a gap of nine minutes

    assert minute_of_reaching_zero(demand_at) == 30 + 1.5 * 9


def test_a_start_up_includes_the_wait_for_a_node():
    # The demand at minute 5 makes it start a replica, which takes four minutes and not the 30 s that it says.
    minute = minute_of_reaching_zero(
        lambda now: (1 if now < 300 else 3) * (now <= 900), startup=30, takes=240
    )
    assert minute == pytest.approx(15 + 5 * 4, abs=1)


def test_it_says_when_the_bounds_are_what_misses_the_slo():
    last = run(lambda now: 10, 10, first=5, bounds=(1, 5))[-1].scaling
    assert (last.replicas, last.memory.shortfall.cause) == (5, "bounds")


def test_it_blames_nothing_for_misses_that_more_replicas_are_about_to_mend():
    moments = run(lambda now: 10, 10, first=5)
    assert not any(moment.scaling.memory.shortfall for moment in moments)


def test_it_buys_nothing_for_prompts_that_no_fleet_could_read_in_time_and_says_so():
    hopeless = run(lambda now: 10, 30, first=12, too_long=0.2)[-1].scaling
    assert hopeless.replicas <= run(lambda now: 10, 30, first=12)[-1].scaling.replicas + 1
    assert hopeless.memory.shortfall.cause == "prompts"
    assert hopeless.memory.shortfall.share == pytest.approx(0.2)


@pytest.mark.parametrize("floor", [0.08, 0.2])
def test_it_stops_buying_for_requests_that_miss_at_any_load_and_says_so(floor):
    moments = run(lambda now: 10, 60, first=12, floor=floor)
    assert max(moment.running for moment in moments) <= 40
    assert moments[-1].running <= 15
    assert moments[-1].scaling.memory.shortfall.cause == "latency"


def spikes(*minutes):
    """A minute of 40 from each of these minutes, and otherwise 3."""
    return lambda now: 40 if now // MINUTE in minutes else 3


def test_a_lone_spike_after_a_calm_keeps_its_replicas_for_one_start_up_and_never_gets_them_again():
    moments = run(spikes(20), 150, first=4)  # which is until the history has lost it
    assert after(moments, 22.5)[0].scaling.replicas >= 40
    assert max(moment.scaling.replicas for moment in after(moments, 24)) <= 8


def test_a_spike_that_has_come_twice_is_sized_for():
    moments = run(spikes(20, 25), 32, first=4)
    assert moments[-1].running >= 40


def test_spikes_that_have_been_forgotten_do_not_come_to_mind_again_under_steady_demand():
    moments = run(lambda now: 20 if now // MINUTE in (20, 24) else 3, 90, first=4)
    assert {moment.running for moment in after(moments, 45)} == {4}


def test_one_outsized_burst_among_many_does_not_size_the_pool():
    moments = run(lambda now: bursts(now) * (4 if now // MINUTE == 29 else 1), 45, first=3)
    assert 20 <= moments[-1].running <= 40


def test_a_rise_that_lasts_is_followed_at_once_and_not_taken_for_a_lone_spike():
    moments = run(lambda now: 40 if now >= 1200 else 3, 30, first=4)
    assert all(moment.scaling.replicas >= 40 for moment in after(moments, 20))


def test_quick_starts_do_not_make_it_forget_bursts_that_it_could_not_follow():
    moments = run(lambda now: 20 if now // MINUTE % 10 == 4 else 2, 45, first=3, startup=30)
    assert all(moment.running >= 20 for moment in after(moments, 20))


def test_a_long_wait_for_a_free_gpu_is_no_start_up():
    minute = minute_of_reaching_zero(
        lambda now: (1 if now < 300 else 3) * (now <= 1800), startup=30, takes=1200
    )
    assert minute == 30 + 2.5
