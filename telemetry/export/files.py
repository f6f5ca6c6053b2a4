"""Write spans to trace files: OTLP JSON, one trace a line, in a directory of bounded size."""

import secrets
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from foredraft.telemetry.export.otlp_json import encode_trace
from foredraft.telemetry.tracing.spans import Attributes, Span

_FILE_PATTERN = "foredraft-*.jsonl"
_FILES_IN_BUDGET = 8  # the budget is split over this many files, so that pruning one drops a small share


class _TraceFile(NamedTuple):
    """A trace file on disk. These sort from the oldest to the newest."""

    modified_ns: int
    size: int
    path: Path


class FileExporter:
    """An exporter that appends traces to files, and deletes the oldest files past `max_bytes`.

    Replicas may share a directory: each appends to a file of its own, and all of them prune.
    """

    def __init__(self, directory: Path, max_bytes: int, resource: Attributes) -> None:
        self._directory = directory
        self._max_bytes = max_bytes
        self._resource = resource
        self._start_file()

    def __str__(self) -> str:
        return str(self._directory)

    def export(self, traces: Iterable[list[Span]]) -> None:
        """Write each trace as one line, or raise `OSError`."""
        for trace in traces:
            self._append(encode_trace(trace, self._resource))
        self._prune()

    def _start_file(self) -> None:
        """Name the next file. It is created when its first line is written."""
        timestamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        self._path = self._directory / f"foredraft-{timestamp}-{secrets.token_hex(4)}.jsonl"
        self._size = 0

    def _append(self, document: bytes) -> None:
        if self._size + len(document) > self._max_bytes // _FILES_IN_BUDGET:
            self._start_file()
        line = document + b"\n"
        self._directory.mkdir(parents=True, exist_ok=True)
        with self._path.open("ab", buffering=0) as file:
            start = file.tell()
            written = file.write(line)
            if written < len(line):
                file.truncate(start)  # half a line would spoil the next one too
                raise OSError("the disk is full")
        self._size = start + len(line)

    def _prune(self) -> None:
        """Delete the oldest files, but never the current one, until the directory is within its budget."""
        files = self._list_files()
        excess = sum(file.size for file in files) - self._max_bytes
        for file in sorted(files):
            if excess > 0 and file.path != self._path:
                file.path.unlink(missing_ok=True)
                excess -= file.size

    def _list_files(self) -> list[_TraceFile]:
        files: list[_TraceFile] = []
        for path in self._directory.glob(_FILE_PATTERN):
            try:
                stat = path.stat()
            except FileNotFoundError:  # another replica has just pruned it
                continue
            files.append(_TraceFile(stat.st_mtime_ns, stat.st_size, path))
        return files
