"""`foredraft trace --follow`: a line for each request as it ends."""

import json
import time
from collections import OrderedDict
from collections.abc import Iterator

import msgspec

from foredraft.cli.output.terminal import err, out, printable
from foredraft.cli.trace import text
from foredraft.cli.trace.sources import Source
from foredraft.errors import ForedraftError
from foredraft.telemetry.analysis.requests import RequestRecord
from foredraft.telemetry.analysis.search import Search
from foredraft.telemetry.analysis.summary import summarise_request

_POLL_SECONDS = 1
_REMEMBERED_REQUESTS = 200_000  # so that none is shown twice, as when nodes share a disk


def follow_requests(source: Source, search: Search, as_json: bool) -> None:
    """Show requests until interrupted: those that end from now on, unless the search says since when."""
    if not search.since and search.last_seconds is None:
        search = msgspec.structs.replace(search, last_seconds=0)
    seen: OrderedDict[str, None] = OrderedDict()
    for requests in _poll(source, search):
        for request in sorted(requests, key=lambda each: each.end_ns):
            if request.span_id in seen:
                continue
            seen[request.span_id] = None
            if len(seen) > _REMEMBERED_REQUESTS:
                seen.popitem(last=False)
            summary = summarise_request(request)
            if as_json:
                print(json.dumps(summary), flush=True)
            else:
                out.print(text.ended_request(summary), soft_wrap=True)


def _poll(source: Source, search: Search) -> Iterator[list[RequestRecord]]:
    """Yield what is new, for ever. Only the first look may fail, since a cluster changes meanwhile."""
    requests = list(source.more_requests(search))
    err.print(printable(f"Following {source}. Press Ctrl-C to stop."), soft_wrap=True)
    told: set[str] = set()
    while True:
        for note in source.notes:
            if note not in told:
                err.print(printable(note), soft_wrap=True)
        told = set(source.notes)  # so a problem is told of again only if it has gone away in between
        source.notes.clear()
        yield requests
        time.sleep(_POLL_SECONDS)
        try:
            requests = list(source.more_requests(search))
        except ForedraftError as error:
            requests = []
            source.notes[f"Trying again, since {error}"] = None
