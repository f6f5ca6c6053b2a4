"""`foredraft bench`."""

import asyncio
import json
from functools import partial
from itertools import chain, cycle, islice, zip_longest
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Table
from typer import Argument, Option

from foredraft.cli.inputs.prompts import Conversation, built_in_prompts, read_prompts
from foredraft.cli.inputs.tables import FileError
from foredraft.cli.load import Server, ServerError
from foredraft.cli.output.terminal import JsonFlag, err, fail, numbers, out, print_json, printable


def _extra_fields(text: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError):
        fail(f"--extra-body takes a JSON object, not {text!r}")


async def _run(
    server: Server, prompts: list[Conversation], levels: list[int], requests: int | None
) -> list[Any]:
    results = []
    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    async with server:
        await server.ask([{"role": "user", "content": "Count to ten."}], max_tokens=8)  # a warm-up
        with Progress(*columns, console=err, refresh_per_second=2) as progress:
            for level in levels:
                count = requests or max(len(prompts), 2 * level)
                advance = partial(progress.advance, progress.add_task(f"concurrency {level}", total=count))
                results.append(
                    (await server.measure(list(islice(cycle(prompts), count)), level, advance)).summary()
                )
    return results


def _table(report: dict[str, Any]) -> Table:
    def times(spread: dict[str, float] | None) -> str:
        return f"{spread['p50']:,.0f} / {spread['p95']:,.0f}" if spread else "-"

    table = Table(title=printable(report["model"]), box=None, title_justify="left")
    for heading in (
        "concur-\nrency",
        "replies",
        "output\ntokens/s",
        "TTFT ms\np50 / p95",
        "TPOT ms\np50 / p95",
    ):
        table.add_column(heading, justify="right")
    for heading in ("mean accepted\nlength", "accept-\nance"):
        table.add_column(heading, justify="right")
    for row in report["results"]:
        length, rate = row["mean_accepted_length"], row["acceptance_rate"]
        table.add_row(
            *(str(row["concurrency"]), str(row["requests"]), f"{row['output_tokens_per_second']:,.2f}"),
            *(times(row["ttft_ms"]), times(row["tpot_ms"])),
            *("-" if length is None else f"{length:.2f}", "-" if rate is None else f"{rate:.0%}"),
        )
    return table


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
    api_key: Annotated[str | None, Option(envvar="FOREDRAFT_API_KEY")] = None,
    extra_body: Annotated[str, Option(help="More request fields, as a JSON object.")] = "{}",
    timeout: Annotated[
        float, Option(min=0.001, help="Seconds of silence after which a request fails.")
    ] = 600,
    as_json: JsonFlag = False,
) -> None:
    """Measure a server's throughput, latency and acceptance."""
    levels = numbers("--concurrency", concurrency)
    body: dict[str, Any] = {"max_tokens": max_tokens, "temperature": temperature}
    body |= (
        ({"model": model} if model else {})
        | ({"ignore_eos": True} if ignore_eos else {})
        | _extra_fields(extra_body)
    )
    try:
        files = [read_prompts(path) for path in prompts] if prompts else [built_in_prompts()]
        mixed = [prompt for prompt in chain.from_iterable(zip_longest(*files)) if prompt]
        server = Server(url, body, api_key, timeout)
        results = asyncio.run(_run(server, mixed, levels, requests))
    except (FileError, ServerError) as error:
        fail(error)
    report = {"url": server.url, "model": server.body["model"], "max_tokens": max_tokens, "results": results}
    if as_json:
        print_json(report)
    else:
        out.print(_table(report))
    if failed := sum(row["failed"] for row in results):
        causes = sorted({error for row in results for error in row["errors"]})
        err.print(
            printable("\n".join([f"{failed} requests failed, and are not in the figures:", *causes[:5]]))
        )
        raise typer.Exit(1)
