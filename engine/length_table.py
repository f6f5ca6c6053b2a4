"""The length table: how to shape a step of each batch size. The replica writes it, the scheduler reads it.

It is a mapped file, so the step loop pays for no message and no lock. A step that reads it halfway through a
change may be shaped badly, but every rank gets the same shape. The file has four parts:

1. Byte `n` is the width of a batch of `n` requests: the most tokens in any of its proposals.
2. The same for the most that the drafter makes.
3. The same for the batch's tier.
4. Each tier's prices, if the host trims proposals.
"""

import mmap
import os
import struct
from bisect import bisect_left
from collections.abc import Sequence
from pathlib import Path

from foredraft.cluster.prices import Prices

TABLE_VARIABLE = "FOREDRAFT_LENGTH_TABLE_FILE"
UNSET = 255  # leaves the width to vLLM, and lets the drafter fill it
# These are the drafter's length 0, and also say what it reads. At a plain 0 it soon reads only prompts.
READS_EVERY_STEP = 254
READS_NOTHING = 253
READS_PROMPTS_LATER = 252  # if it can catch up; otherwise this is a plain 0
ZERO_LENGTHS = (READS_EVERY_STEP, READS_NOTHING, READS_PROMPTS_LATER)

_BATCHES = 1 << 16
_LENGTHS_AT = _BATCHES
_TIERS_AT = 2 * _BATCHES
_PRICES_AT = 3 * _BATCHES
_PRICE_ROW_BYTES = 256
_TABLE_BYTES = _PRICES_AT + UNSET * _PRICE_ROW_BYTES


def create_length_table(path: Path) -> mmap.mmap:
    """Create a table at `path` with nothing set, for the engine that this process starts next."""
    path.write_bytes(bytes([UNSET]) * _TABLE_BYTES)
    os.environ[TABLE_VARIABLE] = str(path)
    return open_length_table()


def open_length_table() -> mmap.mmap:
    """Map the table that the replica has created."""
    path = Path(os.environ[TABLE_VARIABLE])
    with path.open("r+b") as file:
        return mmap.mmap(file.fileno(), _TABLE_BYTES)


def write_shapes(table: mmap.mmap, widths: bytes, lengths: bytes) -> None:
    """Set the width and the drafter's length of each batch size from 0 on."""
    batches = min(len(widths), _BATCHES)
    table[_LENGTHS_AT : _LENGTHS_AT + batches] = lengths[:batches]
    table[:batches] = widths[:batches]


def read_shape(table: mmap.mmap, batch: int) -> tuple[int, int]:
    """The width and the drafter's length at a batch size, each of which may be one of the special values."""
    return table[batch], table[_LENGTHS_AT + batch]


def write_prices(table: mmap.mmap, tiers: Sequence[int], prices: Sequence[Prices]) -> None:
    """Set the prices of the tiers that end at these batch sizes."""
    for tier, (draft_pass, row, by_width) in enumerate(prices):
        start = _PRICES_AT + tier * _PRICE_ROW_BYTES
        struct.pack_into(f"{2 + len(by_width)}f", table, start, draft_pass, row, *by_width)
    if table[_TIERS_AT] == UNSET:  # the tiers never change
        batches = min(tiers[-1] + 1, _BATCHES)
        table[_TIERS_AT : _TIERS_AT + batches] = bytes(bisect_left(tiers, batch) for batch in range(batches))


def read_prices(table: mmap.mmap, batch: int, widths: int) -> Prices | None:
    """The prices at a batch size, for an engine with so many `widths`. None if there are none."""
    tier = table[_TIERS_AT + batch]
    if tier == UNSET:
        return None
    start = _PRICES_AT + tier * _PRICE_ROW_BYTES
    draft_pass, row, *by_width = struct.unpack_from(f"{2 + widths}f", table, start)
    return Prices(draft_pass, row, tuple(by_width))
