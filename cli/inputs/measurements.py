"""Read the simulator's inputs: sweeps and arrivals. docs/steering.md gives their columns."""

import re
from datetime import UTC, datetime
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from foredraft.cli.inputs.files import FileError, reading
from foredraft.cli.inputs.tables import Row, read_rows
from foredraft.cluster.simulation.sweeps import Point, Sweep
from foredraft.cluster.simulation.traffic import Arrivals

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

_ARRIVAL_COLUMNS = {
    "timestamp": ("time", "arrival", "seconds"),
    "ContextTokens": ("prompt_tokens", "input_tokens"),
    "GeneratedTokens": ("output_tokens", "completion_tokens"),
}
_PLAIN_SECONDS = re.compile(r"\+?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")  # never with a thousands mark
_SECONDS_A_DAY = 86_400
_MAX_DAYS = 2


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


def read_arrivals(path: Path) -> Arrivals:
    """Read a CSV file that has a row for each request, in any order."""
    with reading(path) as text:
        rows = read_rows(text, _ARRIVAL_COLUMNS, needed=list(_ARRIVAL_COLUMNS))
        requests = sorted(
            (_seconds(row), row.integer("ContextTokens"), row.integer("GeneratedTokens")) for row in rows
        )
        if len({seconds for seconds, _, _ in requests}) < 2:
            raise FileError("needs arrivals at two different times at least")

        seconds, prompt_tokens, output_tokens = np.array(requests).T  # each [requests]
        days = (seconds[-1] - seconds[0]) / _SECONDS_A_DAY
        if days > _MAX_DAYS:
            raise FileError(
                f"spans {days:,.0f} days, and at most {_MAX_DAYS} are simulated; give numeric timestamps in "
                "seconds"
            )
    return Arrivals(seconds - seconds[0], prompt_tokens, output_tokens)


def _seconds(row: Row) -> float:
    """Return the row's timestamp in seconds. It is a number, or a date and time that begins with the year."""
    text = row.text("timestamp")
    if _PLAIN_SECONDS.fullmatch(text):
        decimal = text.replace(",", ".")
        if re.search(r"\.\d{3}$", decimal):
            decimal += "0"  # these three digits are milliseconds, and a fourth keeps them from being a group
        return row.parse("timestamp", decimal)

    with_dashes = re.sub(r"^(\d{4})[/.](\d\d)[/.]", r"\1-\2-", text)
    try:
        when = datetime.fromisoformat(with_dashes)
    except ValueError:
        raise row.error(
            f"timestamp is {text!r}; write seconds, or a time like 2023-11-16 18:15:46.68"
        ) from None
    if when.tzinfo is None:
        when = when.replace(tzinfo=UTC)
    return when.timestamp()
