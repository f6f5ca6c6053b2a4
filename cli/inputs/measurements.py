"""Read the simulator's inputs: sweeps and arrivals. docs/steering.md gives their columns."""

import re
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from foredraft.cli.inputs.tables import FileError, Row, read_rows, reading
from foredraft.cluster.simulation.sweeps import Point, Sweep
from foredraft.cluster.simulation.traffic import Arrivals

_NAMING = ("model", "method", "workload", "gpu", "concurrency")
_SWEEP_COLUMNS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys((*_NAMING, "baseline_tok_s", "tok_s", "mean_accepted_length", "per_position"), ()),
    "n": ("num_speculative_tokens", "length"),
}
_ARRIVAL_COLUMNS = {
    "timestamp": ("time", "arrival", "seconds"),
    "ContextTokens": ("prompt_tokens", "input_tokens"),
    "GeneratedTokens": ("output_tokens", "completion_tokens"),
}


def _point(row: Row, length: int) -> Point:
    if not (speed := row.number("tok_s")):
        raise row.error("tok_s is 0")
    words = re.split(r"[\s;|]+|,\s|,(?=\d\.)", row.get("per_position", "").strip("[] "))
    survival = np.array([row.number("per_position", word) for word in words if word])
    if len(survival) != length or (survival > 1).any() or (np.diff(survival) > 0.011).any():
        raise row.error(
            f"per_position should be {length} falling shares from 0 to 1, not {row.get('per_position', '')!r}"
        )
    return Point(speed, tuple(np.minimum.accumulate(survival).tolist()))


def read_sweeps(path: Path) -> list[Sweep]:
    sweeps: dict[str, Sweep] = {}
    with reading(path) as text:
        for row in read_rows(text, _SWEEP_COLUMNS, ("n", "baseline_tok_s", "tok_s", "per_position")):
            length, baseline = int(row.number("n", whole=True)), row.number("baseline_tok_s")
            concurrency = int(row.number("concurrency", whole=True)) if "concurrency" in row else None
            if not baseline or length > 255:
                raise row.error("baseline_tok_s is 0" if not baseline else f"n is {length}, and at most 255")
            if not length:
                continue  # plain decoding, which every row repeats
            name = " ".join(
                row[key].removeprefix("'") for key in _NAMING[:-1] if key in row
            ) + f" x{concurrency}" * bool(concurrency)
            sweep = sweeps.setdefault(
                name.lower(), Sweep(name or path.stem, {0: Point(baseline)}, concurrency)
            )
            if sweep.points.setdefault(length, point := _point(row, length)) != point:
                raise row.error(f"{sweep.name} has n = {length} twice, with different figures")
        if not sweeps:
            raise FileError("holds no sweep")
    return list(sweeps.values())


def _seconds(row: Row) -> float:
    text = row.get("timestamp", "")
    if re.fullmatch(r"[\d.,eE+]+", text):
        return row.number("timestamp", text.replace(",", ".") + "0" * bool(re.search(r"[.,]\d{3}$", text)))
    try:
        when = datetime.fromisoformat(re.sub(r"^(\d{4})[/.](\d\d)[/.]", r"\1-\2-", text))
    except ValueError:
        raise row.error(
            f"timestamp is {text!r}; write seconds, or a time like 2023-11-16 18:15:46.68"
        ) from None
    return when.replace(tzinfo=when.tzinfo or UTC).timestamp()


def read_arrivals(path: Path) -> Arrivals:
    with reading(path) as text:
        rows = [
            (
                _seconds(row),
                row.number("ContextTokens", whole=True),
                row.number("GeneratedTokens", whole=True),
            )
            for row in read_rows(text, _ARRIVAL_COLUMNS, list(_ARRIVAL_COLUMNS))
        ]
        if len({row[0] for row in rows}) < 2:
            raise FileError("needs arrivals at two different times at least")
        seconds, prompts, outputs = np.array(sorted(rows)).T
        if (days := (seconds[-1] - seconds[0]) / 86_400) > 2:
            raise FileError(
                f"spans {days:,.0f} days, and at most 2 are simulated; give numeric timestamps in seconds"
            )
    return Arrivals(seconds - seconds[0], prompts, outputs)
