"""Keep a directory of trace files within its size.

Once it is full, its oldest files are gzipped, which is called packing them here. Only when the plain ones are
down to a quarter of it are the oldest deleted. A packed file keeps the time at which it was last written to.
"""

import contextlib
import fcntl
import gzip
import os
from collections import deque
from pathlib import Path
from typing import BinaryIO, NamedTuple

PACKED_SUFFIX = ".gz"
_PARTIAL_SUFFIX = ".partial"
_PATTERN = "foredraft-*.jsonl*"
_PLAIN_SHARE = 0.25
_COMPRESSION_LEVEL = 6


class TraceFile(NamedTuple):
    """A trace file on disk. These sort from the oldest to the newest."""

    modified_ns: int
    size: int
    path: Path

    @property
    def is_plain(self) -> bool:
        return self.path.suffix == ".jsonl"


def own_files(directory: Path) -> list[TraceFile]:
    """Return the plain and the packed files that Foredraft has written to a directory, oldest first."""
    files: list[TraceFile] = []
    for path in directory.glob(_PATTERN):
        if path.name.removesuffix(PACKED_SUFFIX).endswith(".jsonl"):
            with contextlib.suppress(FileNotFoundError):  # another replica has just made room
                stat = path.stat()
                files.append(TraceFile(stat.st_mtime_ns, stat.st_size, path))
    return sorted(files)


def packed_path(path: Path) -> Path:
    """Return where a plain file is once it has been packed."""
    return path.with_name(path.name + PACKED_SUFFIX)


def lock(file: BinaryIO) -> bool:
    """Keep other replicas from an open file until it is closed. Return False if one has just removed it."""
    with contextlib.suppress(OSError):  # some shared file systems have no locks
        fcntl.flock(file, fcntl.LOCK_EX)
    return os.fstat(file.fileno()).st_nlink > 0


def make_room(directory: Path, max_bytes: float, spared: Path) -> None:
    """Pack or delete the oldest files but `spared`, until the directory is within `max_bytes`."""
    files = own_files(directory)
    total_bytes = sum(file.size for file in files)
    plain_bytes = sum(file.size for file in files if file.is_plain)
    to_pack = deque(file for file in files if file.is_plain and file.path != spared)
    while total_bytes > max_bytes and plain_bytes > _PLAIN_SHARE * max_bytes and to_pack:
        file = to_pack.popleft()
        plain_bytes -= file.size
        total_bytes -= file.size - _pack(file.path)
    if total_bytes <= max_bytes:
        return

    files = own_files(directory)
    total_bytes = sum(file.size for file in files)
    for file in files:
        if total_bytes > max_bytes and file.path != spared:
            file.path.unlink(missing_ok=True)
            _partial_path(file.path).unlink(missing_ok=True)  # of a replica that was killed as it packed
            total_bytes -= file.size


def _pack(path: Path) -> int:
    """Replace a plain file with a gzipped one, and return its size. If the disk is full, the file is lost."""
    with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
        if not lock(file):
            return 0
        stat = os.fstat(file.fileno())
        packed = gzip.compress(file.read(), _COMPRESSION_LEVEL)
        partial = _partial_path(path)
        try:
            partial.write_bytes(packed)
            os.utime(partial, ns=(stat.st_atime_ns, stat.st_mtime_ns))
            partial.replace(packed_path(path))
        except OSError:
            partial.unlink(missing_ok=True)
        path.unlink()
        return len(packed)
    return 0


def _partial_path(path: Path) -> Path:
    return path.with_name(path.name + _PARTIAL_SUFFIX)
