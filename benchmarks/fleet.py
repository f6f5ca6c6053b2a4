"""Simulate the scaling policy and its two rivals on every synthetic scenario, and on any traces given.

Every figure is simulated. The policy was shaped on seeds up to 20, so the default is another.
"""

import argparse
from dataclasses import replace
from pathlib import Path

from foredraft.cli.output.terminal import err, print_json
from foredraft.cli.simulate.fleet_setup import FleetOptions, set_up
from foredraft.cluster.simulation.rivals import compare_policies
from foredraft.cluster.simulation.scenarios import SCENARIOS

UNTUNED_SEED = 37


def compare(options: FleetOptions) -> dict[str, object]:
    setup = set_up(options)
    outcome = compare_policies(setup.scenario, setup.requests, setup.full_batch)
    ours = outcome.acceptance_aware
    runs = outcome.by_policy | {"fixed_at_goal": outcome.fixed_at_goal}
    figures: dict[str, object] = {
        policy: {
            "gpu_hours": round(run.gpu_hours, 2),
            "slo_attainment": round(run.slo_attainment, 4),
            "ours_over_it": round(ours.gpu_hours / run.gpu_hours, 3),
        }
        for policy, run in runs.items()
    }
    return figures | {"shortfall": ours.shortfall and ours.shortfall.cause}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenarios", nargs="*", default=list(SCENARIOS), choices=list(SCENARIOS))
    parser.add_argument("--traces", nargs="*", default=[], type=Path)
    parser.add_argument("--seed", type=int, default=UNTUNED_SEED)
    arguments = parser.parse_args()

    options = FleetOptions(seed=arguments.seed)
    cases = {name: replace(options, scenario=name) for name in arguments.scenarios}
    cases |= {trace.stem: replace(options, arrivals=trace) for trace in arguments.traces}
    results = {}
    for name, case in cases.items():
        results[name] = compare(case)
        err.print(f"{name}: {results[name]}", markup=False, soft_wrap=True)
    print_json({"simulated": True, "seed": arguments.seed, "cases": results})


if __name__ == "__main__":
    main()
