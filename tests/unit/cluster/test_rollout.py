import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foredraft.cluster.policies.rollout import RolloutProgress, Room, choose_rollout, unblock

FULL = Room(beside_old=0, beside_one_old=1, without_old=2)


@given(replicas=st.integers(1, 100), spare=st.integers(1, 200))
def test_a_surge_is_at_least_one_replica_and_never_more_than_fit(replicas, spare):
    rollout = choose_rollout(replicas, replicas, Room(spare, spare + replicas - 1, spare + replicas))
    started = math.ceil(rollout.surge_percent * replicas / 100)
    assert 1 <= started <= min(spare, math.ceil(replicas / 4))


def test_a_full_cluster_stops_old_replicas_first():
    assert not choose_rollout(replicas=2, serving=2, room=FULL).starts_new_first


def test_a_pool_that_shrinks_to_one_keeps_an_old_replica_until_the_new_one_serves():
    assert choose_rollout(replicas=1, serving=2, room=FULL).starts_new_first


def test_nothing_is_stopped_where_that_would_make_no_room():
    no_room = Room(beside_old=0, beside_one_old=0, without_old=0)
    assert choose_rollout(2, 2, no_room).starts_new_first
    assert unblock(RolloutProgress(wanted=2, outdated=2, unplaced=1), no_room) is None


@given(wanted=st.integers(1, 500), data=st.data())
def test_unblocking_lets_serve_stop_exactly_one_more(wanted, data):
    outdated = data.draw(st.integers(1, wanted))
    progress = RolloutProgress(wanted=wanted, outdated=outdated, unplaced=max(wanted - outdated, 1))
    rollout = unblock(progress, FULL)
    assert not rollout.starts_new_first
    assert max(int(rollout.stop_share * wanted), 1) - (wanted - outdated) == 1


@pytest.mark.parametrize("under_way", [{"loading": 1}, {"stopping": 1}])
def test_a_pool_is_not_blocked_while_a_replica_loads_or_drains(under_way):
    assert RolloutProgress(wanted=3, outdated=1, unplaced=1).is_blocked
    assert not RolloutProgress(wanted=3, outdated=1, unplaced=1, **under_way).is_blocked
