"""Turn the options and the files of `foredraft simulate fleet` into a scenario and its requests."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from foredraft.cli.inputs.arrivals import read_arrivals
from foredraft.cli.output.terminal import fail
from foredraft.cli.simulate.sweep_choice import choose_sweep, sweeps_in
from foredraft.cluster.config import Limits, Slo, TargetPool
from foredraft.cluster.errors import suggest
from foredraft.cluster.simulation import comparison
from foredraft.cluster.simulation.fleet import Scenario
from foredraft.cluster.simulation.replica import Request
from foredraft.cluster.simulation.scenarios import PEAK_ROOM, SCENARIOS, Pattern
from foredraft.cluster.simulation.speeds import ASSUMED_BATCH, FIXED_SHARE, PREFILL_SPEED
from foredraft.cluster.simulation.sweeps import Point, Sweep
from foredraft.cluster.simulation.traffic import Arrivals, as_requests, hard_share, make_requests

_MAX_BATCH = 256
_STARTING_HEADROOM = 1.2  # the first replicas, over those that the first minutes need
_SAMPLE_ARRIVALS = 20_000  # that are drawn to learn what a synthetic scenario's requests cost
_MOST_REQUESTS = 10_000_000  # each takes about 250 bytes, in each of two processes

# For a file of arrivals. A synthetic scenario has its own.
_REPLICAS = 16
_STARTUP_SECONDS = 120
_MIX_PERIOD = 1800
_DEFAULT_SCENARIO = "wandering"

_POOL = TargetPool()


@dataclass(frozen=True)
class FleetOptions:
    """What the user asked for. The command's help describes each field."""

    arrivals: Path | None = None
    sweeps: Path | None = None
    sweep_words: str | None = None
    replicas: int | None = None
    gpus: int = 1
    slo: Slo = Slo()  # noqa: RUF009  # it is frozen
    startup_seconds: float | None = None
    upscale_delay: float = _POOL.upscale_delay_s
    downscale_delay: float = _POOL.downscale_delay_s
    mix_period: float | None = None
    default_batch: int = ASSUMED_BATCH
    fixed_share: float = FIXED_SHARE
    prefill_speed: float = PREFILL_SPEED
    noise: float = 0.05
    seed: int = 0
    scenario: str | None = None
    start_hours: float = 0
    hours: float | None = None
    min_replicas: int = 1
    max_replicas: int | None = None
    max_hold: float | None = None
    max_queued: int = Limits().max_queued_requests


@dataclass(frozen=True)
class FleetSetup:
    """What the policies are run on, and the choices that went into it."""

    scenario: Scenario
    requests: list[Request]
    sweep: Sweep  # the one that gives the costs
    sweep_batch: int  # the concurrency at which it ran
    proposal_length: int
    scale: float  # how many requests each recorded arrival became, on average
    full_batch: int  # a replica's batch size at its capacity on the hard workload
    pattern: Pattern | None  # the synthetic scenario, if there is no file of arrivals
    mix_period: float


