"""`foredraft trace`."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from foredraft.cli.output.terminal import JsonFlag, err, fail, print_json, printable
from foredraft.cli.trace import page, text
from foredraft.telemetry.analysis.reading import TraceFiles
from foredraft.telemetry.analysis.summary import summarise
from foredraft.telemetry.analysis.timeline import timelines


def trace(
    path: Annotated[Path, Argument(help="A trace file, or a folder of them.")] = Path("traces"),
    trace_id: Annotated[str | None, Option("--id", help="A reply's x-trace-id, or its first digits.")] = None,
    slowest: Annotated[int, Option(min=1, help="How many requests to list.")] = 10,
    html: Annotated[
        Path | None, Option("--html", help="Also write a page with a waterfall and a heatmap.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show where requests spent their time and what was accepted, or one request round by round."""
    if trace_id is not None and not re.fullmatch("[0-9a-f]{4,32}", trace_id := trace_id.strip().lower()):
        fail(f"--id takes 4 to 32 hexadecimal digits, not {trace_id!r}")
    files, summary = TraceFiles(path), None
    if trace_id is None:
        summary = summarise(files.spans(), slowest)
        trace_id = summary["slowest"][0]["trace_id"].lower() if html and summary["slowest"] else None
    requests = timelines(files.spans(trace_id)) if trace_id else []
    for note in files.notes:
        err.print(printable(note), soft_wrap=True)
    if not (summary["replicas"] if summary else requests):
        fail(f"{path} holds no {'Foredraft spans' if summary else f'request of trace {trace_id}'}")
    if len(ids := sorted({request["trace_id"] for request in requests})) > 1:
        fail(f"--id {trace_id} begins {len(ids)} traces, such as {ids[0]} and {ids[1]}; give more digits")
    if as_json:
        print_json((summary or {"requests": requests}) | {"notes": list(files.notes)})
    elif summary:
        text.print_summary(summary)
    else:
        for request in requests:
            text.print_request(request)
    if html:
        page.build(summary, requests).save(html)
