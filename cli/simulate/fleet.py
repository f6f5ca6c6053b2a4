"""`foredraft simulate fleet`: what the scaling policy costs, beside Serve's default and a fixed fleet.

This file holds the command's options. `fleet_setup` builds the scenario from them, and `fleet_report` puts
the result into words and plots.
"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from foredraft.cli.inputs.arrivals import HoursOption, StartOption
from foredraft.cli.inputs.files import FileError
from foredraft.cli.output.terminal import JsonFlag, err, fail
from foredraft.cli.simulate.report import HtmlOption, NoiseOption, SeedOption, SweepWordsOption
from foredraft.cluster.config import Limits, Slo, TargetPool
from foredraft.cluster.simulation.scenarios import SCENARIOS

# The options default to what a deployment does.
_SLO = Slo()
_POOL = TargetPool()
_LIMITS = Limits()


def fleet(
    arrivals: Annotated[
        Path | None, Argument(help="A trace of request times, prompt tokens and output tokens.")
    ] = None,
    sweeps: Annotated[
        Path | None, Option(help="A CSV of sweeps, for round costs and acceptance. Default: published ones.")
    ] = None,
    sweep: SweepWordsOption = None,
    replicas: Annotated[
        int | None, Option(min=1, max=500, help="Scale the arrivals to need about this many. Default: 16.")
    ] = None,
    gpus: Annotated[int, Option(min=1, help="Of one replica.")] = 1,
    ttft_ms: Annotated[float, Option(min=1)] = _SLO.ttft_ms,
    tpot_ms: Annotated[float, Option(min=0.1)] = _SLO.tpot_ms,
    attainment: Annotated[float, Option(min=0.5, max=0.9999)] = _SLO.attainment,
    startup: Annotated[
        float | None, Option(min=0, help="Seconds until a new replica serves. Default: 120.")
    ] = None,
    upscale_delay: Annotated[float, Option(min=0, help="Seconds.")] = _POOL.upscale_delay_s,
    downscale_delay: Annotated[float, Option(min=0, help="Seconds.")] = _POOL.downscale_delay_s,
    mix_period: Annotated[
        float | None, Option(min=1, help="Seconds from easy traffic to hard and back. Default: 1800.")
    ] = None,
    batch: Annotated[int, Option(min=1, help="The sweep's concurrency, where the file does not say.")] = 16,
    fixed_share: Annotated[
        float, Option(min=0, max=1, help="Of that round's time, whatever the batch.")
    ] = 0.7,
    prefill_speed: Annotated[float, Option(min=0.01, help="Over the sweep's plain throughput.")] = 10,
    noise: NoiseOption = 0.05,
    seed: SeedOption = 0,
    html: HtmlOption = None,
    as_json: JsonFlag = False,
    scenario: Annotated[
        str | None,
        Option(
            help=f"Synthetic arrivals in place of a trace, with their own defaults: {', '.join(SCENARIOS)}."
        ),
    ] = None,
    start: StartOption = 0,
    hours: HoursOption = None,
    min_replicas: Annotated[int, Option(min=0)] = _POOL.min_replicas,
    max_replicas: Annotated[
        int | None, Option(min=1, max=2000, help="Default: 1.5 times what the busiest three minutes need.")
    ] = None,
    max_hold: Annotated[float | None, Option(min=0, help="`target.max_hold_s`.")] = _POOL.max_hold_s,
    max_queued: Annotated[
        int, Option(min=0, help="`limits.max_queued_requests`.")
    ] = _LIMITS.max_queued_requests,
) -> None:
    """Autoscale a fleet with Foredraft's policy, against Serve's default and a fixed fleet at their best."""
    from foredraft.cli.simulate.fleet_report import build_page, build_report
    from foredraft.cli.simulate.fleet_setup import FleetOptions, set_up
    from foredraft.cluster.simulation.rivals import compare_policies

    options = FleetOptions(
        arrivals=arrivals,
        sweeps=sweeps,
        sweep_words=sweep,
        replicas=replicas,
        gpus=gpus,
        slo=Slo(ttft_ms=ttft_ms, tpot_ms=tpot_ms, attainment=attainment),
        startup_seconds=startup,
        upscale_delay=upscale_delay,
        downscale_delay=downscale_delay,
        mix_period=mix_period,
        default_batch=batch,
        fixed_share=fixed_share,
        prefill_speed=prefill_speed,
        noise=noise,
        seed=seed,
        scenario=scenario,
        start_hours=start,
        hours=hours,
        min_replicas=min_replicas,
        max_replicas=max_replicas,
        max_hold=max_hold,
        max_queued=max_queued,
    )
    try:
        setup = set_up(options)
    except FileError as error:
        fail(error)

    with err.status(f"Simulating {len(setup.requests):,} requests about a dozen times"):
        outcome = compare_policies(setup.scenario, setup.requests, setup.full_batch)

    report = build_report(options, setup, outcome)
    report.show(as_json)
    if html:
        build_page(report, outcome).save(html)
