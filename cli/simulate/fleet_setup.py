"""Turn the options and the files of `foredraft simulate fleet` into a scenario and its requests."""

import math
from dataclasses import dataclass
from pathlib import Path

from foredraft.cli.inputs.arrivals import read_arrivals
from foredraft.cli.inputs.measurements import read_sweeps
from foredraft.cli.output.terminal import fail
from foredraft.cluster.config import Slo
from foredraft.cluster.simulation import comparison
from foredraft.cluster.simulation.fleet import Scenario
from foredraft.cluster.simulation.replica import Request
from foredraft.cluster.simulation.sweeps import Sweep
from foredraft.cluster.simulation.traffic import Arrivals, make_requests

_MAX_BATCH = 256
_STARTING_HEADROOM = 1.2  # the first replicas, over those that the first minutes need
_PEAK_HEADROOM = 1.5  # the most replicas allowed, over those that the busiest minutes need


@dataclass(frozen=True)
class FleetOptions:
    """What the user asked for. The command's help describes each field."""

    arrivals: Path
    sweeps: Path
    sweep_words: str | None
    replicas: int
    gpus: int
    slo: Slo
    startup_seconds: float
    upscale_delay: float
    downscale_delay: float
    mix_period: float
    default_batch: int
    fixed_share: float
    prefill_speed: float
    noise: float
    seed: int


@dataclass(frozen=True)
class FleetSetup:
    """What both policies are run on, and the choices that went into it."""

    scenario: Scenario
    requests: list[Request]
    sweep: Sweep  # the one that gives the costs
    sweep_batch: int  # the concurrency at which it ran
    proposal_length: int
    scale: float  # how many requests each recorded arrival became, on average
    full_batch: int  # a replica's batch size at its capacity on the hard workload


def set_up(options: FleetOptions) -> FleetSetup:
    """Read the files, choose the costs and the two workloads, and scale the traffic to the fleet."""
    arrivals = read_arrivals(options.arrivals)
    sweeps = read_sweeps(options.sweeps)

    sweep = _choose_sweep(sweeps, options.sweep_words)
    sweep_batch = sweep.concurrency or options.default_batch
    proposal_length = comparison.best_proposal(sweep)
    easy, hard = comparison.extremes(sweeps, proposal_length)
    costs = comparison.costs_of(
        sweep,
        batch=sweep_batch,
        fixed_share=options.fixed_share,
        prefill_speed=options.prefill_speed,
        max_batch=_MAX_BATCH,
    )

    # A capacity is the requests a second that one replica serves within the SLO.
    easy_capacity, _ = comparison.replica_capacity(costs, easy, arrivals, options.slo)
    hard_capacity, full_batch = comparison.replica_capacity(costs, hard, arrivals, options.slo)
    scale = _scale_to_fill(options.replicas, arrivals, easy_capacity, hard_capacity)
    requests = make_requests(arrivals, scale, (easy, hard), period=options.mix_period, seed=options.seed)
    if not requests:
        fail(f"{options.arrivals}: it is too short for even one request at this capacity")

    needed = comparison.replicas_needed(requests, (easy_capacity, hard_capacity))  # every few minutes
    needed_at_first = max(needed[:2])
    scenario = Scenario(
        costs=costs,
        workloads=(easy, hard),
        slo=options.slo,
        first_replicas=max(math.ceil(_STARTING_HEADROOM * needed_at_first), 1),
        max_replicas=math.ceil(_PEAK_HEADROOM * max(needed)),
        gpus=options.gpus,
        startup_seconds=options.startup_seconds,
        upscale_delay=options.upscale_delay,
        downscale_delay=options.downscale_delay,
        noise=options.noise,
        seed=options.seed,
    )
    return FleetSetup(
        scenario=scenario,
        requests=requests,
        sweep=sweep,
        sweep_batch=sweep_batch,
        proposal_length=proposal_length,
        scale=scale,
        full_batch=full_batch,
    )


def _choose_sweep(sweeps: list[Sweep], words: str | None) -> Sweep:
    """Return the median of the sweeps whose names hold every one of the words."""
    wanted = (words or "").lower().split()
    matching = [sweep for sweep in sweeps if all(word in sweep.name.lower() for word in wanted)]
    if not matching:
        fail(f"--sweep: no sweep is named by {words!r}; one is {sweeps[0].name!r}")
    return comparison.median_sweep(matching)


def _scale_to_fill(replicas: int, arrivals: Arrivals, easy_capacity: float, hard_capacity: float) -> float:
    """Return by how much to multiply the arrivals so that, on average, they keep this many replicas busy."""
    # Half the requests are easy and half are hard, so the capacities combine as a harmonic mean.
    requests_per_second = replicas * 2 / (1 / easy_capacity + 1 / hard_capacity)
    duration = float(arrivals.seconds[-1])
    return requests_per_second * duration / len(arrivals.seconds)
