"""`foredraft trace`: a summary of many requests, one trace round by round, or requests as they end."""

import contextlib
from pathlib import Path
from typing import Annotated

import msgspec
from typer import Argument, Option

from foredraft.cli.output.terminal import JsonFlag, as_typed, err, fail, print_json, printable
from foredraft.cli.trace import page, text
from foredraft.cli.trace.following import follow_requests
from foredraft.cli.trace.options import as_trace_id, read_search
from foredraft.cli.trace.sources import ClusterSource, FileSource, Source
from foredraft.cluster.config.http_options import API_KEY_VARIABLE
from foredraft.errors import ForedraftError
from foredraft.telemetry.analysis.passages import passages
from foredraft.telemetry.analysis.search import Search
from foredraft.telemetry.analysis.summary import Summary, summarise_requests
from foredraft.telemetry.analysis.timeline import Timeline, timelines

_DEFAULT_PATH = Path("traces")


def trace(
    path: Annotated[
        Path | None, Argument(help="A trace file, or a folder of them. Default: traces.", show_default=False)
    ] = None,
    trace_id: Annotated[
        str | None, Option("--id", help="A reply's x-trace-id or its `id`, or the beginning of either.")
    ] = None,
    slowest: Annotated[int, Option(min=1, help="How many requests to list.")] = 10,
    html: Annotated[
        Path | None, Option("--html", help="Also write a page with a waterfall and a heatmap.")
    ] = None,
    as_json: JsonFlag = False,
    address: Annotated[
        str | None,
        Option(help="An application's URL. Reads the traces on all of its nodes, in place of files."),
    ] = None,
    api_key: Annotated[str | None, Option(envvar=API_KEY_VARIABLE, help="For --address.")] = None,
    since: Annotated[
        str | None, Option(help="Only requests that ended in the last 10m or 2h, or since 2027-01-04T09:30.")
    ] = None,
    tag: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="Only requests with this tag. It may be repeated.")
    ] = None,
    by: Annotated[
        str | None,
        Option(metavar="KEY", help="Compare by `model`, `replica`, `method`, `drafter_version`, or a tag."),
    ] = None,
    follow: Annotated[bool, Option("--follow", "-f", help="Show each request as it ends.")] = False,
) -> None:
    """Show where requests spent their time and what was accepted, or one request round by round."""
    _refuse_together("a path", path, {"--address": address})
    _refuse_together("--id", trace_id, {"--by": by, "--tag": tag or None})
    _refuse_together("--follow", follow or None, {"--id": trace_id, "--by": by, "--html": html})
    search = read_search(since, tag or [])
    try:
        source = FileSource(path or _DEFAULT_PATH) if address is None else ClusterSource(address, api_key)
        if follow:
            with contextlib.suppress(KeyboardInterrupt):
                follow_requests(source, search, as_json)
        elif trace_id is not None:
            _show_one_trace(source, as_typed(trace_id).strip(), search, html=html, as_json=as_json)
        else:
            key = None if by is None else as_typed(by).strip()
            _show_summary(source, search, slowest, key, html=html, as_json=as_json)
    except ForedraftError as error:
        fail(f"cannot read the cluster's traces: {error}")


def _refuse_together(name: str, value: object, others: dict[str, object]) -> None:
    for other, other_value in others.items():
        if value is not None and other_value is not None:
            fail(f"{name} and {other} cannot be used together; leave one out")


def _show_summary(
    source: Source, search: Search, slowest: int, by: str | None, *, html: Path | None, as_json: bool
) -> None:
    summary = summarise_requests(source.requests(search), slowest, by)
    if by is not None and [group["value"] for group in summary["groups"]] == [None]:
        source.notes[f"No request has a tag {by!r}. --by also takes model, replica and method."] = None
    if by is not None and summary["short_of_tags"]:
        source.notes[f"{summary['short_of_tags']:,} requests had tags that their spans did not keep."] = None
    _print_notes(source)
    if not summary["slowest"]:
        what = "Foredraft spans" if search == Search() else "request that --since and --tag let through"
        fail(f"{source} holds no {what}")

    if as_json:
        print_json({**summary, "notes": list(source.notes)})
    else:
        text.print_summary(summary)
    if html:
        page.summary_page(summary, _slowest_request(source, search, summary), list(source.notes)).save(html)


def _slowest_request(source: Source, search: Search, summary: Summary) -> Timeline | None:
    """Read again for the spans of the slowest request, because a summary keeps no rounds."""
    slowest = summary["slowest"][0]
    in_its_trace = timelines(source.spans(slowest["trace_id"].lower(), search))
    return next((request for request in in_its_trace if request["seconds"] == slowest["seconds"]), None)


def _show_one_trace(source: Source, given: str, search: Search, *, html: Path | None, as_json: bool) -> None:
    trace_id = as_trace_id(given)
    response_id = ""
    if trace_id is None:
        trace_id, response_id = _find_response(source, given, search)
    batches = source.spans(trace_id, search)
    requests = timelines(batches)
    gateways = passages(batches)
    if response_id:  # a caller's trace may hold other requests too
        requests = [request for request in requests if request["response_id"] == response_id]
        span_ids = {request["span_id"] for request in requests}
        gateways = [
            each
            for each in gateways
            if each["parent_id"] in span_ids or each["attributes"].get("gen_ai.response.id") == response_id
        ]
    _print_notes(source)
    found = sorted({each["trace_id"] for each in requests} | {each["trace_id"] for each in gateways})
    if not found:
        fail(f"{source} holds no request of trace {trace_id}")
    if len(found) > 1:
        fail(f"--id {given} begins {len(found)} traces, such as {found[0]} and {found[1]}; give more digits")

    if as_json:
        print_json({"requests": requests, "gateways": gateways, "notes": list(source.notes)})
    else:
        text.print_trace(requests, gateways)
    if html:
        page.trace_page(requests, gateways).save(html)


def _find_response(source: Source, given: str, search: Search) -> tuple[str, str]:
    """Return the trace id and the whole response id of the one reply whose id is this, or begins so."""
    requests = list(source.requests(msgspec.structs.replace(search, response_id=given))) if given else []
    exact = [request for request in requests if request.response_id == given]
    found = sorted({(request.trace_id.lower(), request.response_id) for request in exact or requests})
    if not found:
        _print_notes(source)
        fail(f"{source} holds no reply with the id {given!r}; a trace id has 4 to 32 hexadecimal digits")
    if len(found) > 1:
        (first, _), (second, _), *_ = found
        fail(
            f"--id {given} fits {len(found)} replies, such as those of traces {first} and {second}; name one"
        )
    return found[0]


def _print_notes(source: Source) -> None:
    for note in source.notes:
        err.print(printable(note), soft_wrap=True)
