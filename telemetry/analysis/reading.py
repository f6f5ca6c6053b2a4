"""Stream spans from OTLP JSON files: Foredraft's own, or those of a Collector's file exporter.

A file holds one export request a line, or a single one that is indented over many lines. It may be gzipped.
As OTLP requires, it is UTF-8.
"""

import contextlib
import gzip
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import BinaryIO, cast

from foredraft.telemetry.analysis.stored import Batch, ExportRequest, decode_export
from foredraft.telemetry.export.directory import PACKED_SUFFIX, packed_path

_SUFFIXES = (".jsonl", ".json", ".ndjson", ".gz")
_MAX_INDENTED_BYTES = 64 << 20  # an indented document must be held in memory whole
_ENCODING = "utf-8-sig"  # UTF-8, with or without a byte-order mark
_FILE_CLOCK_SECONDS = 5  # by which the time of a file may lag behind that of its last span

# Why a line was skipped.
_NOT_UTF8 = "not UTF-8; save the file as UTF-8"
_NOT_OTLP = "not whole OTLP JSON"


class TraceFiles:
    """Some trace files, or all those in a folder. What cannot be read is skipped, and told of in `notes`."""

    def __init__(self, path: Path | list[Path]) -> None:
        if isinstance(path, list):
            self.paths = path
        else:
            self.paths = _trace_files_in(path) if path.is_dir() else [path]
        self.notes: dict[str, None] = {}  # an ordered set, so that a second reading repeats no note
        self.applications: Collection[str] | None = None  # if set, the spans of any other are left out
        # If set, files are read on from these bytes, which then move to the end of the last whole line.
        self.offsets: dict[str, int] | None = None

    def skip_written_before(self, unix_seconds: float) -> None:
        """Leave out the files that can hold nothing which ended at this time or later."""
        least = unix_seconds - _FILE_CLOCK_SECONDS
        self.paths = [path for path in self.paths if not _is_older(path, least)]

    def spans(self, trace_id: str = "") -> Iterator[Batch]:
        """Yield batches of spans, each with its replica's name.

        With `trace_id`, in lower case, only the spans whose trace id begins with it are kept.
        """
        for path in self.paths:
            try:
                for export in self._read(path, trace_id):
                    yield from self._batches(export, trace_id)
            except OSError as error:
                self._note(path, error.strerror or str(error))
            except (EOFError, zlib.error) as error:  # a damaged gzip file
                self._note(path, str(error))

    def _read(self, path: Path, trace_id: str) -> Iterator[ExportRequest]:
        """Yield the file's export requests. A line that does not mention `trace_id` is not even parsed."""
        skipped: dict[int, str] = {}  # the reason, by line number
        number = 0
        with _open(path) as file:
            for number, line in enumerate(self._lines(path, file), 1):
                try:
                    text = line.decode(_ENCODING)
                    if number == 1 and text.strip() == "{":
                        text += file.read(_MAX_INDENTED_BYTES).decode(_ENCODING)
                    if _is_wanted(text, trace_id):
                        yield decode_export(text)
                except UnicodeDecodeError:
                    skipped[number] = _NOT_UTF8
                except (ValueError, RecursionError):
                    skipped[number] = _NOT_OTLP
        self._note_skipped(path, skipped, last_line=number)

    def _lines(self, path: Path, file: BinaryIO) -> Iterator[bytes]:
        if self.offsets is None or is_packed(path):
            yield from file
            return
        offset = self.offsets.get(str(path), 0)
        is_replaced = path.exists() and path.stat().st_size < offset  # as when a Collector rotates it
        file.seek(0 if is_replaced else offset)
        for line in file:
            if not line.endswith(b"\n"):  # it is still being written
                return
            self.offsets[str(path)] = file.tell()
            yield line

    def _batches(self, export: ExportRequest, trace_id: str) -> Iterator[Batch]:
        for group in export.resource_spans:
            if self.applications is not None:
                application = group.get("foredraft.application")  # which earlier releases did not write
                if application is not None and application not in self.applications:
                    continue
            replica = group.replica
            for scope in group.scope_spans:
                spans = scope.spans
                if trace_id:
                    spans = [span for span in spans if span.trace_id.lower().startswith(trace_id)]
                yield replica, spans

    def _note_skipped(self, path: Path, skipped: dict[int, str], last_line: int) -> None:
        if last_line > 1 and last_line in skipped:  # its writer was stopped, or is still writing
            self._note(path, "skipped its last line, which is cut short")
            del skipped[last_line]
        for reason in (_NOT_UTF8, _NOT_OTLP):
            numbers = [number for number in skipped if skipped[number] == reason]
            if len(numbers) == 1:
                self._note(path, f"skipped line {numbers[0]}: {reason}")
            elif numbers:
                self._note(path, f"skipped line {numbers[0]} and {len(numbers) - 1} more: {reason}")

    def _note(self, path: Path, problem: str) -> None:
        self.notes[f"{path}: {problem}"] = None


def _trace_files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.suffix.lower() in _SUFFIXES and path.is_file())


def _is_wanted(line: str, trace_id: str) -> bool:
    if trace_id:
        return trace_id in line.lower()
    return bool(line.strip())


def is_packed(path: Path) -> bool:
    return path.suffix.lower() == PACKED_SUFFIX


def _open(path: Path) -> BinaryIO:
    """Open a file for its plain bytes, even if a replica has packed it since it was listed."""
    if not path.exists() and packed_path(path).exists():
        path = packed_path(path)
    return cast(BinaryIO, gzip.open(path)) if is_packed(path) else path.open("rb")


def _is_older(path: Path, unix_seconds: float) -> bool:
    with contextlib.suppress(OSError):  # reading it will name the cause
        return path.stat().st_mtime < unix_seconds
    return False
