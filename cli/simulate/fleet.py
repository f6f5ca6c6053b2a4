"""`foredraft simulate fleet`: what autoscaling costs under Foredraft's policy, and under Serve's default.

This file holds the command's options. `fleet_setup` builds the scenario from them, and `fleet_report` puts
the result into words and plots.
"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from foredraft.cli.inputs.files import FileError
from foredraft.cli.output.terminal import JsonFlag, err, fail
from foredraft.cli.simulate.report import HtmlOption, NoiseOption, SeedOption
from foredraft.cluster.config import Slo, TargetPool

# The options default to what a deployment does.
_SLO = Slo()
_POOL = TargetPool()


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
    from foredraft.cli.simulate.fleet_report import FleetComparison, build_page, build_report
    from foredraft.cli.simulate.fleet_setup import FleetOptions, set_up
    from foredraft.cluster.simulation.comparison import compare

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
    )
    try:
        setup = set_up(options)
    except FileError as error:
        fail(error)

    with err.status(f"Simulating {len(setup.requests):,} requests nine times"):
        acceptance_aware, search = compare(setup.scenario, setup.requests, setup.full_batch)
    outcome = FleetComparison(acceptance_aware, search)

    report = build_report(options, setup, outcome)
    report.show(as_json)
    if html:
        build_page(report, outcome).save(html)
