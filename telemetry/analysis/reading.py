"""Stream spans from OTLP JSON files: Foredraft's own, or those of a Collector's file exporter."""

import codecs
import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

_SUFFIXES = (".jsonl", ".json", ".ndjson", ".gz")
_WHOLE_FILE_BYTES = 64 << 20  # of a file that is one indented document


class _Values(msgspec.Struct, gc=False):
    values: list["_Value"] = []


class _Value(msgspec.Struct, rename="camel", gc=False):
    int_value: int | None = None
    string_value: str | None = None
    double_value: float | None = None
    bool_value: bool | None = None
    array_value: _Values | None = None

    def plain(self) -> Any:
        if self.array_value:
            return [item.plain() for item in self.array_value.values]
        return next(
            (
                v
                for v in (self.int_value, self.string_value, self.double_value, self.bool_value)
                if v is not None
            ),
            None,
        )


class _Attribute(msgspec.Struct, gc=False):
    key: str
    value: _Value | None = None


class StoredSpan(msgspec.Struct, rename="camel", gc=False):
    name: str = ""
    trace_id: str = ""
    span_id: str = ""
    parent_span_id: str = ""
    start: int = msgspec.field(default=0, name="startTimeUnixNano")
    end: int = msgspec.field(default=0, name="endTimeUnixNano")
    attributes: list[_Attribute] = []

    @property
    def nanoseconds(self) -> int:
        return max(self.end - self.start, 0)

    def get(self, key: str) -> Any:
        return next((each.value.plain() for each in self.attributes if each.key == key and each.value), None)

    def count(self, key: str) -> int:
        for each in self.attributes:
            if each.key == key and each.value:
                return max(each.value.int_value or 0, 0)
        return 0


class _Scope(msgspec.Struct, gc=False):
    spans: list[StoredSpan] = []


class _Resource(msgspec.Struct, rename="camel", gc=False):
    resource: StoredSpan | None = None  # only its attributes
    scope_spans: list[_Scope] = []


class _Export(msgspec.Struct, rename="camel", gc=False):
    resource_spans: list[_Resource] = []


_decode = msgspec.json.Decoder(_Export, strict=False).decode  # OTLP writes 64-bit integers as strings


class TraceFiles:
    """What cannot be read is skipped, and told of in `notes`."""

    def __init__(self, path: Path) -> None:
        found = (each for each in path.rglob("*") if each.suffix.lower() in _SUFFIXES and each.is_file())
        self.paths = sorted(found) if path.is_dir() else [path]
        self.notes: dict[str, None] = {}

    def spans(self, trace_id: str = "") -> Iterator[tuple[str, list[StoredSpan]]]:
        """Each replica's name with some of its spans: all, or those whose trace id begins so."""
        for path in self.paths:
            try:
                for export in self._exports(path, trace_id.encode()):
                    for each in export.resource_spans:
                        replica = str(
                            (each.resource and each.resource.get("service.instance.id")) or "unknown"
                        )
                        for scope in each.scope_spans:
                            wanted = (
                                span for span in scope.spans if span.trace_id.lower().startswith(trace_id)
                            )
                            yield replica, list(wanted) if trace_id else scope.spans
            except (OSError, EOFError, zlib.error) as error:
                self.notes[f"{path}: {getattr(error, 'strerror', None) or error}"] = None

    def _exports(self, path: Path, needle: bytes) -> Iterator[_Export]:
        bad, number = list[int](), 0
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            for number, line in enumerate(file, 1):
                if number == 1:
                    if line.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                        raise OSError("it is UTF-16; save it as UTF-8")
                    line = line.removeprefix(codecs.BOM_UTF8)
                    if line.strip() == b"{":
                        line += file.read(_WHOLE_FILE_BYTES)
                if (not needle or needle in line.lower()) and line.strip():
                    try:
                        yield _decode(line)
                    except (ValueError, RecursionError):
                        bad.append(number)
        if bad and bad[-1] == number > 1:
            self.notes[f"{path}: skipped its last line, which is cut short"] = None
            bad.pop()
        if bad:
            self.notes[
                f"{path}: skipped line {bad[0]}{f' and {len(bad) - 1} more' * (len(bad) > 1)}: not whole "
                "OTLP JSON"
            ] = None
