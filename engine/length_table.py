"""The length table: the proposal length for each batch size. The replica writes it, the scheduler reads it.

It is a mapped file in which byte `n` is the length for a batch of `n` requests, so the step loop pays for no
message and no lock.
"""

import mmap
import os
from pathlib import Path

TABLE_VARIABLE = "FOREDRAFT_LENGTH_TABLE_FILE"
UNSET = 255  # leaves the length to vLLM

_TABLE_BYTES = 1 << 16


def create_length_table(path: Path) -> mmap.mmap:
    """Create a table at `path` with no length set, for the engine that this process starts next."""
    path.write_bytes(bytes([UNSET]) * _TABLE_BYTES)
    os.environ[TABLE_VARIABLE] = str(path)
    return open_length_table()


def open_length_table() -> mmap.mmap:
    """Map the table that the replica has created."""
    path = Path(os.environ[TABLE_VARIABLE])
    with path.open("r+b") as file:
        return mmap.mmap(file.fileno(), _TABLE_BYTES)
