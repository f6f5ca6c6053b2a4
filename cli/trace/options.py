"""Read the options of `foredraft trace` that choose requests."""

import re
from datetime import datetime

from foredraft.cli.output.terminal import as_typed, fail
from foredraft.telemetry.analysis.search import Search

_SECONDS_BY_UNIT = {
    **dict.fromkeys(("s", "sec", "second"), 1),
    **dict.fromkeys(("m", "min", "minute"), 60),
    **dict.fromkeys(("h", "hr", "hour"), 3600),
    **dict.fromkeys(("d", "day"), 86_400),
}
_AMOUNT = rf"(\d{{1,6}}(?:\.\d+)?) *({'|'.join(sorted(_SECONDS_BY_UNIT, key=len, reverse=True))})"
_PLURAL = re.compile(r"(?<=[a-z]{2})s\b")
_LONGEST_SECONDS = 1e10


def read_search(since: str | None, tags: list[str]) -> Search:
    """Return the search that `--since` and `--tag` ask for, or end the command."""
    wanted_tags = _read_tags(tags)
    if since is None:
        return Search(tags=wanted_tags)
    duration = _PLURAL.sub("", since.strip().lower())
    if re.fullmatch(f"(?:{_AMOUNT} *)+", duration):
        seconds = sum(
            float(number) * _SECONDS_BY_UNIT[unit] for number, unit in re.findall(_AMOUNT, duration)
        )
        return Search(last_seconds=min(seconds, _LONGEST_SECONDS), tags=wanted_tags)
    try:
        moment = datetime.fromisoformat(since.strip().upper()).timestamp()  # without a zone, it is local time
    except (ValueError, OverflowError):
        fail(f"--since takes a duration such as 10m or 2h, or a time such as 2027-01-04T09:30, not {since!r}")
    return Search(since=min(max(moment, 0), _LONGEST_SECONDS), tags=wanted_tags)


def as_trace_id(given: str) -> str | None:
    """Return the trace id, or its first digits, that `--id` gives. Return None for a response id."""
    trace_id = given.lower()
    return trace_id if re.fullmatch("[0-9a-f]{4,32}", trace_id) else None


def _read_tags(options: list[str]) -> dict[str, str]:
    tags: dict[str, str] = {}
    for option in options:
        key, equals, value = as_typed(option).partition("=")
        if not key.strip() or not equals:
            fail(f"--tag takes KEY=VALUE, such as team=search, not {option!r}")
        if tags.setdefault(key.strip(), value) != value:
            fail(f"--tag gives {key} two values, and a request has only one; use --by {key} to compare them")
    return tags
