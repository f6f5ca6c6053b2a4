"""`foredraft size`: how many GPUs a config needs for some traffic, of which kind, and in which placement.

`sources` gathers what is known of the model's speed, `answer` replays the traffic on each way of serving, and
`report` and `page` present the result.
"""

import math
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from foredraft.cli.inputs.arrivals import HoursOption, StartOption, read_arrivals
from foredraft.cli.inputs.configs import AppOption, ConfigArgument, read_config
from foredraft.cli.inputs.files import FileError
from foredraft.cli.output.terminal import JsonFlag, err, fail
from foredraft.cli.simulate.report import HtmlOption
from foredraft.cluster.config import Config
from foredraft.cluster.config.http_options import API_KEY_VARIABLE
from foredraft.cluster.errors import DeployError, suggest
from foredraft.cluster.placement.hardware import NAMED
from foredraft.errors import ForedraftError

if TYPE_CHECKING:
    from foredraft.cli.size.sources import Way
    from foredraft.cluster.simulation.sizing import SteadyRate

_PROMPT_TOKENS = 1000
_OUTPUT_TOKENS = 300
_MOST_TOKENS = 1_000_000
_RATES = (1e-6, 1e7)


def size(
    config: ConfigArgument,
    rate: Annotated[float | None, Option(help="Requests a second, which come at random.")] = None,
    prompt_tokens: Annotated[
        int | None, Option(min=1, max=_MOST_TOKENS, help=f"The mean, with --rate. Default: {_PROMPT_TOKENS}.")
    ] = None,
    output_tokens: Annotated[
        int | None, Option(min=1, max=_MOST_TOKENS, help=f"The mean, with --rate. Default: {_OUTPUT_TOKENS}.")
    ] = None,
    arrivals: Annotated[Path | None, Option(help="A trace of requests, which is replayed as it is.")] = None,
    start: StartOption = 0,
    hours: HoursOption = None,
    sweeps: Annotated[
        list[Path] | None, Option(help="Costs from `foredraft sweep`: its folder or its CSV. Repeatable.")
    ] = None,
    status: Annotated[
        list[Path] | None, Option(help="Costs from what `foredraft status --json` printed. Repeatable.")
    ] = None,
    address: Annotated[
        str | None, Option(help="Costs from a running application: auto, a Ray address or a URL.")
    ] = None,
    api_key: Annotated[str | None, Option(envvar=API_KEY_VARIABLE, help="For a URL.")] = None,
    like: Annotated[str | None, Option(help="Use this model's costs, as for a fine-tune of it.")] = None,
    prefill_rate: Annotated[
        float | None, Option(min=0.001, help="Prompt tokens a second, where the costs do not say.")
    ] = None,
    price: Annotated[
        list[str] | None, Option(help="Of one GPU for an hour, as 2.5 or mi300x=2.5. Repeatable.")
    ] = None,
    app: AppOption = None,
    html: HtmlOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Say how many GPUs a config needs to keep its SLO, for a rate of requests or a trace of them."""
    from foredraft.cli.size.answer import SizeQuestion, recommend, relevant, size_each
    from foredraft.cli.size.page import build_page
    from foredraft.cli.size.report import SizeReport

    if (rate is None) == (arrivals is None):
        fail("give either --rate, in requests a second, or --arrivals, a trace of requests")
    if arrivals is not None and (prompt_tokens or output_tokens):
        fail("--prompt-tokens and --output-tokens go with --rate; a trace has its own")
    if arrivals is None and (start or hours is not None):
        fail("--start and --hours go with --arrivals")
    prices = _parse_prices(price or [])
    try:
        parsed = read_config(config, app)
        ways = _gather_ways(parsed, like, sweeps or [], status or [], address, app, api_key)
        if prefill_rate is not None:
            ways = [_with_prefill_rate(way, prefill_rate) for way in ways]
        traffic = (
            read_arrivals(arrivals, start, hours) if arrivals else _steady(rate, prompt_tokens, output_tokens)
        )
        question = SizeQuestion(parsed, traffic, prices)
        with err.status("Replaying the requests"):
            sized = size_each(question, relevant(ways, parsed))
    except (DeployError, FileError) as error:
        fail(error)

    report = SizeReport(question, sized, best=recommend(sized, parsed))
    report.show(as_json)
    if html:
        build_page(report).save(html)
    if report.best is None:
        fail("no way of serving this checkpoint meets the SLO; loosen `slo`, or measure other ways")


def _steady(rate: float | None, prompt_tokens: int | None, output_tokens: int | None) -> "SteadyRate":
    from foredraft.cluster.simulation.sizing import SteadyRate

    least, most = _RATES
    if rate is None or not least <= rate <= most:
        fail(f"--rate takes requests a second, from {least:f} to {most:,.0f}, not {rate}")
    return SteadyRate(rate, prompt_tokens or _PROMPT_TOKENS, output_tokens or _OUTPUT_TOKENS)


def _parse_prices(given: list[str]) -> dict[str, float]:
    """Return the prices by hardware, with an empty name for one that holds for any."""
    prices = {}
    for entry in given:
        hardware, _, text = entry.lower().replace(" ", "").rpartition("=")
        if hardware and hardware not in NAMED:
            fail(f"--price: unknown hardware {hardware!r}; {suggest(hardware, NAMED)}")
        try:
            prices[hardware] = float(text.removeprefix("$"))
        except ValueError:
            prices[hardware] = math.nan
        if not 0 < prices[hardware] < math.inf:
            fail(f"--price takes what one GPU costs for an hour, as in 2.5 or mi300x=2.5, not {entry!r}")
    return prices


def _gather_ways(
    config: Config,
    like: str | None,
    sweeps: list[Path],
    statuses: list[Path],
    address: str | None,
    app: str | None,
    api_key: str | None,
) -> "list[Way]":
    """Return the ways that the user has measured, or the published ones if there are none."""
    from foredraft.cli.inputs.measurements import read_sweeps
    from foredraft.cli.inputs.status import parse_status, read_status
    from foredraft.cli.size import sources
    from foredraft.cli.status import fetch_status

    model = like or config.model
    ways = []
    if sweeps:
        files = [path / "sweeps.csv" if path.is_dir() else path for path in sweeps]
        swept = [sweep for file in files for sweep in read_sweeps(file)]
        ways += sources.from_sweeps(swept, model, config, " and ".join(map(str, files)))
    for path in statuses:
        ways += sources.from_status(read_status(path, app), config, str(path))
    if address is not None:
        try:
            live = parse_status(fetch_status(address, app, api_key), app)
        except (ForedraftError, FileError) as error:
            raise FileError(f"no costs from {address}: {error}") from None
        ways += sources.from_status(live, config, "the live status")

    ways = ways or sources.from_published(model, config)
    if all(way.is_other_checkpoint for way in ways):
        raise FileError(
            f"nothing is known of how fast {model} runs. Measure it with `foredraft sweep` and pass "
            "--sweeps, or pass --status or --address of a running one. If it has the shape of a model with "
            f"published figures, name that with --like: {', '.join(sources.published_models())}"
        )
    # Several statuses, or a status and a sweep, may each have timed one way. It is sized for the slowest.
    merged: dict[tuple[str, int, str, str], Way] = {}
    for way in ways:
        key = (way.hardware, way.gpus, way.placement, way.method)
        if key in merged:
            earlier = merged[key]
            workloads = earlier.workloads + way.workloads
            merged[key] = replace(earlier, workloads=workloads, source=f"{earlier.source} and {way.source}")
        else:
            merged[key] = way
    return list(merged.values())


def _with_prefill_rate(way: "Way", tokens_per_second: float) -> "Way":
    workloads = [
        replace(each, prefill_token_seconds=1 / tokens_per_second, is_prefill_assumed=False)
        if each.is_prefill_assumed
        else each
        for each in way.workloads
    ]
    return replace(way, workloads=workloads)
