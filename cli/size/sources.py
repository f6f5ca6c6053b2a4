"""Turn sweeps, a status, or the published figures into the ways of serving a model that can be sized."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from foredraft.cli.inputs import published
from foredraft.cli.inputs.files import FileError
from foredraft.cli.inputs.measurements import read_sweeps
from foredraft.cli.inputs.status import CostedStatus
from foredraft.cluster.config import Config
from foredraft.cluster.placement.hardware import NAMED
from foredraft.cluster.simulation.speeds import ASSUMED_BATCH, Speeds, assumed_prefill_seconds
from foredraft.cluster.simulation.sweeps import Point, Sweep
from foredraft.cluster.status import MeasuredCosts

Placement = Literal["plain", "colocated", "disaggregated"]

_QUANTISED = re.compile(r"-(mx|nv)?(fp|int)\d+$")
_LEAST_TIMED_PROMPT = 256  # tokens; the first token of a shorter prompt is mostly overhead, on a GPU
_CPU = "cpu"


@dataclass(frozen=True)
class Way:
    """A way of serving, and what is known of its speed."""

    model: str
    hardware: str
    placement: Placement
    method: str
    gpus: int  # of one target replica
    workloads: list[Speeds]
    origin: Literal["measured", "published"]
    source: str  # in words
    drafters_per_target: float = 0  # when it was measured
    max_batch: int | None = None  # of the engine that was measured, if that is known
    is_other_checkpoint: bool = False  # than the config's, so that it is shown but never recommended


def is_same_model(one: str, other: str) -> bool:
    """Return whether two names or paths end in the same checkpoint's name."""
    return _short_name(one) == _short_name(other)


def _short_name(model: str) -> str:
    return model.rstrip("/").rpartition("/")[2].lower()


def _family(model: str) -> str:
    return _QUANTISED.sub("", _short_name(model))


def _default_hardware(config: Config) -> str:
    return "gpu" if config.hardware == ("auto",) else config.hardware[0]


def _hardware_named(gpu: str) -> str:
    """Return our name for the hardware in a sweep's `gpu`, such as `AMD Instinct MI300X`."""
    return next((name for name in NAMED if name in gpu.lower()), gpu.lower())


def published_models() -> list[str]:
    models = [sweep.conditions.model for sweep in read_sweeps(published.SWEEPS)]
    return sorted({*models, *(curve.model for curve in published.published_curves())})


def from_published(model: str, config: Config) -> list[Way]:
    """Return the published ways of serving a model, and its quantised or unquantised relatives."""
    sweeps = [
        each for each in read_sweeps(published.SWEEPS) if _family(each.conditions.model) == _family(model)
    ]
    ways = _ways_of_sweeps(sweeps, config, "published", published.SWEEPS_CREDIT)
    for curve in published.published_curves():
        if _family(curve.model) != _family(model):
            continue
        plain, drafting = speeds_of_curve(curve)
        way = Way(
            model=curve.model,
            hardware=curve.gpu.lower(),
            placement="plain",
            method="none",
            gpus=curve.gpus,
            workloads=[plain],
            origin="published",
            source=published.CURVES_CREDIT,
        )
        ways += [way, replace(way, placement="colocated", method=curve.method, workloads=[drafting])]
    return [replace(way, is_other_checkpoint=not is_same_model(way.model, model)) for way in ways]


def speeds_of_curve(curve: published.PublishedCurve) -> tuple[Speeds, Speeds]:
    """Return the speeds of plain decoding and of drafting."""
    plain = Speeds(
        throughputs=curve.plain,
        prefill_token_seconds=assumed_prefill_seconds(curve.plain),
        is_prefill_assumed=True,
        prompt_ratio=published.CURVE_PROMPT_TOKENS / published.CURVE_OUTPUT_TOKENS,
    )
    return plain, replace(plain, throughputs=curve.drafting)


def from_sweeps(sweeps: list[Sweep], model: str, config: Config, source: str) -> list[Way]:
    """Return the ways that a user's sweeps have measured. Raises `FileError` if the model is unclear."""
    models = sorted({sweep.conditions.model for sweep in sweeps})
    matching = [sweep for sweep in sweeps if is_same_model(sweep.conditions.model, model)]
    if not matching and len(models) > 1:
        raise FileError(
            f"{source}: it has no sweep of {model}; choose one of {', '.join(models)} with --like"
        )
    return _ways_of_sweeps(matching or sweeps, config, "measured", source)


def _ways_of_sweeps(
    sweeps: list[Sweep], config: Config, origin: Literal["measured", "published"], source: str
) -> list[Way]:
    """Group the sweeps by way of serving and then by workload, so that only their concurrencies differ."""
    groups: dict[tuple[str, str, int, Placement, str], dict[str, list[Sweep]]] = defaultdict(dict)
    for sweep in sweeps:
        conditions = sweep.conditions
        hardware = _hardware_named(conditions.gpu) or _default_hardware(config)
        gpus = 0 if hardware == _CPU else conditions.gpus or config.target.ranks
        replica = (conditions.model or config.model, hardware, gpus)
        placement: Placement = "disaggregated" if conditions.placement == "disaggregated" else "colocated"
        method = conditions.method.replace("native_mtp", "mtp") or config.speculation.method
        groups[*replica, "plain", "none"].setdefault(conditions.workload, []).append(sweep)
        groups[*replica, placement, method].setdefault(conditions.workload, []).append(sweep)

    ways = []
    for (model, hardware, gpus, placement, method), by_workload in groups.items():
        length = 0 if placement == "plain" else config.speculation.num_speculative_tokens
        workloads = [_speeds_of_sweeps(group, length) for group in by_workload.values()]
        drafters = 1 if placement == "disaggregated" else 0
        ways.append(Way(model, hardware, placement, method, gpus, workloads, origin, source, drafters))
    return ways


