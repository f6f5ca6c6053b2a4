"""The `timeout` argument, which means what it means in OpenAI's client."""

import math
from typing import Protocol, runtime_checkable

import httpx2

from foredraft.errors import RequestError

DEFAULT_TIMEOUT = httpx2.Timeout(600, connect=5)


@runtime_checkable
class TimeoutByPhase(Protocol):
    """A `Timeout` of httpx, or of httpx2, which is the one that OpenAI's package exports."""

    connect: float | None
    read: float | None
    write: float | None
    pool: float | None


def read_timeout(given: object) -> httpx2.Timeout:
    """Return the limit of each kind of wait. A number sets them all, and None lifts them all."""
    if isinstance(given, TimeoutByPhase):
        return httpx2.Timeout(
            connect=_seconds(given.connect),
            read=_seconds(given.read),
            write=_seconds(given.write),
            pool=_seconds(given.pool),
        )
    return httpx2.Timeout(_seconds(given))


def _seconds(given: object) -> float | None:
    if given is None or given == math.inf:
        return None
    if isinstance(given, int | float) and given > 0:
        return float(given)
    raise RequestError(f"timeout: got {given!r}; pass seconds above zero, an httpx.Timeout or None")
