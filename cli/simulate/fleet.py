"""`foredraft simulate fleet`."""

import math
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from foredraft.cli.inputs.tables import FileError
from foredraft.cli.output.pages import Page
from foredraft.cli.output.terminal import JsonFlag, err, fail
from foredraft.cli.simulate.report import HtmlOption, NoiseOption, SeedOption, show, start_page
from foredraft.cluster.config import Slo, TargetPool

if TYPE_CHECKING:
    from foredraft.cluster.simulation.fleet import FleetRun

_SLO, _POOL, _MAX_BATCH = Slo(), TargetPool(), 256


def _plot(page: Page, runs: dict[str, "FleetRun"], search: list["FleetRun"]) -> None:
    minutes = {"title": {"text": "minute"}}
    replicas, attained = [], []
    for name, run in runs.items():
        replicas.append(
            {"name": name, "x": [row[0] / 60 for row in run.timeline], "y": [row[1] for row in run.timeline]}
        )
        marks = run.timeline[::30]
        steps = [(b[0] / 60, 1 - (b[3] - a[3]) / max(b[2] - a[2], 1)) for a, b in pairwise(marks)]
        attained.append({"name": name, "x": [x for x, _ in steps], "y": [y for _, y in steps]})
    page.add("h2", "Replicas, starting and draining ones included")
    page.figure(replicas, xaxis=minutes, yaxis={"rangemode": "tozero"})
    page.add("h2", "Requests within the SLO")
    page.figure(attained, xaxis=minutes, yaxis={"tickformat": ".0%"})
    page.add("h2", "The search for target_ongoing_requests")
    rows = sorted(
        (run.target_ongoing_requests, f"{run.gpu_hours:.2f}", f"{run.slo_attainment:.2%}") for run in search
    )
    page.table(("target_ongoing_requests", "GPU-hours", "SLO attainment"), rows)


