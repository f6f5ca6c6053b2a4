"""Stream spans from OTLP JSON files: Foredraft's own, or those of a Collector's file exporter.

A file holds one export request a line, or a single one that is indented over many lines. It may be gzipped.
As OTLP requires, it is UTF-8.
"""

import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path

from foredraft.telemetry.analysis.stored import ExportRequest, StoredSpan, decode_export

_SUFFIXES = (".jsonl", ".json", ".ndjson", ".gz")
_MAX_INDENTED_BYTES = 64 << 20  # an indented document must be held in memory whole
_ENCODING = "utf-8-sig"  # UTF-8, with or without a byte-order mark

# Why a line was skipped.
_NOT_UTF8 = "not UTF-8; save the file as UTF-8"
_NOT_OTLP = "not whole OTLP JSON"


class TraceFiles:
    """A trace file, or all those in a folder. What cannot be read is skipped, and told of in `notes`."""

    def __init__(self, path: Path) -> None:
        self.paths = _trace_files_in(path) if path.is_dir() else [path]
        self.notes: dict[str, None] = {}  # an ordered set, so that a second reading repeats no note

    def spans(self, trace_id: str = "") -> Iterator[tuple[str, list[StoredSpan]]]:
        """Yield batches of spans, each with its replica's name.

        With `trace_id`, in lower case, only the spans whose trace id begins with it are kept.
        """
        for path in self.paths:
            try:
                for export in self._read(path, trace_id):
                    yield from _batches(export, trace_id)
            except OSError as error:
                self._note(path, error.strerror or str(error))
            except (EOFError, zlib.error) as error:  # a damaged gzip file
                self._note(path, str(error))

    def _read(self, path: Path, trace_id: str) -> Iterator[ExportRequest]:
        """Yield the file's export requests. A line that does not mention `trace_id` is not even parsed."""
        skipped: dict[int, str] = {}  # the reason, by line number
        number = 0
        open_file = gzip.open if path.suffix.lower() == ".gz" else open
        with open_file(path, "rb") as file:
            for number, line in enumerate(file, 1):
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


def _batches(export: ExportRequest, trace_id: str) -> Iterator[tuple[str, list[StoredSpan]]]:
    for group in export.resource_spans:
        replica = group.replica
        for scope in group.scope_spans:
            spans = scope.spans
            if trace_id:
                spans = [span for span in spans if span.trace_id.lower().startswith(trace_id)]
            yield replica, spans
