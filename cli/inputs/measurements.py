"""Read sweeps of the proposal length. docs/steering.md gives their columns."""

import re
from itertools import accumulate, pairwise
from pathlib import Path

from foredraft.cli.inputs.arrivals import read_arrivals as read_arrivals
from foredraft.cli.inputs.files import FileError, reading
from foredraft.cli.inputs.tables import Row, read_rows
from foredraft.cluster.simulation.sweeps import Point, Sweep

# Each column, with its other spellings.
_SWEEP_COLUMNS = {
    "model": (),
    "method": (),
    "workload": (),
    "gpu": (),
    "concurrency": (),
    "baseline_tok_s": (),
    "tok_s": (),
    "mean_accepted_length": (),
    "per_position": (),
    "n": ("num_speculative_tokens", "length"),
}
_NEEDED_SWEEP_COLUMNS = ("n", "baseline_tok_s", "tok_s", "per_position")
_NAME_COLUMNS = ("model", "method", "workload", "gpu")
_MAX_PROPOSAL_LENGTH = 255
# A comma also separates shares, where it cannot be a decimal mark: in `0.9, 0.8` and in `0.9,0.8`.
_SHARE_SEPARATOR = re.compile(r"[\s;|]+|,\s|,(?=\d\.)")
_ROUNDING_RISE = 0.011  # shares that were rounded to two places may rise by this much


def read_sweeps(path: Path) -> list[Sweep]:
    """Read a CSV file that has a row for each proposal length of each sweep."""
    sweeps: dict[str, Sweep] = {}  # by name, in lower case
    with reading(path) as text:
        for row in read_rows(text, _SWEEP_COLUMNS, _NEEDED_SWEEP_COLUMNS):
            _add_row(sweeps, row, default_name=path.stem)
        if not sweeps:
            raise FileError("holds no sweep")
    return list(sweeps.values())


def _add_row(sweeps: dict[str, Sweep], row: Row, default_name: str) -> None:
    """Add the row's point to its sweep, which is created if this is its first row."""
    length = row.integer("n")
    baseline = row.number("baseline_tok_s")
    concurrency = row.integer("concurrency") if row.text("concurrency") else None
    if baseline == 0:
        raise row.error("baseline_tok_s is 0")
    if length > _MAX_PROPOSAL_LENGTH:
        raise row.error(f"n is {length}, and at most {_MAX_PROPOSAL_LENGTH}")
    if length == 0:
        return  # plain decoding, which every other row repeats as its baseline

    name = _sweep_name(row, concurrency)
    new_sweep = Sweep(name or default_name, {0: Point(baseline)}, concurrency)
    sweep = sweeps.setdefault(name.lower(), new_sweep)
    point = _point(row, length)
    if length in sweep.points and sweep.points[length] != point:
        raise row.error(f"{sweep.name} has n = {length} twice, with different figures")
    sweep.points[length] = point


def _sweep_name(row: Row, concurrency: int | None) -> str:
    # A leading apostrophe is only there to stop a spreadsheet from reading the cell as a formula.
    words = [row.text(column).removeprefix("'") for column in _NAME_COLUMNS if row.text(column)]
    name = " ".join(words)
    return f"{name} x{concurrency}" if concurrency else name


def _point(row: Row, length: int) -> Point:
    tokens_per_second = row.number("tok_s")
    if tokens_per_second == 0:
        raise row.error("tok_s is 0")

    cell = row.text("per_position")
    words = _SHARE_SEPARATOR.split(cell.strip("[] "))
    shares = [row.parse("per_position", word) for word in words if word]
    rises = any(later - earlier > _ROUNDING_RISE for earlier, later in pairwise(shares))
    if len(shares) != length or max(shares) > 1 or rises:
        raise row.error(f"per_position should be {length} falling shares from 0 to 1, not {cell!r}")
    never_rising = tuple(accumulate(shares, min))
    return Point(tokens_per_second, never_rising)
