"""Read a recording of when requests arrived, and of how long they were."""

import re
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from foredraft.cli.inputs.files import FileError, reading
from foredraft.cli.inputs.tables import Row, read_rows
from foredraft.cluster.simulation.traffic import Arrivals

_ARRIVAL_COLUMNS = {
    "timestamp": ("time", "arrival", "seconds"),
    "ContextTokens": ("prompt_tokens", "input_tokens"),
    "GeneratedTokens": ("output_tokens", "completion_tokens"),
}
_PLAIN_SECONDS = re.compile(r"\+?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")  # never with a thousands mark
_SECONDS_A_DAY = 86_400
_MAX_DAYS = 2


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
