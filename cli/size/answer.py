"""Size each way of serving for the traffic, and choose the one to recommend."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from foredraft.cli.size.sources import Way
from foredraft.cluster.config import Config
from foredraft.cluster.config.section import human_number
from foredraft.cluster.errors import DeployError
from foredraft.cluster.placement.hardware import NAMED, Node
from foredraft.cluster.simulation.sizing import Sizing, SteadyRate, mean_rate, size_fleet, slowest
from foredraft.cluster.simulation.speeds import Speeds
from foredraft.cluster.simulation.traffic import Arrivals

DEFAULT_MAX_BATCH = 256
_MOST_WAYS = 6  # that are replayed, so that the answer comes within a minute
_ANY_HARDWARE = ""  # the key of a price that names none


@dataclass(frozen=True)
class SizeQuestion:
    """What the user has asked."""

    config: Config
    traffic: SteadyRate | Arrivals
    prices: dict[str, float]  # of one GPU for an hour, by hardware

    @property
    def rate(self) -> SteadyRate:
        return self.traffic if isinstance(self.traffic, SteadyRate) else mean_rate(self.traffic)

    def price_of(self, hardware: str) -> float | None:
        return self.prices.get(hardware, self.prices.get(_ANY_HARDWARE))


@dataclass(frozen=True)
class Pools:
    """A number of replicas of each pool, and their GPUs."""

    replicas: int
    drafters: int
    gpus: int

    @property
    def units(self) -> int:
        """What is paid for: the GPUs, or on a CPU the replicas."""
        return self.gpus or self.replicas + self.drafters


@dataclass(frozen=True)
class SizedWay:
    """A way of serving, sized."""

    way: Way
    sizing: Sizing
    max_batch: int
    is_cache_counted: bool  # in `max_batch`
    speeds: Speeds  # of the workload that it is sized for
    likely: Pools | None  # None if no fleet can meet the SLO
    fewest: Pools | None
    most: Pools | None
    price: float | None  # of one GPU for an hour, or on a CPU of one replica
    is_a_bound: bool = False  # it was not measured, and can do no better than this

    @property
    def units(self) -> float:
        return math.inf if self.likely is None else self.likely.units

    @property
    def cost_per_hour(self) -> float | None:
        return None if self.likely is None or self.price is None else self.units * self.price

    @property
    def extrapolates(self) -> bool:
        """Whether it runs at a batch size that was not measured."""
        measured = self.speeds.measured_batches
        return measured is None or not measured[0] <= self.sizing.capacity.batch <= measured[1]


def relevant(ways: list[Way], config: Config) -> list[Way]:
    """Return plain decoding and the config's method on each hardware, or else the methods with costs."""
    method = config.speculation.method

    def has_our_method(way: Way) -> bool:
        return way.method.partition(" ")[0] == method  # a sweep's name for it is followed by the drafter's

    kept = []
    for way in ways:
        neighbours = [
            other for other in ways if other.hardware == way.hardware and other.placement != "plain"
        ]
        if way.placement == "plain" or has_our_method(way) or not any(map(has_our_method, neighbours)):
            kept.append(way)
    return kept


def size_each(question: SizeQuestion, ways: list[Way]) -> list[SizedWay]:
    """Size the ways, and add a drafter pool's best case wherever only colocated drafting has costs."""
    if len(ways) > _MOST_WAYS:
        names = sorted({f"{way.method} on {way.hardware}" for way in ways})
        raise DeployError(
            f"there are costs for {len(ways)} ways of serving ({', '.join(names)}), and at most {_MOST_WAYS} "
            "are compared; name a `speculation.method` in the config, or give fewer sweeps"
        )
    choices = [_size(question, way) for way in ways]
    for hardware in dict.fromkeys(way.hardware for way in ways):
        here = [choice for choice in choices if choice.way.hardware == hardware]
        colocated = [choice for choice in here if choice.way.placement == "colocated" and choice.likely]
        is_measured = any(choice.way.placement == "disaggregated" for choice in here)
        # With overlap a pool can hide the drafting time, so colocated costs set it no bound.
        if colocated and not is_measured and not question.config.drafter.overlap:
            best = min(colocated, key=lambda choice: choice.units)
            choices.append(_pool_at_best(best, question.config))
    return choices


