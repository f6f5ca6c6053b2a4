"""The scaling policy that Serve's controller calls, given a stand-in for Serve's context."""

import math
from dataclasses import asdict
from types import SimpleNamespace

import pytest

from foredraft.cluster.policies.capacity import Load
from foredraft.deployments.autoscaling import ScalingPolicy

NOW = 100.0
WANTED = 3


def stand_in_context(metrics, now=NOW):
    return SimpleNamespace(
        raw_metrics=metrics,
        current_time=now,
        current_num_replicas=1,
        target_num_replicas=WANTED,
        capacity_adjusted_min_replicas=1,
        capacity_adjusted_max_replicas=9,
    )


def report(age=1, **load):
    """One replica's load, as Serve's time series by metric and by replica."""
    return {
        name: {"replica": [SimpleNamespace(timestamp=NOW - age, value=value)]}
        for name, value in asdict(Load(**load)).items()
    }


def test_a_fresh_report_decides_the_count():
    policy = ScalingPolicy(attainment=0.95)
    assert policy(stand_in_context(report(offered=4))) == (5, {})


def test_a_decision_stands_for_a_second():
    policy = ScalingPolicy(attainment=0.95)
    policy(stand_in_context(report(offered=4)))
    assert policy(stand_in_context(report(offered=20), NOW + 0.5)) == (5, {})
    assert policy(stand_in_context(report(offered=20), NOW + 1)) == (9, {})


@pytest.mark.parametrize(
    "metrics",
    [
        None,
        {},
        7,
        report(age=99, offered=4),
        report(offered=math.nan),
        report(served="x"),
        {"offered": {"replica": []}},
    ],
    ids=["none", "empty", "no mapping", "stale", "nan", "no number", "empty series"],
)
def test_it_holds_on_stale_or_broken_statistics_and_never_raises(metrics):
    policy = ScalingPolicy(attainment=0.95)
    assert policy(stand_in_context(metrics)) == (WANTED, {})
