"""`foredraft bench`: measure any OpenAI-compatible server at each of several concurrencies."""

import asyncio
import json
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Table
from typer import Argument, Option

from foredraft.cli.inputs.files import FileError
from foredraft.cli.inputs.prompts import Conversation, built_in_prompts, read_prompts
from foredraft.cli.load import Figures, Latency, ServerError, choose_prompts, interleave, measure
from foredraft.cli.output.terminal import JsonFlag, as_typed, err, fail, numbers, out, print_json, printable
from foredraft.cluster.config.http_options import API_KEY_VARIABLE

if TYPE_CHECKING:
    from foredraft.cli.load.http_sender import HttpSender

_WARM_UP_TOKENS = 8
_MOST_CAUSES_SHOWN = 5
_HEADINGS = (
    "concur-\nrency",
    "replies",
    "output\ntokens/s",
    "TTFT ms\np50 / p95",
    "TPOT ms\np50 / p95",
    "mean accepted\nlength",
    "accept-\nance",
)


def bench(
    url: Annotated[str, Argument(help="Any OpenAI-compatible server.")] = "http://127.0.0.1:8000",
    prompts: Annotated[
        list[Path] | None,
        Option("--prompts", "-p", help="JSON Lines, CSV or text; repeat to mix. Default: 8 built in."),
    ] = None,
    concurrency: Annotated[
        list[str], Option("--concurrency", "-c", help="Requests in flight, such as 1,8.")
    ] = ["1"],  # noqa: B006
    requests: Annotated[
        int | None,
        Option("--requests", "-n", min=1, help="For each level. Default: every prompt, and twice the level."),
    ] = None,
    max_tokens: Annotated[int, Option(min=1)] = 128,
    temperature: Annotated[float, Option(min=0)] = 0,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Always generate --max-tokens.")] = False,
    model: Annotated[str | None, Option(help="Default: the first that the server lists.")] = None,
    api_key: Annotated[str | None, Option(envvar=API_KEY_VARIABLE)] = None,
    extra_body: Annotated[str, Option(help="More request fields, as a JSON object.")] = "{}",
    timeout: Annotated[
        float, Option(min=0.001, help="Seconds of silence after which a request fails.")
    ] = 600,
    as_json: JsonFlag = False,
) -> None:
    """Measure a server's throughput, latency and acceptance."""
    from foredraft.cli.load.http_sender import HttpSender

    concurrencies = numbers("--concurrency", concurrency)
    fields: dict[str, object] = {"max_tokens": max_tokens, "temperature": temperature}
    if model:
        fields["model"] = as_typed(model)
    if ignore_eos:
        fields["ignore_eos"] = True
    fields |= _parse_extra_body(as_typed(extra_body))

    try:
        continues = bool(fields.get("continue_final_message"))
        workloads = [read_prompts(path, keep_replies=continues) for path in prompts or ()] or [
            built_in_prompts()
        ]
        sender = HttpSender(url, fields, api_key=api_key, timeout=timeout)
        results = asyncio.run(_measure_each(sender, interleave(workloads), concurrencies, requests))
    except (FileError, ServerError) as error:
        fail(error)

    if as_json:
        rows = [asdict(figures) for figures in results]
        print_json({"url": sender.url, "model": sender.model, "max_tokens": max_tokens, "results": rows})
    else:
        out.print(_table(printable(sender.model), results))
    _exit_if_any_failed(results)


def _parse_extra_body(text: str) -> dict[str, object]:
    try:
        fields = json.loads(text)
    except ValueError:
        fields = None
    if not isinstance(fields, dict):
        fail(f"--extra-body takes a JSON object, not {text!r}")
    return fields


async def _measure_each(
    sender: "HttpSender", prompts: list[Conversation], concurrencies: list[int], requests: int | None
) -> list[Figures]:
    """Warm the server up, and then measure it at each concurrency, with a progress bar for each."""
    results = []
    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    async with sender:
        await sender.warm_up(_WARM_UP_TOKENS)
        with Progress(*columns, console=err, refresh_per_second=2) as progress:
            for concurrency in concurrencies:
                chosen = choose_prompts(prompts, concurrency, requests)
                bar = progress.add_task(f"concurrency {concurrency}", total=len(chosen))
                advance_bar = partial(progress.advance, bar)
                measurement = await measure(sender, chosen, concurrency, on_reply=advance_bar)
                results.append(measurement.summary())
    return results


def _table(title: str, results: list[Figures]) -> Table:
    table = Table(title=title, box=None, title_justify="left")
    for heading in _HEADINGS:
        table.add_column(heading, justify="right")
    for figures in results:
        table.add_row(
            str(figures.concurrency),
            str(figures.requests),
            f"{figures.output_tokens_per_second:,.2f}",
            _percentiles(figures.ttft_ms),
            _percentiles(figures.tpot_ms),
            "-" if figures.mean_accepted_length is None else f"{figures.mean_accepted_length:.2f}",
            "-" if figures.acceptance_rate is None else f"{figures.acceptance_rate:.0%}",
        )
    return table


def _percentiles(latency: Latency | None) -> str:
    return "-" if latency is None else f"{latency.p50:,.0f} / {latency.p95:,.0f}"


def _exit_if_any_failed(results: list[Figures]) -> None:
    """If requests failed, say how many and why, and exit with 1."""
    failed = sum(figures.failed for figures in results)
    if not failed:
        return
    causes = sorted({error for figures in results for error in figures.errors})
    err.print(f"{failed} requests failed, and are not in the figures:")
    for cause in causes[:_MOST_CAUSES_SHOWN]:
        err.print(printable(cause))
    raise typer.Exit(1)
