"""Send a request to the replica on which it should finish soonest."""

import math
import statistics
from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from foredraft.cluster.policies.capacity import Speed

_WORTH_STAYING = 1.1  # a conversation stays with its cache if that is at most this much slower
_UNKNOWN = Speed(0.02, 0.0005, 1e-4, 200, 256)  # when no replica has been measured, only backlogs differ
_CANDIDATES = 8
_STALE_SECONDS = 10  # without a request, after which a replica's own speed is no longer trusted
_PIECE = 256  # characters or token ids
_MOST_PREFIXES, _MOST_PIECES, _MOST_HOMES = 200_000, 256, 8


@dataclass(slots=True)
class Backlog:
    """One replica, as the router sees it."""

    speed: Speed | None = None
    requests: int = 0
    prompt_tokens: float = 0  # of those that have no first token yet
    used_at: float = 0  # when it last had a request


class Route(NamedTuple):
    replica: str
    reason: str  # shortest wait, or cached prefix
    seconds: float


def expected_seconds(backlog: Backlog, speed: Speed, prompt_tokens: float, output_tokens: float) -> float:
    """The prompts ahead, any wait for a place in the batch, then its own tokens at the pace of that batch."""
    others = backlog.requests
    if (beyond := others + 1 - speed.max_batch) > 0:
        others, output_tokens = (
            others - beyond,
            output_tokens + beyond / speed.max_batch * speed.output_tokens,
        )
    # Requests also count for themselves, so that replicas on which they seem free still take turns.
    pace = (speed.token_seconds + speed.token_seconds_per_request * others) * (1 + 0.002 * others)
    return (backlog.prompt_tokens + prompt_tokens) * speed.prefill_token_seconds + pace * output_tokens


def usual_speed(backlogs: Iterable[Backlog]) -> Speed:
    """The fleet's mean reply length, at its best pace: an unmeasured replica gets this, and so is tried."""
    if not (known := [backlog.speed for backlog in backlogs if backlog.speed]):
        return _UNKNOWN
    fastest = min(known, key=lambda speed: speed.token_seconds)
    return replace(fastest, output_tokens=statistics.fmean([speed.output_tokens for speed in known]))


def replace_stale_speeds(pool: Collection[Backlog], now: float) -> None:
    """Give the pool's best speed to each of its replicas that has been left idle.

    Only requests measure a replica. One that was slow for a moment, as in its first rounds, would otherwise
    get no more, and so would seem slow for good.
    """
    speeds = [backlog.speed for backlog in pool if backlog.speed]
    best = min(speeds, key=lambda speed: speed.token_seconds, default=None)
    for backlog in pool:
        if backlog.requests:
            backlog.used_at = now
        elif now - backlog.used_at > _STALE_SECONDS:
            backlog.speed = best


def candidates(names: Sequence[str], draw: float) -> Sequence[str]:
    """A few replicas from a random place on, given a `draw` below 1. The best of a few is nearly the best."""
    if len(names) <= _CANDIDATES:
        return names
    first = int(draw * len(names)) - len(names)
    return [names[index] for index in range(first, first + _CANDIDATES)]


def route(
    backlogs: Mapping[str, Backlog],
    names: Iterable[str],
    usual: Speed,
    prompt_tokens: float,
    max_tokens: float,
    cached: Mapping[str, float],
) -> Route:
    """Among `names` and those of `cached`, with the prompt's tokens that each is thought to hold."""
    output, best, shortest = min(usual.output_tokens, max_tokens), "", math.inf
    for name in names:
        backlog = backlogs[name]
        if (wait := expected_seconds(backlog, backlog.speed or usual, prompt_tokens, output)) < shortest:
            best, shortest = name, wait
    homes = [
        (
            -tokens,
            expected_seconds(backlogs[name], backlogs[name].speed or usual, prompt_tokens - tokens, output),
            name,
        )
        for name, tokens in cached.items()
    ]
    for _, wait, name in sorted(homes):
        if wait <= _WORTH_STAYING * shortest:
            return Route(name, "cached prefix", wait)
    return Route(best, "shortest wait", shortest)


def prefixes(parts: Sequence[str | tuple[int, ...]], scope: str = "") -> list[tuple[int, int]]:
    """(digest, tokens) of growing prefixes, within each message and at its end. Tokens are estimated."""
    found, digest, tokens = [], hash(scope), 0
    for part in parts:
        for start in range(0, len(part), _PIECE):
            piece = part[start : start + _PIECE]
            digest, tokens = (
                hash((digest, piece)),
                tokens + (len(piece) // 4 if isinstance(piece, str) else len(piece)),
            )
            found.append((digest, tokens))
    return found[: _MOST_PIECES // 2] + found[_MOST_PIECES // 2 :][-_MOST_PIECES // 2 :]


class PrefixHomes:
    """Which replicas were lately sent each prefix. It keeps digests, and no text."""

    def __init__(self) -> None:
        self._homes: OrderedDict[int, tuple[str, ...]] = OrderedDict()

    def cached(self, found: Sequence[tuple[int, int]]) -> dict[str, float]:
        return {name: tokens for digest, tokens in found for name in self._homes.get(digest, ())}

    def remember(self, found: Sequence[tuple[int, int]], replica: str) -> None:
        for digest, _ in found:
            others = [name for name in self._homes.pop(digest, ()) if name != replica]
            self._homes[digest] = (replica, *others[: _MOST_HOMES - 1])
        while len(self._homes) > _MOST_PREFIXES:
            self._homes.popitem(last=False)
