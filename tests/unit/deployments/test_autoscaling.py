"""The scaling policy that Serve's controller calls, given a stand-in for Serve's context."""

import math
from dataclasses import asdict
from types import SimpleNamespace

from foredraft.cluster.policies.capacity import Load


def context(metrics, now=100.0):
    bounds = {"capacity_adjusted_min_replicas": 1, "capacity_adjusted_max_replicas": 9}
    return SimpleNamespace(
        raw_metrics=metrics, current_time=now, current_num_replicas=1, target_num_replicas=3, **bounds
    )


def test_the_serve_policy_holds_on_stale_or_broken_statistics_and_never_raises():
    from foredraft.deployments.autoscaling import ScalingPolicy

    def report(at=99, **values):
        return {
            name: {"r": [SimpleNamespace(timestamp=at, value=v)]}
            for name, v in asdict(Load(**values)).items()
        }

    assert ScalingPolicy(0.95)(context(report(offered=4))) == (5, {})
    for metrics in (
        None,
        {},
        7,
        report(1, offered=4),
        report(offered=math.nan),
        report(served="x"),
        {"offered": {"r": []}},
    ):
        assert ScalingPolicy(0.95)(context(metrics)) == (3, {})
