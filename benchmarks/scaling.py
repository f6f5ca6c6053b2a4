"""How long the autoscaling policy takes to decide for 1,000 replicas, from their reports.

The policy is the real one, less its reports to Ray. The context that Serve would give it is a stand-in,
filled with random loads.
"""

import random
import time
from collections import defaultdict
from dataclasses import asdict
from types import SimpleNamespace

from benchmarks.spread import spread
from foredraft.cli.output.terminal import print_json
from foredraft.cluster.policies.capacity import Load
from foredraft.deployments.autoscaling import ScalingPolicy

REPLICAS = 1000
REPORTS_PER_REPLICA = 5
DECISIONS = 50
NOW = 100.0  # seconds
SLO_ATTAINMENT = 0.95


class UnreportedPolicy(ScalingPolicy):
    """The policy without the reports that need a cluster."""

    def _record_metrics(self, context) -> None:
        pass

    def _publish(self, context, decision) -> None:
        pass


def stand_in_context() -> SimpleNamespace:
    """Return an autoscaling context in which every replica has just reported."""
    series = defaultdict(dict)  # by metric, and then by replica
    for replica in range(REPLICAS):
        load = Load(offered=random.random(), served=random.random())
        for metric, value in asdict(load).items():
            point = SimpleNamespace(timestamp=NOW - 1, value=value)
            series[metric][str(replica)] = [point] * REPORTS_PER_REPLICA
    return SimpleNamespace(
        raw_metrics=dict(series),
        current_time=NOW,
        current_num_replicas=REPLICAS,
        target_num_replicas=REPLICAS,
        capacity_adjusted_min_replicas=1,
        capacity_adjusted_max_replicas=2 * REPLICAS,
    )


def decision_ms() -> float:
    """Return the milliseconds that one decision takes."""
    context = stand_in_context()
    policy = UnreportedPolicy(SLO_ATTAINMENT)
    began = time.perf_counter()
    replicas, _ = policy(context)
    seconds = time.perf_counter() - began
    if replicas == REPLICAS:
        raise SystemExit("the policy only held, so it may not have read the reports")
    return 1e3 * seconds


def main() -> None:
    times = [decision_ms() for _ in range(DECISIONS)]
    print_json({"replicas": REPLICAS, "decision_ms": spread(times)})


if __name__ == "__main__":
    main()
