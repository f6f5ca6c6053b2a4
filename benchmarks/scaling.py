"""How long the autoscaling policy takes to decide for 1,000 replicas, from their reports."""

import random
import statistics
import time
from dataclasses import asdict
from types import SimpleNamespace

from foredraft.cli.output.terminal import print_json
from foredraft.cluster.policies.capacity import Load
from foredraft.deployments.autoscaling import ScalingPolicy

REPLICAS = 1000


def decision_ms() -> float:
    loads = {
        str(index): asdict(Load(offered=random.random(), served=random.random())) for index in range(REPLICAS)
    }
    metrics = {
        name: {
            replica: [SimpleNamespace(timestamp=99, value=load[name])] * 5 for replica, load in loads.items()
        }
        for name in loads["0"]
    }
    context = SimpleNamespace(
        raw_metrics=metrics,
        current_time=100.0,
        current_num_replicas=REPLICAS,
        target_num_replicas=REPLICAS,
        capacity_adjusted_min_replicas=1,
        capacity_adjusted_max_replicas=2 * REPLICAS,
    )
    policy, began = ScalingPolicy(0.95), time.perf_counter()
    replicas, _ = policy(context)
    if replicas == REPLICAS:
        raise SystemExit("the policy only held, so it may not have read the reports")
    return 1e3 * (time.perf_counter() - began)


if __name__ == "__main__":
    times = [decision_ms() for _ in range(50)]
    print_json({"replicas": REPLICAS, "median_ms": statistics.median(times), "slowest_ms": max(times)})
