"""The proposal length for each batch size, which the replica writes and the scheduler reads.

It is a mapped file of one byte a batch size, so the step loop pays for no message and no lock.
"""

import mmap
import os
from pathlib import Path

PLAN_VARIABLE = "FOREDRAFT_PLAN_FILE"
UNSET = 255
_BYTES = 1 << 16


def create_plan(path: Path) -> mmap.mmap:
    path.write_bytes(bytes([UNSET]) * _BYTES)
    os.environ[PLAN_VARIABLE] = str(path)
    return open_plan()


def open_plan() -> mmap.mmap:
    with Path(os.environ[PLAN_VARIABLE]).open("r+b") as file:
        return mmap.mmap(file.fileno(), _BYTES)