def set_up(options: FleetOptions) -> FleetSetup:
    """Read the files, choose the costs and the two workloads, and scale the traffic to the fleet."""
    pattern = _pattern(options)
    if pattern is None:
        assert options.arrivals is not None
        arrivals = read_arrivals(options.arrivals, options.start_hours, options.hours)
    else:
        arrivals = pattern.arrivals(options.seed, _SAMPLE_ARRIVALS)
    sweeps = sweeps_in(options.sweeps)

    sweep = choose_sweep(sweeps, options.sweep_words)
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
    replicas = options.replicas or (pattern.replicas if pattern else _REPLICAS)
    scale = _scale_to_fill(replicas, arrivals, easy_capacity, hard_capacity)
    count = scale * len(arrivals.seconds)
    if count > _MOST_REQUESTS:
        fail(
            f"it would take {count:,.0f} requests to keep {replicas} replicas busy for so long, and at most "
            f"{_MOST_REQUESTS:,} are simulated; lower --replicas, or take a part of the arrivals with --hours"
        )

    mix_period = options.mix_period or (pattern.mix_period if pattern else _MIX_PERIOD)
    if pattern is None:
        requests = make_requests(arrivals, scale, (easy, hard), period=mix_period, seed=options.seed)
    else:
        requests = _draw_requests(pattern, count, (easy, hard), mix_period, options.seed)
    if not requests:
        fail(f"{options.arrivals or options.scenario}: it is too short for even one request at this capacity")

    needed = comparison.replicas_needed(requests, (easy_capacity, hard_capacity))  # every few minutes
    first_replicas, max_replicas = _pool_sizes(options, needed, pattern.room if pattern else PEAK_ROOM)
    startup_seconds = options.startup_seconds
    if startup_seconds is None:
        startup_seconds = pattern.startup_seconds if pattern else _STARTUP_SECONDS
    scenario = Scenario(
        costs=costs,
        workloads=(easy, hard),
        slo=options.slo,
        first_replicas=first_replicas,
        max_replicas=max_replicas,
        gpus=options.gpus,
        startup_seconds=startup_seconds,
        upscale_delay=options.upscale_delay,
        downscale_delay=options.downscale_delay,
        noise=options.noise,
        seed=options.seed,
        min_replicas=options.min_replicas,
        max_hold=options.max_hold,
        limits=Limits(max_queued_requests=options.max_queued),
    )
    return FleetSetup(
        scenario=scenario,
        requests=requests,
        sweep=sweep,
        sweep_batch=sweep_batch,
        proposal_length=proposal_length,
        scale=scale,
        full_batch=full_batch,
        pattern=pattern,
        mix_period=mix_period,
    )


def _pattern(options: FleetOptions) -> Pattern | None:
    """Return the synthetic scenario to run, or None if there is a file of arrivals."""
    if options.arrivals is not None:
        if options.scenario is not None:
            fail("give a file of arrivals or --scenario, and not both")
        return None
    if options.start_hours or options.hours is not None:
        fail("--start and --hours take a part of a file of arrivals, and none was given")
    name = (options.scenario or _DEFAULT_SCENARIO).lower()
    if name not in SCENARIOS:
        fail(f"--scenario: there is no {name!r}; {suggest(name, SCENARIOS)}")
    return SCENARIOS[name]


def _draw_requests(
    pattern: Pattern, count: float, workloads: tuple[Point, Point], mix_period: float, seed: int
) -> list[Request]:
    arrivals = pattern.arrivals(seed, count)
    has_fallen = arrivals.seconds >= pattern.acceptance_falls_at
    hard_chance = np.where(has_fallen, 1, hard_share(arrivals.seconds, mix_period))
    return as_requests(arrivals, workloads, hard_chance, np.random.default_rng([seed, 1]))


def _pool_sizes(options: FleetOptions, needed: list[float], room: float) -> tuple[int, int]:
    """Return the replicas that the pool starts with, and the most that it may have."""
    max_replicas = options.max_replicas or max(math.ceil(room * max(needed)), options.min_replicas)
    if max_replicas < options.min_replicas:
        fail(f"--max-replicas {max_replicas} is below --min-replicas {options.min_replicas}")
    first_replicas = max(math.ceil(_STARTING_HEADROOM * max(needed[:2])), options.min_replicas, 1)
    return min(first_replicas, max_replicas), max_replicas


def _scale_to_fill(replicas: int, arrivals: Arrivals, easy_capacity: float, hard_capacity: float) -> float:
    """Return by how much to multiply the arrivals so that, on average, they keep this many replicas busy."""
    # Half the requests are easy and half are hard, so the capacities combine as a harmonic mean.
    requests_per_second = replicas * 2 / (1 / easy_capacity + 1 / hard_capacity)
    duration = float(arrivals.seconds[-1])
    return requests_per_second * duration / len(arrivals.seconds)
