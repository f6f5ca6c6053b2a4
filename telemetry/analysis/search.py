"""A search of trace files, and what it finds. `POST /foredraft/traces` carries both as JSON."""

import heapq
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from foredraft.telemetry.analysis.reading import TraceFiles, is_packed
from foredraft.telemetry.analysis.requests import RequestRecord, read_requests
from foredraft.telemetry.analysis.stored import Batch
from foredraft.telemetry.export.directory import own_files

_MOST_SPANS = 200_000  # that a node gives for a trace id, of which a few digits may match many
_TEXT_ATTRIBUTES = {
    f"foredraft.{name}"
    for name in ("prompts", "outputs", "accepted_tokens", "rejected_tokens", "target_tokens")
}

# How far each file has been read, by path.
Offsets = dict[str, Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]]
_Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e11)]


class Search(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Which requests are wanted. With `trace_id`, the spans of that trace are wanted in their place."""

    since: _Seconds = 0  # the earliest end, in seconds since the Unix epoch
    last_seconds: _Seconds | None = None  # in place of that: so long ago, by the clock of whoever searches
    tags: dict[str, str] = {}
    response_id: str = ""  # or its beginning
    trace_id: Annotated[str, msgspec.Meta(pattern="^([0-9a-f]{4,32})?$")] = ""  # or its beginning
    # To follow requests as they end: nothing at first, and then the `offsets` that each node last gave.
    offsets_by_node: dict[str, Offsets] | None = None

    def as_of(self, now: float) -> "Search":
        """Return the search with `last_seconds` turned into `since`."""
        if self.last_seconds is None:
            return self
        return msgspec.structs.replace(self, since=max(now - self.last_seconds, 0), last_seconds=None)

    def matches(self, request: RequestRecord) -> bool:
        return (
            request.end_ns >= self.since * 1e9
            and request.response_id.startswith(self.response_id)
            and self.tags.items() <= request.tags.items()
        )


class Findings(msgspec.Struct, omit_defaults=True):
    """What one node has found."""

    node: str
    since: float = 0  # as it was searched for
    requests: list[RequestRecord] = []
    cut_at_ns: int = 0  # if there were too many, those that ended before this time are left out
    spans: list[Batch] = []
    offsets: Offsets = {}
    notes: list[str] = []
    failure: str = ""  # why it could not be searched


class SearchScope(NamedTuple):
    """What a search may read on each node, and give."""

    directories: Collection[Path]
    applications: Collection[str]
    most_requests: int
    shows_text: bool  # that was captured


def find_requests(files: TraceFiles, search: Search) -> Iterator[RequestRecord]:
    """Yield the requests in some files that a search matches."""
    files.skip_written_before(search.since)
    return filter(search.matches, read_requests(files.spans()))


def read_on(files: TraceFiles, offsets: Offsets | None) -> None:
    """Have files read on from these offsets, or with None from their start, and keep offsets of their own."""
    if offsets is not None:  # what has been packed since then had been read
        files.paths = [path for path in files.paths if not is_packed(path)]
    listed = {str(path) for path in files.paths}
    files.offsets = {path: offset for path, offset in (offsets or {}).items() if path in listed}


def search_node(node: str, scope: SearchScope, search: Search) -> bytes:
    """Return a line of JSON with the `Findings` in the files that Foredraft has written on this machine."""
    files = TraceFiles([file.path for directory in scope.directories for file in own_files(directory)])
    files.applications = scope.applications
    findings = Findings(node, search.since)
    if search.trace_id:
        files.skip_written_before(search.since)
        _find_spans(files, search.trace_id, findings)
        if not scope.shows_text:
            _remove_text(findings)
    else:
        if search.offsets_by_node is not None:
            read_on(files, search.offsets_by_node.get(node))
        latest = heapq.nlargest(
            scope.most_requests + 1, find_requests(files, search), key=lambda each: each.end_ns
        )
        if len(latest) > scope.most_requests:
            findings.cut_at_ns = latest.pop().end_ns + 1
        findings.requests = latest
        findings.offsets = files.offsets or {}
    findings.notes += files.notes
    return encode_findings(findings)


def encode_findings(findings: Findings) -> bytes:
    return msgspec.json.encode(findings) + b"\n"


def _find_spans(files: TraceFiles, trace_id: str, findings: Findings) -> None:
    count = 0
    for replica, spans in files.spans(trace_id):
        count += len(spans)
        if count > _MOST_SPANS:
            findings.notes.append(f"only the first {_MOST_SPANS:,} spans of trace {trace_id} were read")
            return
        if spans:
            findings.spans.append((replica, spans))


def _remove_text(findings: Findings) -> None:
    has_text = False
    for _, spans in findings.spans:
        for span in spans:
            kept = [attribute for attribute in span.attributes if attribute.key not in _TEXT_ATTRIBUTES]
            has_text = has_text or len(kept) < len(span.attributes)
            span.attributes = kept
    if has_text:
        findings.notes.append("the captured text is left out, since the application has no API key")