def fleet(
    arrivals: Annotated[Path, Argument(help="A CSV of request times, prompt tokens and output tokens.")],
    sweeps: Annotated[Path, Option(help="A CSV of sweeps, for round costs and acceptance.")],
    sweep: Annotated[
        str | None, Option(help="Words of the sweep that gives the costs. Default: the median.")
    ] = None,
    replicas: Annotated[int, Option(min=1, max=500, help="Scale the arrivals to need about this many.")] = 16,
    gpus: Annotated[int, Option(min=1, help="Of one replica.")] = 1,
    ttft_ms: Annotated[float, Option(min=1)] = _SLO.ttft_ms,
    tpot_ms: Annotated[float, Option(min=0.1)] = _SLO.tpot_ms,
    attainment: Annotated[float, Option(min=0.5, max=0.9999)] = _SLO.attainment,
    startup: Annotated[float, Option(min=0, help="Seconds until a new replica serves.")] = 120,
    upscale_delay: Annotated[float, Option(min=0, help="Seconds.")] = _POOL.upscale_delay_s,
    downscale_delay: Annotated[float, Option(min=0, help="Seconds.")] = _POOL.downscale_delay_s,
    mix_period: Annotated[float, Option(min=1, help="Seconds from easy traffic to hard and back.")] = 1800,
    batch: Annotated[int, Option(min=1, help="The sweep's concurrency, where the file does not say.")] = 16,
    fixed_share: Annotated[
        float, Option(min=0, max=1, help="Of that round's time, whatever the batch.")
    ] = 0.7,
    prefill_speed: Annotated[float, Option(min=0.01, help="Over the sweep's plain throughput.")] = 10,
    noise: NoiseOption = 0.05,
    seed: SeedOption = 0,
    html: HtmlOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Autoscale a fleet with Foredraft's policy, and with Serve's default at its best setting."""
    from foredraft.cli.inputs.measurements import read_arrivals, read_sweeps
    from foredraft.cluster.simulation import comparison
    from foredraft.cluster.simulation.fleet import Scenario
    from foredraft.cluster.simulation.traffic import make_requests

    try:
        trace, every = read_arrivals(arrivals), read_sweeps(sweeps)
    except FileError as error:
        fail(error)
    named = [
        each for each in every if all(word in each.name.lower() for word in (sweep or "").lower().split())
    ]
    if not named:
        fail(f"--sweep: no sweep is named by {sweep!r}; one is {every[0].name!r}")
    chosen, slo = comparison.median_sweep(named), Slo(ttft_ms=ttft_ms, tpot_ms=tpot_ms, attainment=attainment)
    length, batch = comparison.best_proposal(chosen), chosen.concurrency or batch
    easy, hard = workloads = comparison.extremes(every, length)
    costs = comparison.costs_of(chosen, batch, fixed_share, prefill_speed, _MAX_BATCH)
    (most, _), (least, tight_batch) = (
        comparison.replica_capacity(costs, each, trace, slo) for each in workloads
    )
    scale = replicas * 2 / (1 / most + 1 / least) * trace.seconds[-1] / len(trace.seconds)
    requests = make_requests(trace, scale, workloads, mix_period, seed)
    if not requests:
        fail(f"{arrivals}: it is too short for even one request at this capacity")
    needs = comparison.replicas_needed(requests, (most, least))
    first, peak = (math.ceil(share) for share in (1.2 * max(needs[:2]), 1.5 * max(needs)))
    scenario = Scenario(
        costs, workloads, slo, max(first, 1), peak, gpus, startup, upscale_delay, downscale_delay, noise, seed
    )

    with err.status(f"Simulating {len(requests):,} requests nine times"):
        ours, search = comparison.compare(scenario, requests, tight_batch)
    runs, theirs = {"acceptance_aware": ours, "request_count": search[0]}, search[0]
    assumptions = [
        f"{len(requests):,} requests: the arrivals x{scale:.1f}, each copy within 30 s of its original.",
        f"Costs follow {chosen.name}, at proposal length {length} under both policies, on {gpus} GPU a "
        "replica.",
        f"That sweep ran at concurrency {batch}; {fixed_share:.0%} of its round is fixed, and the rest "
        f"grows with the batch, up to {_MAX_BATCH}.",
        f"Prefill runs at {1 / costs.prefill_token_seconds:,.0f} tokens a second, and stalls decoding. "
        "Nothing is cached.",
        f"The mix goes from the sweeps' highest acceptance at that length ({easy.tokens:.2f} tokens a "
        f"round) to their lowest ({hard.tokens:.2f}) and back every {mix_period:g} s.",
        f"A request attains the SLO with a TTFT within {ttft_ms:g} ms and a mean TPOT within {tpot_ms:g} ms.",
        f"Both start with {scenario.first_replicas} replicas, may have {peak}, and route by expected wait. "
        "A replica is paid "
        f"for through its {startup:g} s start and its drain.",
        f"Serve's delays are {upscale_delay:g} s up and {downscale_delay:g} s down. Its default policy is "
        f"tuned in hindsight to the cheapest run that attains {min(attainment, ours.slo_attainment):.1%}.",
    ]
    result: dict[str, Any] = {
        name: {"gpu_hours": r.gpu_hours, "slo_attainment": r.slo_attainment} for name, r in runs.items()
    }
    result["request_count"]["target_ongoing_requests"] = theirs.target_ongoing_requests
    result["gpu_hours_saved"] = saved = 1 - ours.gpu_hours / theirs.gpu_hours
    table: list[tuple[object, ...]] = [("policy", "GPU-hours", "SLO attainment", "most replicas")]
    table += [
        (name, f"{r.gpu_hours:.2f}", f"{r.slo_attainment:.2%}", max(row[1] for row in r.timeline))
        for name, r in runs.items()
    ]
    verdict = (
        f"{abs(saved):.1%} {'fewer' if saved >= 0 else 'more'} GPU-hours than target_ongoing_requests = "
        f"{theirs.target_ongoing_requests:g}"
    )
    show(result, assumptions, table, verdict, as_json)
    if html:
        _plot(page := start_page("Autoscaling, simulated", assumptions, verdict), runs, search)
        page.save(html)
