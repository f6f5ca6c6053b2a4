"""How often a stream sends a message.

Each message takes time in the gateway and in Serve's proxy, and on a CPU that time is the model's too. So a
stream gathers events between messages, for as long as it takes to send one message to every other stream.
"""

import contextlib
import os
from collections import Counter
from collections.abc import Iterator, Mapping

# How a request came in. Each of Serve's own proxies is known by its address.
Entry = str
OVER_RAY: Entry = "ray"  # from the Python client
FROM_HAPROXY: Entry = "haproxy"

# What a core can send with time to spare, unless `limits.stream_messages_per_second` is set.
MESSAGES_PER_SECOND_THROUGH_RAY = 1000
MESSAGES_PER_SECOND_TO_HAPROXY = 4000
_MESSAGES_PER_SECOND_BESIDE_A_MODEL = 8
_LONGEST_PAUSE_SECONDS = 0.5

_HAPROXY_VARIABLE = "RAY_SERVE_ENABLE_HA_PROXY"


def uses_haproxy() -> bool:
    """Return whether this process's cluster has HAProxy in place of Serve's own proxies."""
    return os.environ.get(_HAPROXY_VARIABLE) == "1"


def entry_of(server: tuple[str, int | None] | None) -> Entry:
    """Return the entry of an HTTP request, given the `server` of its ASGI scope."""
    return FROM_HAPROXY if uses_haproxy() else f"proxy {server}"


class Pacer:
    """The count of one gateway's streams, over all of its models, from which their pauses follow."""

    def __init__(self) -> None:
        self._streams: dict[str, Counter[Entry]] = {}  # by application
        self._streams_elsewhere: dict[str, Mapping[Entry, int]] = {}  # the same, in other gateways
        self._by_entry: Counter[Entry] = Counter()
        self._by_entry_elsewhere: Counter[Entry] = Counter()
        self._total = 0

    @contextlib.contextmanager
    def counting(self, app: str, entry: Entry) -> Iterator[None]:
        """Count a stream for the length of the `with` block."""
        self._count(app, entry, 1)
        try:
            yield
        finally:
            self._count(app, entry, -1)

    def proxied_streams(self, app: str) -> dict[Entry, int]:
        """Return an application's streams through each of Serve's proxies, which gateways may share."""
        streams = self._streams.get(app, Counter())
        return {entry: count for entry, count in streams.items() if count and _is_a_proxy(entry)}

    def note_elsewhere(self, app: str, proxied_streams: Mapping[Entry, int]) -> None:
        """Take the sum of what `proxied_streams` gives in the other gateways."""
        self._by_entry_elsewhere.subtract(self._streams_elsewhere.get(app, {}))
        self._by_entry_elsewhere.update(proxied_streams)
        self._streams_elsewhere[app] = proxied_streams

    def pause(self, app: str, entry: Entry, on_cpu: bool, messages_per_second: float | None) -> float:
        """Return the seconds for which a stream gathers events. A lone one from a GPU never waits."""
        if messages_per_second is not None:
            seconds = (self._total - 1) / messages_per_second
        elif on_cpu:
            seconds = sum(self._streams.get(app, {}).values()) / _MESSAGES_PER_SECOND_BESIDE_A_MODEL
        else:
            seconds = max(self._seconds_in_the_gateway(entry), self._seconds_in_the_proxy(entry))
        return min(max(seconds, 0), _LONGEST_PAUSE_SECONDS)

    def _count(self, app: str, entry: Entry, change: int) -> None:
        self._streams.setdefault(app, Counter())[entry] += change
        self._by_entry[entry] += change
        self._total += change

    def _seconds_in_the_gateway(self, entry: Entry) -> float:
        """Return how long this gateway takes over one message for each of its other streams."""
        to_haproxy = self._by_entry[FROM_HAPROXY]
        through_ray = self._total - to_haproxy
        if entry == FROM_HAPROXY:
            to_haproxy -= 1
        else:
            through_ray -= 1
        return to_haproxy / MESSAGES_PER_SECOND_TO_HAPROXY + through_ray / MESSAGES_PER_SECOND_THROUGH_RAY

    def _seconds_in_the_proxy(self, entry: Entry) -> float:
        """Return the same for the stream's proxy, which is one process however many gateways it feeds."""
        if not _is_a_proxy(entry):
            return 0
        other_streams = self._by_entry[entry] + self._by_entry_elsewhere[entry] - 1
        return other_streams / MESSAGES_PER_SECOND_THROUGH_RAY


def _is_a_proxy(entry: Entry) -> bool:
    return entry not in (OVER_RAY, FROM_HAPROXY)
