"""Simulate other orders of admission than vLLM's, on a fixed fleet under bursts. Foredraft uses neither.

- `on_time_first` lets the requests that can still meet the TTFT objective pass those that cannot.
- `capped` does that too, and keeps the batch to the size at which tokens come fast enough.
"""

from collections import deque

import numpy as np

from foredraft.cli.output.terminal import print_json
from foredraft.cli.simulate.fleet_setup import FleetOptions, set_up
from foredraft.cluster.simulation.fleet import Fleet
from foredraft.cluster.simulation.metered import MeteredReplica
from foredraft.cluster.simulation.replica import Request

SEED = 20
SCENARIOS = ("tight-bursts", "prompts")
SHARE_OF_MOST = {"tight-bursts": 0.6, "prompts": 0.55}  # the fixed fleet, over the pool's maximum


def with_order(most_batch: int | None) -> type[Fleet]:
    class Reordering(MeteredReplica):
        def __init__(self, *arguments: object) -> None:
            self.late: deque[Request] = deque()
            super().__init__(*arguments)

        def _admit(self) -> Request | None:
            if len(self.decoding) >= (most_batch or self._costs.max_batch):
                return None
            while self.waiting and self._is_late(self.waiting[0]):
                self.late.append(self.waiting.popleft())
            queue = self.waiting or self.late
            return queue.popleft() if queue else None

        def _is_late(self, request: Request) -> bool:
            first_token = self._clock.now + request.prompt_tokens * self._costs.prefill_token_seconds
            return first_token > request.arrived + self._scenario.slo.ttft_ms / 1e3

    class ReorderingFleet(Fleet):
        replica_class = Reordering

    return ReorderingFleet


def main() -> None:
    results = {}
    for name in SCENARIOS:
        setup = set_up(FleetOptions(scenario=name, seed=SEED))
        replicas = round(SHARE_OF_MOST[name] * setup.scenario.max_replicas)
        results[name] = {"replicas": replicas}
        fleets = {
            "in_order": Fleet,
            "on_time_first": with_order(None),
            "capped": with_order(setup.full_batch),
        }
        for order, fleet in fleets.items():
            for request in setup.requests:
                request.first_token = 0
            run = fleet(setup.scenario.fixed_at(replicas)).serve(setup.requests)
            waits = [
                request.first_token - request.arrived for request in setup.requests if request.first_token
            ]
            results[name][order] = {
                "slo_attainment": round(run.slo_attainment, 3),
                "refused": round(run.refused / len(setup.requests), 3),
                "p99_ttft_seconds": round(float(np.percentile(waits, 99)), 1),
            }
    print_json({"simulated": True, **results})


if __name__ == "__main__":
    main()
