"""Write spans to trace files: OTLP JSON, one trace a line, in a directory of bounded size."""

import contextlib
import os
import secrets
import time
from collections.abc import Iterable
from pathlib import Path

from foredraft.telemetry.export.directory import lock, make_room
from foredraft.telemetry.export.otlp_json import encode_trace
from foredraft.telemetry.tracing.span import Attributes, Span

# These are shares of the directory's size. A node's replicas each have a file open, and each write this much
# between two looks at the directory, so the room that a look leaves is enough for 16 of them.
_FILE_SHARE = 1 / 64
_UNCHECKED_SHARE = 1 / 1024
_ROOM_SHARE = 16 * _UNCHECKED_SHARE
# However large the directory is, since each of these is held in memory whole.
_MOST_FILE_BYTES = 32e6
_MOST_UNCHECKED_BYTES = 2e6


class FileExporter:
    """An exporter that appends traces to files, and keeps their directory within `max_bytes`.

    Replicas may share a directory: each appends to a file of its own, and any of them makes room.
    """

    def __init__(self, directory: Path, max_bytes: int, resource: Attributes) -> None:
        self._directory = directory
        self._max_bytes = max_bytes
        self._resource = resource
        self._bytes_until_check = 0.0
        self._start_file()

    def __str__(self) -> str:
        return str(self._directory)

    def export(self, traces: Iterable[list[Span]]) -> None:
        """Write each trace as one line, or raise `OSError`."""
        lines = bytearray()
        for trace in traces:
            lines += encode_trace(trace, self._resource) + b"\n"
            if len(lines) > self._bytes_until_check:
                self._append(lines)
                lines.clear()
                self._bytes_until_check = min(_UNCHECKED_SHARE * self._max_bytes, _MOST_UNCHECKED_BYTES)
                make_room(self._directory, (1 - _ROOM_SHARE) * self._max_bytes, spared=self._path)
        if lines:
            self._append(lines)
            self._bytes_until_check -= len(lines)

    def _start_file(self) -> None:
        """Name the next file. It is created when its first line is written."""
        timestamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        self._path = self._directory / f"foredraft-{timestamp}-{secrets.token_hex(4)}.jsonl"
        self._size = 0

    def _append(self, lines: bytearray) -> None:
        is_full = self._size + len(lines) > min(_FILE_SHARE * self._max_bytes, _MOST_FILE_BYTES)
        if is_full:
            self._start_file()
        while not self._write(lines):
            self._start_file()

    def _write(self, lines: bytearray) -> bool:
        """Append some lines. Return False if the file has gone, as when another replica has packed it.

        It is not made again then, since packing that would overwrite what was packed before.
        """
        if not self._size:
            self._directory.mkdir(parents=True, exist_ok=True)
            self._path.touch()
        with contextlib.suppress(FileNotFoundError), self._path.open("r+b", buffering=0) as file:
            if not lock(file):
                return False
            start = file.seek(0, os.SEEK_END)
            written = file.write(lines)
            if written < len(lines):
                file.truncate(start)  # half a line would spoil the next one too
                raise OSError("the disk is full")
            self._size = start + len(lines)
            return True
        return False
