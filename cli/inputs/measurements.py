"""Read sweeps of the proposal length. docs/steering.md gives their columns."""

import re
from itertools import accumulate, pairwise
from pathlib import Path

from foredraft.cli.inputs.arrivals import read_arrivals as read_arrivals
from foredraft.cli.inputs.files import FileError, reading
from foredraft.cli.inputs.tables import Row, read_rows
from foredraft.cluster.simulation.sweeps import Conditions, Point, Sweep

# Each column, with its other spellings.
_SWEEP_COLUMNS = {
    "model": (),
    "method": (),
    "workload": (),
    "gpu": (),
    "gpus": (),
    "placement": (),
    "concurrency": (),
    "prompt_tokens": (),
    "output_tokens": (),
    "ttft_ms": (),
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
    sweeps: dict[tuple[str, int | None], Sweep] = {}  # by name, in lower case, and GPUs
    with reading(path) as text:
        for row in read_rows(text, _SWEEP_COLUMNS, _NEEDED_SWEEP_COLUMNS):
            _add_row(sweeps, row, default_name=path.stem)
        if not sweeps:
            raise FileError("holds no sweep")
    return list(sweeps.values())


def _add_row(sweeps: dict[tuple[str, int | None], Sweep], row: Row, default_name: str) -> None:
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
    new_sweep = Sweep(name or default_name, {0: Point(baseline)}, concurrency, _conditions(row))
    sweep = sweeps.setdefault((name.lower(), new_sweep.conditions.gpus), new_sweep)
    point = _point(row, length)
    if length in sweep.points and sweep.points[length] != point:
        raise row.error(f"{sweep.name} has n = {length} twice, with different figures")
    sweep.points[length] = point


def _label(row: Row, column: str) -> str:
    # A leading apostrophe is only there to stop a spreadsheet from reading the cell as a formula.
    return row.text(column).removeprefix("'")


def _positive(row: Row, column: str) -> float | None:
    """Return an optional cell, in which 0 says no more than an empty one."""
    return (row.number(column) or None) if row.text(column) else None


def _conditions(row: Row) -> Conditions:
    if row.text("placement").lower() not in ("", "colocated", "disaggregated"):
        raise row.error(f"placement is {row.text('placement')!r}, and not colocated or disaggregated")
    return Conditions(
        model=_label(row, "model"),
        method=_label(row, "method"),
        workload=_label(row, "workload"),
        gpu=_label(row, "gpu"),
        gpus=(row.integer("gpus") or None) if row.text("gpus") else None,
        placement=row.text("placement").lower(),
        prompt_tokens=_positive(row, "prompt_tokens"),
        output_tokens=_positive(row, "output_tokens"),
    )


def _sweep_name(row: Row, concurrency: int | None) -> str:
    words = [_label(row, column) for column in _NAME_COLUMNS if row.text(column)]
    if row.text("placement").lower() == "disaggregated":
        words.append("disaggregated")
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
    ttft_ms = _positive(row, "ttft_ms")
    return Point(tokens_per_second, never_rising, ttft_seconds=ttft_ms and ttft_ms / 1e3)
