"""Trace files: OTLP JSON, one export request a line, in a directory of bounded size.

The SDK has no such exporter, and protobuf's JSON printer writes ids in base64 where OTLP wants hex.
"""

import contextlib
import secrets
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from foredraft.telemetry.tracing.spans import Attributes, Span, Value, by_resource

_PATTERN = "foredraft-*.jsonl"
_FILES = 8  # the budget is split over this many files, so that pruning drops a small share


def _value(value: Value) -> dict[str, Any]:
    match value:
        case bool():
            return {"boolValue": value}
        case int():
            return {"intValue": str(value)}
        case float():
            return {"doubleValue": value}
        case str():
            return {"stringValue": value}
        case _:
            return {"arrayValue": {"values": [_value(item) for item in value]}}


def _attributes(attributes: Attributes) -> list[dict[str, Any]]:
    return [{"key": key, "value": _value(value)} for key, value in attributes.items()]


def _span(span: Span) -> dict[str, Any]:
    return {
        "traceId": span.trace_id,
        "spanId": span.span_id,
        **({"parentSpanId": span.parent_id} if span.parent_id else {}),
        "name": span.name,
        "kind": 2 if span.is_server else 1,
        "startTimeUnixNano": str(span.time.start),
        "endTimeUnixNano": str(span.time.end),
        "attributes": _attributes(span.attributes),
        **({"status": {"code": 2, "message": span.error}} if span.error else {}),
    }


class FileExporter:
    """Replicas may share a directory: each appends to its own file, and all prune the oldest."""

    def __init__(self, directory: Path, max_bytes: int, resource: Attributes) -> None:
        self._directory, self._max_bytes = directory, max_bytes
        self._resource = resource
        self._path, self._size = self._new_path(), 0

    def __str__(self) -> str:
        return str(self._directory)

    def export(self, traces: Sequence[list[Span]]) -> None:
        for trace in traces:
            groups = [
                {
                    "resource": {"attributes": _attributes(resource)},
                    "scopeSpans": [
                        {"scope": {"name": "foredraft"}, "spans": [_span(span) for span in spans]}
                    ],
                }
                for resource, spans in by_resource(trace, self._resource)
            ]
            self._append(msgspec.json.encode({"resourceSpans": groups}))
        self._prune()

    def _new_path(self) -> Path:
        return (
            self._directory
            / f"foredraft-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{secrets.token_hex(4)}.jsonl"
        )

    def _append(self, line: bytes) -> None:
        if self._size + len(line) > self._max_bytes // _FILES:
            self._path, self._size = self._new_path(), 0
        self._directory.mkdir(parents=True, exist_ok=True)
        with self._path.open("ab", buffering=0) as file:
            start = file.tell()
            if file.write(line + b"\n") <= len(line):
                file.truncate(start)  # half a line would spoil the next one too
                raise OSError("the disk is full")
        self._size = start + len(line) + 1

    def _prune(self) -> None:
        files = []
        for path in self._directory.glob(_PATTERN):
            with contextlib.suppress(FileNotFoundError):  # another replica pruned it
                stat = path.stat()
                files.append((path == self._path, stat.st_mtime_ns, stat.st_size, path))
        excess = sum(size for _, _, size, _ in files) - self._max_bytes
        for current, _, size, path in sorted(files):
            if excess > 0 and not current:
                path.unlink(missing_ok=True)
                excess -= size
