"""Where `foredraft trace` gets its requests and spans: from files here, or from every node of a cluster."""

import asyncio
import time
from collections.abc import Iterable, Iterator
from contextlib import aclosing
from datetime import UTC, datetime
from pathlib import Path
from typing import Protocol

import msgspec

from foredraft.cli.output.terminal import fail
from foredraft.deployments.messages import Head
from foredraft.deployments.routes import TRACES
from foredraft.errors import ForedraftError
from foredraft.telemetry.analysis.reading import TraceFiles
from foredraft.telemetry.analysis.requests import RequestRecord
from foredraft.telemetry.analysis.search import Findings, Offsets, Search, find_requests, read_on
from foredraft.telemetry.analysis.stored import Batch

_TIMEOUT_SECONDS = 300  # longer than a gateway waits for a node
_NODE_ID_DIGITS = 8


class Source(Protocol):
    """Some traces. Its `str` names it in a message, and its methods may raise `ForedraftError`."""

    notes: dict[str, None]  # an ordered set, of what could not be read

    def requests(self, search: Search) -> Iterable[RequestRecord]:
        """Return the requests that a search matches, each once."""

    def more_requests(self, search: Search) -> Iterable[RequestRecord]:
        """Return those of them that have been written since this was last called, with the same search."""

    def spans(self, trace_id: str, search: Search) -> list[Batch]:
        """Return the spans of the traces whose ids begin so. Of the search, only the time counts."""


class FileSource:
    """A trace file, or a folder of them."""

    def __init__(self, path: Path) -> None:
        self.notes: dict[str, None] = {}
        self._path = path
        self._opened_at = time.time()
        self._offsets: Offsets | None = None

    def __str__(self) -> str:
        return str(self._path)

    def requests(self, search: Search) -> Iterator[RequestRecord]:
        return _distinct(find_requests(self._files(), search.as_of(self._opened_at)))

    def more_requests(self, search: Search) -> list[RequestRecord]:
        files = self._files()
        read_on(files, self._offsets)
        self._offsets = files.offsets
        return list(find_requests(files, search.as_of(self._opened_at)))

    def spans(self, trace_id: str, search: Search) -> list[Batch]:
        files = self._files()
        files.skip_written_before(search.as_of(self._opened_at).since)
        return list(files.spans(trace_id))

    def _files(self) -> TraceFiles:
        files = TraceFiles(self._path)
        files.notes = self.notes
        return files


class ClusterSource:
    """The trace files on all the nodes of a running application, which its gateway searches."""

    def __init__(self, address: str, api_key: str | None) -> None:
        from foredraft.transports.http import HttpTransport

        if not address.lower().startswith(("http://", "https://")):
            fail(f"--address takes the application's URL, such as http://127.0.0.1:8000, not {address!r}")
        self.notes: dict[str, None] = {}
        self._transport = HttpTransport(address, api_key)
        self._since: float | None = None  # of what is being followed, by the cluster's clock
        self._offsets_by_node: dict[str, Offsets] = {}

    def __str__(self) -> str:
        return str(self._transport.shown_url)

    def requests(self, search: Search) -> Iterator[RequestRecord]:
        """If a node has too many, all nodes' are cut at the same time, so that the rest are unbiased."""
        answers = self._ask(search)
        cut_at_ns = max(findings.cut_at_ns for findings in answers)
        if cut_at_ns:
            moment = datetime.fromtimestamp(cut_at_ns / 1e9, UTC).isoformat(timespec="seconds")
            self.notes[f"There are too many requests to fetch, so those before {moment} are left out."] = None
        found = [request for findings in answers for request in findings.requests]
        return _distinct(request for request in found if request.end_ns >= cut_at_ns)

    def more_requests(self, search: Search) -> list[RequestRecord]:
        if self._since is not None:
            search = msgspec.structs.replace(search, since=self._since, last_seconds=None)
        requests: list[RequestRecord] = []
        for findings in self._ask(msgspec.structs.replace(search, offsets_by_node=self._offsets_by_node)):
            self._since = findings.since
            self._offsets_by_node[findings.node] = findings.offsets
            requests += findings.requests
            if findings.cut_at_ns:
                self._note(findings, "had too many requests to fetch, so some are left out")
        return requests

    def spans(self, trace_id: str, search: Search) -> list[Batch]:
        answers = self._ask(Search(since=search.since, last_seconds=search.last_seconds, trace_id=trace_id))
        return [batch for findings in answers for batch in findings.spans]

    def _ask(self, search: Search) -> list[Findings]:
        """Return the findings of each node that has answered, and note the others."""
        try:
            answers = msgspec.json.Decoder(Findings).decode_lines(asyncio.run(self._post(search)))
        except msgspec.DecodeError as error:
            raise ForedraftError(f"the answer is not Foredraft's: {error}") from None
        if all(findings.failure for findings in answers):
            raise ForedraftError(answers[0].failure if answers else "the answer is empty")
        for findings in answers:
            if findings.failure:
                self._note(findings, f"is left out: {findings.failure}")
            for note in findings.notes:
                self._note(findings, f"says: {note}")
        return [findings for findings in answers if not findings.failure]

    async def _post(self, search: Search) -> bytes:
        from foredraft.replies import Reply
        from foredraft.timeouts import read_timeout

        reply = self._transport.post(TRACES, msgspec.json.encode(search), read_timeout(_TIMEOUT_SECONDS))
        async with aclosing(reply):
            head, *pieces = [part async for part in reply]
        assert isinstance(head, Head)
        body = b"".join(piece for piece in pieces if isinstance(piece, bytes))
        if head.status == 404:
            raise ForedraftError(
                f"{self} has no route {TRACES}; give the application's URL with its route prefix, "
                "and check that it runs this release"
            )
        if head.status != 200:
            refusal = Reply()
            refusal.feed(head)
            refusal.feed(body)
            refusal.json()  # which raises its error
        return body

    def _note(self, findings: Findings, problem: str) -> None:
        self.notes[f"Node {findings.node[:_NODE_ID_DIGITS]} {problem}"] = None


def _distinct(requests: Iterable[RequestRecord]) -> Iterator[RequestRecord]:
    """Yield each request once, though nodes may share a disk, and a Collector's files may lie beside ours."""
    seen: set[str] = set()
    for request in requests:
        if request.span_id not in seen:
            seen.add(request.span_id)
            yield request