def recommend(choices: list[SizedWay], config: Config) -> SizedWay | None:
    """Return the cheapest. Unless each hardware has its own price, the config's hardware comes first."""
    able = [
        each for each in choices if each.likely and not each.is_a_bound and not each.way.is_other_checkpoint
    ]
    if len({choice.price for choice in able}) > 1 and all(choice.price is not None for choice in able):
        return min(able, key=lambda choice: choice.cost_per_hour or 0)
    as_configured = [choice for choice in able if choice.way.hardware in config.hardware]

    def order(choice: SizedWay) -> tuple[float, float]:
        return choice.units, -choice.sizing.capacity.tokens_per_second

    return min(as_configured or able, key=order, default=None)


def _size(question: SizeQuestion, way: Way) -> SizedWay:
    config = question.config
    rate = question.rate
    sequences = human_number(config.target.engine_args.get("max_num_seqs"))
    max_batch = min(sequences or way.max_batch or DEFAULT_MAX_BATCH, 4096)
    fitting = _requests_that_fit(config, way, tokens=round(rate.prompt_tokens + rate.output_tokens))
    max_batch = min(max_batch, fitting or max_batch)
    sizing = size_fleet(way.workloads, question.traffic, max_batch, config.slo, config.limits)

    def fleet(replicas: int | None, drafters_per_target: float) -> Pools | None:
        if replicas is None:
            return None
        drafters = (
            max(math.ceil(replicas * drafters_per_target), 1) if way.placement == "disaggregated" else 0
        )
        return _fleet(way, config, replicas, drafters)

    return SizedWay(
        way=way,
        sizing=sizing,
        max_batch=max_batch,
        is_cache_counted=fitting is not None,
        speeds=slowest(way.workloads, rate, max_batch, config.slo),
        likely=fleet(sizing.replicas, way.drafters_per_target),
        fewest=fleet(sizing.fewest, 0),
        most=fleet(sizing.most, way.drafters_per_target),
        price=question.price_of(way.hardware),
    )


def _fleet(way: Way, config: Config, replicas: int, drafters: int) -> Pools:
    drafters_per_gpu = math.floor(1 / config.drafter.gpus + 1e-9)
    drafter_gpus = math.ceil(drafters / drafters_per_gpu) if way.gpus else 0
    return Pools(replicas, drafters, gpus=replicas * way.gpus + drafter_gpus)


def _pool_at_best(colocated: SizedWay, config: Config) -> SizedWay:
    """Return a drafter pool that one drafter is enough for, and whose messages take no time.

    A target waits for its drafts wherever they are made, so it is then no faster than with its own drafter.
    """
    way = replace(colocated.way, placement="disaggregated")

    def with_one_drafter(fleet: Pools | None) -> Pools | None:
        return fleet and _fleet(way, config, fleet.replicas, drafters=1)

    return replace(
        colocated,
        way=way,
        likely=with_one_drafter(colocated.likely),
        fewest=with_one_drafter(colocated.fewest),
        most=None,
        is_a_bound=True,
    )


def _requests_that_fit(config: Config, way: Way, tokens: int) -> int | None:
    """Return how many requests a replica's KV cache holds, or None if its plan cannot say."""
    from foredraft.deployments.startup.planning import make_plan

    hardware = NAMED.get(way.hardware)
    is_as_configured = way.gpus == config.target.ranks and not way.is_other_checkpoint
    if hardware is None or hardware.gpu_bytes is None or not is_as_configured:
        return None
    node = Node(id="node", name="node", hardware=hardware, gpus=max(way.gpus + 1, 8), cpus=128)
    try:
        plan = make_plan(config.model_copy(update={"hardware": (hardware.name,)}), [node], Path.cwd())
    except DeployError:
        return None
    memory = plan.memory.get(plan.specs[0].name)
    return None if memory is None else memory.requests_that_fit(tokens) or None
