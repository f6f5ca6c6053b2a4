"""Send a request to the replica on which it should finish soonest.

`expected_seconds` predicts a request's time on one replica, from that replica's measured speed and the work
that it already has. `route` compares replicas by it, and favours one that has the prompt's prefix in its
cache. `prefixes` and `PrefixIndex` keep track of which replicas those are. Their digests are the same in
every process, so that gateways can tell each other of them.
"""

import hashlib
import math
import statistics
import zlib
from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import NamedTuple

from foredraft.cluster.policies.capacity import Speed

CANDIDATES = 8  # the replicas that are compared for one request
_CACHED_SLOWDOWN = 1.1  # A conversation stays with its cache if that is at most this much slower.
_STALE_SECONDS = 10  # without a request, after which a replica's own speed is no longer trusted
# Each request slows the pace by at least this share, so that replicas on which requests seem free take turns.
SLOWDOWN_PER_REQUEST = 0.002
# Until a replica has been measured, all are taken to have this speed, and only their backlogs differ.
_UNMEASURED_SPEED = Speed(
    token_seconds=0.02,
    token_seconds_per_request=0.0005,
    prefill_token_seconds=1e-4,
    output_tokens=200,
    max_batch=256,
)

_PREFIX_STEP = 256  # the characters or token ids from one prefix of a prompt to the next
_CHARACTERS_PER_TOKEN = 4
_DIGEST_BYTES = 8
_END_OF_PIECE = b"\xff"  # which no text has in UTF-8
_PREFIXES_AT_EACH_END = 128  # Of a long prompt, only so many of the shortest and of the longest are kept.
_MOST_PREFIXES = 200_000  # that are remembered in all
_MOST_REPLICAS_PER_PREFIX = 8

# A prefix of a prompt: its digest, and its estimated number of tokens.
Prefix = tuple[int, int]


@dataclass(slots=True)
class Backlog:
    """One replica as the router sees it: its speed, and the work that it has been sent."""

    speed: Speed | None = None  # None until it has been measured
    requests: int = 0
    prompt_tokens: float = 0  # of the requests that have no first token yet
    used_at: float = 0  # when it last had a request


class Route(NamedTuple):
    """The replica that a request goes to, the reason, and the time that it should take there."""

    replica: str
    reason: str  # `shortest wait`, `cached prefix` or `prefix's home`
    seconds: float


def expected_seconds(backlog: Backlog, speed: Speed, prompt_tokens: float, output_tokens: float) -> float:
    """Return how long a new request would take on a replica.

    It waits for the prompts ahead of it and its own, then for a place if the batch is full, and then its own
    tokens come at the pace of that batch.
    """
    batch_mates = backlog.requests
    overflow = backlog.requests + 1 - speed.max_batch
    if overflow > 0:
        batch_mates -= overflow
        # A full batch frees all of its places once in a mean reply, so the wait can be counted in tokens.
        output_tokens += overflow / speed.max_batch * speed.output_tokens
    pace = speed.token_seconds + speed.token_seconds_per_request * batch_mates
    pace *= 1 + SLOWDOWN_PER_REQUEST * batch_mates
    prefill_seconds = (backlog.prompt_tokens + prompt_tokens) * speed.prefill_token_seconds
    return prefill_seconds + pace * output_tokens


def _measured_speeds(backlogs: Iterable[Backlog]) -> list[Speed]:
    return [backlog.speed for backlog in backlogs if backlog.speed]


def usual_speed(backlogs: Iterable[Backlog]) -> Speed:
    """Return the fleet's best speed, with its mean reply length.

    An unmeasured replica is taken to have this speed, so that it gets tried.
    """
    speeds = _measured_speeds(backlogs)
    if not speeds:
        return _UNMEASURED_SPEED
    fastest = min(speeds, key=attrgetter("token_seconds"))
    mean_output_tokens = statistics.fmean([speed.output_tokens for speed in speeds])
    return replace(fastest, output_tokens=mean_output_tokens)


def replace_stale_speeds(pool: Collection[Backlog], now: float) -> None:
    """Give the pool's best speed to each of its replicas that has been left idle.

    Only requests measure a replica. One that was slow for a moment, as in its first rounds, would otherwise
    get no more, and so would seem slow for good.
    """
    fastest = min(_measured_speeds(pool), key=attrgetter("token_seconds"), default=None)
    for backlog in pool:
        if backlog.requests:
            backlog.used_at = now
        elif now - backlog.used_at > _STALE_SECONDS:
            backlog.speed = fastest


def candidates(names: Sequence[str], draw: float) -> Sequence[str]:
    """Return a few consecutive replicas, from the place that a random `draw` in [0, 1) picks.

    The best of a few is nearly the best of all, and costs the same to find in a fleet of any size.
    """
    if len(names) <= CANDIDATES:
        return names
    first = int(draw * len(names)) - len(names)  # A negative index lets the run wrap round the end.
    return [names[index] for index in range(first, first + CANDIDATES)]