def _speeds_of_sweeps(sweeps: list[Sweep], length: int | Literal["auto"]) -> Speeds:
    """Return one workload's speeds. `auto` has the best length at each concurrency, which may be 0."""
    # Of two sweeps at one concurrency, the faster counts, whichever came first.
    sweeps = sorted(
        sweeps,
        key=lambda sweep: (sweep.concurrency or ASSUMED_BATCH, _point_at(sweep, length).tokens_per_second),
    )
    points = {sweep.concurrency or ASSUMED_BATCH: _point_at(sweep, length) for sweep in sweeps}
    plain = {sweep.concurrency or ASSUMED_BATCH: sweep.points[0].tokens_per_second for sweep in sweeps}
    conditions = sweeps[0].conditions
    prefill_seconds = _measured_prefill(sweeps[0])
    prompt_ratio = 0.0
    if conditions.prompt_tokens and conditions.output_tokens:
        prompt_ratio = conditions.prompt_tokens / conditions.output_tokens
    return Speeds(
        throughputs={batch: point.tokens_per_second for batch, point in points.items()},
        prefill_token_seconds=prefill_seconds or assumed_prefill_seconds(plain),
        is_prefill_assumed=prefill_seconds is None,
        is_batch_assumed=all(sweep.concurrency is None for sweep in sweeps),
        prompt_ratio=prompt_ratio,
        survival=points[max(points)].survival,
    )


def _point_at(sweep: Sweep, length: int | Literal["auto"]) -> Point:
    """Return the point at a length, or at the nearest that was measured."""
    if length == "auto":
        return sweep.points[sweep.best]
    measured = [each for each in sweep.points if bool(each) == bool(length)]
    return sweep.points[min(measured, key=lambda each: abs(each - length))]


def _measured_prefill(sweep: Sweep) -> float | None:
    """Return the time to prefill a token, if the sweep timed a lone request's first token after enough."""
    prompt_tokens = sweep.conditions.prompt_tokens or 0
    least_tokens = 1 if sweep.conditions.gpu.lower() == _CPU else _LEAST_TIMED_PROMPT
    times = [point.ttft_seconds for point in sweep.points.values() if point.ttft_seconds]
    if sweep.concurrency != 1 or prompt_tokens < least_tokens or not times:
        return None
    return min(times) / prompt_tokens


def from_status(status: CostedStatus, config: Config, source: str) -> Iterator[Way]:
    """Yield the ways that a running application has measured, on each kind of hardware that it has."""
    by_hardware = defaultdict(list)
    for target in status.targets:
        if target.costs is not None:
            hardware = _CPU if status.rehearsal else target.hardware or _default_hardware(config)
            by_hardware[hardware].append((target, target.costs))

    method = status.method or config.speculation.method
    is_remote = (status.placement or config.placement) == "disaggregated"
    for hardware, targets in by_hardware.items():
        # The one that has run the largest batch has had to guess least.
        target, costs = max(targets, key=lambda pair: pair[1].largest_batch or 0)
        gpus = 0 if hardware == _CPU else round(target.gpus or config.target.ranks)
        if min(min(row) for row in costs.round_seconds) <= 0:
            raise FileError(f"{source}: a round in its `costs` takes no time")
        plain = Way(
            model=status.model or config.model,
            hardware=hardware,
            placement="plain",
            method="none",
            gpus=gpus,
            workloads=[],
            origin="measured",
            source=source,
            max_batch=costs.batches[-1],
        )
        if 0 in costs.lengths:
            yield replace(plain, workloads=[_speeds_of_costs(costs, is_plain=True)])
        if any(costs.lengths):
            yield replace(
                plain,
                placement="disaggregated" if is_remote else "colocated",
                method=method,
                workloads=[_speeds_of_costs(costs, is_plain=False)],
                drafters_per_target=max(len(status.drafters), 1) / len(status.targets) if is_remote else 0,
            )


def _speeds_of_costs(costs: MeasuredCosts, *, is_plain: bool) -> Speeds:
    """Return a target's speeds without drafts, or at the proposal lengths that it has chosen."""
    lengths = [0] * len(costs.batches) if is_plain else costs.chosen
    throughputs = {}
    for tier, (batch, length) in enumerate(zip(costs.batches, lengths, strict=True)):
        column = costs.lengths.index(length)
        tokens = 1 + sum(costs.survival[:length])
        if costs.round_tokens is not None and not is_plain:  # which counts lookups too
            tokens = costs.round_tokens[tier][column]
        throughputs[batch] = batch * tokens / costs.round_seconds[tier][column]
    return Speeds(
        throughputs=throughputs,
        prefill_token_seconds=costs.prefill_token_seconds,
        survival=tuple(costs.survival[: lengths[-1]]),
        largest_run=costs.largest_batch,
        is_estimate=True,
    )
