"""How long the autoscaling policy takes to decide for 1,000 replicas, from their reports.

The policy is the real one, less its reports to Ray. The context that Serve would give it is a stand-in,
filled with random loads. Each decision is the slowest kind, which replays a full history to choose its rule.
"""

import random
import time
from collections import defaultdict
from dataclasses import asdict
from types import SimpleNamespace

from benchmarks.spread import spread
from foredraft.cli.output.terminal import print_json
from foredraft.cluster.policies.capacity import Load
from foredraft.cluster.policies.history import SAMPLE_SECONDS, History, PoolSample
from foredraft.cluster.policies.scaling import Scaling, ScalingState
from foredraft.deployments.autoscaling import ScalingPolicy

REPLICAS = 1000
REPORTS_PER_REPLICA = 5
DECISIONS = 50
HISTORY_SECONDS = 7200
NOW = 100.0  # seconds
SLO_ATTAINMENT = 0.95


class UnreportedPolicy(ScalingPolicy):
    """The policy without the reports and the stored history, which need a cluster."""

    def __init__(self, attainment: float, history: History) -> None:
        super().__init__(attainment)
        self._decision = Scaling(REPLICAS, "", ScalingState(history=history))

    def _memory(self, context, now) -> ScalingState:
        return self._decision.memory

    def _record_metrics(self, context) -> None:
        pass

    def _publish(self, context, decision) -> None:
        pass


def stand_in_context() -> SimpleNamespace:
    """Return an autoscaling context in which every replica has just reported."""
    series = defaultdict(dict)  # by metric, and then by replica
    for replica in range(REPLICAS):
        load = Load(offered=random.random(), served=random.random(), startup_seconds=120)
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


def decision_ms(history: History) -> float:
    """Return the milliseconds that one decision takes."""
    context = stand_in_context()
    policy = UnreportedPolicy(SLO_ATTAINMENT, history)
    began = time.perf_counter()
    replicas, _ = policy(context)
    seconds = time.perf_counter() - began
    if replicas == REPLICAS:
        raise SystemExit("the policy only held, so it may not have read the reports")
    return 1e3 * seconds


def main() -> None:
    history = History()
    for age in range(HISTORY_SECONDS, 0, -SAMPLE_SECONDS):
        sample = PoolSample(
            random.uniform(600, 700), REPLICAS, finished=100, missed=1, too_long=0, too_slow=0
        )
        history = history.plus(sample, NOW - age)
    times = [decision_ms(history) for _ in range(DECISIONS)]
    print_json({"replicas": REPLICAS, "decision_ms": spread(times)})


if __name__ == "__main__":
    main()
