"""`foredraft trace`: a summary of all the requests in some trace files, or one trace round by round."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from foredraft.cli.output.terminal import JsonFlag, err, fail, print_json, printable
from foredraft.cli.trace import page, text
from foredraft.telemetry.analysis.reading import TraceFiles
from foredraft.telemetry.analysis.summary import Summary, summarise
from foredraft.telemetry.analysis.timeline import Timeline, timelines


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
    if trace_id is None:
        _show_summary(path, slowest, html=html, as_json=as_json)
    else:
        _show_one_trace(path, _parse_trace_id(trace_id), html=html, as_json=as_json)


def _show_summary(path: Path, slowest: int, *, html: Path | None, as_json: bool) -> None:
    files = TraceFiles(path)
    summary = summarise(files.spans(), slowest)
    _print_notes(files)
    if not summary["replicas"]:
        fail(f"{path} holds no Foredraft spans")

    if as_json:
        print_json({**summary, "notes": list(files.notes)})
    else:
        text.print_summary(summary)
    if html:
        page.summary_page(summary, _slowest_trace(files, summary)).save(html)


def _slowest_trace(files: TraceFiles, summary: Summary) -> list[Timeline]:
    """Read the files again for the trace of the slowest request, because a summary keeps no rounds."""
    if not summary["slowest"]:
        return []
    trace_id = summary["slowest"][0]["trace_id"].lower()
    return timelines(files.spans(trace_id))


def _show_one_trace(path: Path, trace_id: str, *, html: Path | None, as_json: bool) -> None:
    files = TraceFiles(path)
    requests = timelines(files.spans(trace_id))
    _print_notes(files)
    if not requests:
        fail(f"{path} holds no request of trace {trace_id}")
    found = sorted({request["trace_id"] for request in requests})
    if len(found) > 1:
        fail(
            f"--id {trace_id} begins {len(found)} traces, such as {found[0]} and {found[1]}; give more digits"
        )

    if as_json:
        print_json({"requests": requests, "notes": list(files.notes)})
    else:
        for request in requests:
            text.print_request(request)
    if html:
        page.trace_page(requests).save(html)


def _parse_trace_id(given: str) -> str:
    trace_id = given.strip().lower()
    if not re.fullmatch("[0-9a-f]{4,32}", trace_id):
        fail(f"--id takes 4 to 32 hexadecimal digits, not {trace_id!r}")
    return trace_id


def _print_notes(files: TraceFiles) -> None:
    for note in files.notes:
        err.print(printable(note), soft_wrap=True)
