"""The arithmetic of a target's metrics, with recorders standing in for Ray's exporters.

`tests/elastic/test_metrics.py` reads the real ones with Prometheus.
"""

import json
from collections import Counter

import pytest
from ray.serve import metrics as serve_metrics

from foredraft.cluster.status import TargetReport
from foredraft.deployments.target.metrics import TargetMetrics
from tests.support.released import FIRST_RELEASE

RELEASED_STATUS = FIRST_RELEASE / "status.json"


@pytest.fixture
def exported(monkeypatch):
    values = Counter()

    class StandInMetric:
        def __init__(self, name, *details):
            self.name = name.removeprefix("foredraft_")

        def _record(self, amount, tags):
            values[self.name] += amount

        def set(self, value):
            values[self.name] = value

    for kind in ("Counter", "Gauge", "Histogram"):
        monkeypatch.setattr(serve_metrics, kind, StandInMetric)
    return values


@pytest.mark.parametrize("form", [dict, TargetReport.model_validate], ids=["mapping", "model"])
def test_counters_follow_the_status_and_rates_cover_the_time_since_the_last_report(exported, form):
    (target,) = json.loads(RELEASED_STATUS.read_text())["targets"]
    metrics = TargetMetrics()
    metrics.report(form(target | {"rounds": 10, "proposed": 40, "accepted": 5}), None)
    assert "drafter_connected" not in exported
    assert exported["target_stalled"] == 0
    metrics.report(form(target | {"rounds": 20, "proposed": 80, "accepted": 35, "alarm": "broken"}), True)

    assert (exported["rounds"], exported["proposed_tokens"], exported["accepted_tokens"]) == (20, 80, 35)
    assert (exported["mean_accepted_length"], exported["acceptance_rate"]) == (4, 0.75)
    assert exported["capacity_tokens_per_second"] == target["capacity"]["tokens_per_second"]
    assert (exported["drafter_broken"], exported["drafter_connected"]) == (1, 1)

    metrics.report(form(target | {"stalled": True}), True)
    assert exported["target_stalled"] == 1