def route(
    backlogs: Mapping[str, Backlog],
    names: Iterable[str],
    usual: Speed,
    prompt_tokens: float,
    max_tokens: float,
    cached: Mapping[str, float],
    home: str | None = None,
) -> Route:
    """Choose a replica for a request, among `names` and the keys of `cached`.

    `cached` says how many of the prompt's tokens each replica is thought to hold. `usual` is what
    `usual_speed` returned. `home` is a replica to prefer as if it held the prefix, though none is known to.
    """
    output_tokens = min(usual.output_tokens, max_tokens)
    soonest = ""
    soonest_seconds = math.inf
    for name in names:
        backlog = backlogs[name]
        seconds = expected_seconds(backlog, backlog.speed or usual, prompt_tokens, output_tokens)
        if seconds < soonest_seconds:
            soonest = name
            soonest_seconds = seconds

    # Of the replicas that hold a prefix and are not much slower, the longest prefix wins, and then the time.
    holders = []
    for name, cached_tokens in cached.items():
        backlog = backlogs[name]
        uncached_tokens = prompt_tokens - cached_tokens
        seconds = expected_seconds(backlog, backlog.speed or usual, uncached_tokens, output_tokens)
        if seconds <= _CACHED_SLOWDOWN * soonest_seconds:
            holders.append((-cached_tokens, seconds, name))
    if holders:
        _, seconds, name = min(holders)
        return Route(name, "cached prefix", seconds)
    if home is not None:
        backlog = backlogs[home]
        seconds = expected_seconds(backlog, backlog.speed or usual, prompt_tokens, output_tokens)
        if seconds <= _CACHED_SLOWDOWN * soonest_seconds:
            return Route(home, "prefix's home", seconds)
    return Route(soonest, "shortest wait", soonest_seconds)


def prefixes(parts: Sequence[str | tuple[int, ...]], scope: str = "") -> list[Prefix]:
    """Return ever longer prefixes of a prompt, which end within each message and at its end.

    Each of the `parts` is a message's text, or token ids. Prompts of different `scope` share no prefix.
    """
    found = []
    hasher = hashlib.blake2b(_as_bytes(scope), digest_size=_DIGEST_BYTES)
    tokens = 0
    for part in parts:
        items_per_token = _CHARACTERS_PER_TOKEN if isinstance(part, str) else 1
        for start in range(0, len(part), _PREFIX_STEP):
            piece = part[start : start + _PREFIX_STEP]
            hasher.update(_END_OF_PIECE + _as_bytes(piece))
            tokens += len(piece) // items_per_token
            found.append((int.from_bytes(hasher.digest()), tokens))
    del found[_PREFIXES_AT_EACH_END:-_PREFIXES_AT_EACH_END]
    return found


def _as_bytes(piece: str | tuple[int, ...]) -> bytes:
    text = piece if isinstance(piece, str) else repr(piece)
    return text.encode(errors="surrogatepass")


def landmarks(found: Sequence[Prefix]) -> list[Prefix]:
    """Return the few of a prompt's prefixes that are worth telling other gateways of.

    The next turn of a conversation has the last one. A prompt that shares only a beginning has one that is at
    least half as long as that.
    """
    numbered = enumerate(found, start=1)
    return [prefix for number, prefix in numbered if number.bit_count() == 1 or number == len(found)]


def home_of(prefix: Prefix, names: Iterable[str]) -> str:
    """Return the replica that every gateway picks for this prefix. Few picks change when the replicas do."""
    digest, _ = prefix
    return max(names, key=lambda name: hash((digest, zlib.crc32(name.encode()))))  # integers are not salted


class PrefixIndex:
    """A record of which replicas were lately sent each prefix. It keeps digests, and no text."""

    def __init__(self) -> None:
        # By digest, the least recently used first. Each prefix's replicas have the latest first.
        self._replicas: OrderedDict[int, tuple[str, ...]] = OrderedDict()

    def cached(self, found: Sequence[Prefix]) -> dict[str, float]:
        """Return, by replica, the tokens of the longest of a prompt's prefixes that it was sent."""
        longest: dict[str, float] = {}
        for digest, tokens in found:
            for replica in self._replicas.get(digest, ()):
                longest[replica] = tokens
        return longest

    def remember(self, found: Sequence[Prefix], replica: str) -> None:
        """Record that a prompt with these prefixes was sent to a replica."""
        for digest, _ in found:
            earlier = self._replicas.pop(digest, ())
            others = [name for name in earlier if name != replica]
            self._replicas[digest] = (replica, *others[: _MOST_REPLICAS_PER_PREFIX - 1])
        while len(self._replicas) > _MOST_PREFIXES:
            self._replicas.popitem(last=False)
