"""A compiled replay of requests on a fixed fleet, for sizing, which has to try millions of them many times.

It is `replica.py` with the gateway's routing and refusals, in arrays, and a test compares the two. There is
no shared clock: a replica is brought up to date only when the router looks at it.
"""

from typing import NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray

from foredraft.cluster.policies.acceptance import Floats
from foredraft.cluster.policies.routing import CANDIDATES, SLOWDOWN_PER_REQUEST

_NONE = -1  # in place of a request's index

_REPLICA = np.dtype(
    [
        ("busy_until", np.float64),  # when its present prefill, or run of rounds, ends
        ("prefilling", np.int64),  # the request, or `_NONE` while it decodes or is idle
        ("rounds_left", np.int64),  # of the present run
        ("round", np.int64),
        ("batch", np.int64),
        ("first_waiting", np.int64),
        ("last_waiting", np.int64),
        ("requests", np.int64),  # waiting or not
        ("prefill_seconds", np.float64),  # of those that have no first token yet
    ]
)


class Offered(NamedTuple):
    """Requests in order of arrival. Each array is [requests]."""

    arrived: Floats
    prefill_seconds: Floats
    rounds: NDArray[np.int64]


class Served(NamedTuple):
    """When each request got its first and its last token. Both are infinite for one that was refused."""

    first_token: Floats
    finished: Floats


def replay(work: Offered, round_seconds: Floats, replicas: int, room: int) -> Served:
    """Serve the requests. `round_seconds` is by batch size from 0, and the gateway takes `room` at a time."""
    count = len(work.arrived)
    table = np.zeros(replicas, _REPLICA)
    table["prefilling"] = _NONE
    table["first_waiting"] = _NONE
    served = Served(np.full(count, np.inf), np.full(count, np.inf))
    first_candidates = np.random.default_rng(0).integers(replicas, size=count)
    # Numba drops writes to an array that is reached through a tuple, so these go one by one.
    _serve(work, round_seconds, room, first_candidates, table, served.first_token, served.finished)
    return served


@numba.njit(cache=True)  # type: ignore[untyped-decorator]
def _serve(
    work: Offered,
    round_seconds: Floats,
    room: int,
    first_candidates: NDArray[np.int64],
    replicas: NDArray[np.void],
    first_token: Floats,
    finished: Floats,
) -> None:
    places = len(round_seconds) - 1
    mean_rounds = work.rounds.mean()
    batches = np.zeros((len(replicas), places), np.int64)  # the decoding requests, the next to finish last
    last_round = np.zeros(len(work.arrived), np.int64)  # of each request, in its replica's count
    next_waiting = np.full(len(work.arrived), _NONE)  # the request behind each in its replica's queue

    def begin_next(number: int, now: float) -> None:
        """Prefill if a request waits and the batch has room, and otherwise decode until one finishes."""
        replica = replicas[number]
        request = replica["first_waiting"]
        if request != _NONE and replica["batch"] < places:
            replica["first_waiting"] = next_waiting[request]
            replica["prefilling"] = request
            replica["busy_until"] = now + work.prefill_seconds[request]
        elif replica["batch"]:
            replica["rounds_left"] = last_round[batches[number, replica["batch"] - 1]] - replica["round"]
            replica["busy_until"] = now + replica["rounds_left"] * round_seconds[replica["batch"]]

    def advance(number: int, now: float) -> int:
        """Do a replica's work up to `now`, and return how many requests that finishes."""
        replica = replicas[number]
        before = replica["requests"]
        while replica["requests"] and replica["busy_until"] <= now:
            request = replica["prefilling"]
            if request != _NONE:
                first_token[request] = replica["busy_until"]
                last_round[request] = replica["round"] + work.rounds[request]
                place = replica["batch"]
                while place and last_round[batches[number, place - 1]] < last_round[request]:
                    batches[number, place] = batches[number, place - 1]
                    place -= 1
                batches[number, place] = request
                replica["batch"] += 1
                replica["prefill_seconds"] -= work.prefill_seconds[request]
                replica["prefilling"] = _NONE
            replica["round"] += replica["rounds_left"]
            replica["rounds_left"] = 0
            while replica["batch"] and last_round[batches[number, replica["batch"] - 1]] <= replica["round"]:
                replica["batch"] -= 1
                replica["requests"] -= 1
                finished[batches[number, replica["batch"]]] = replica["busy_until"]
            begin_next(number, replica["busy_until"])
        return int(before - replica["requests"])

    def submit(number: int, request: int, now: float) -> None:
        replica = replicas[number]
        if replica["first_waiting"] == _NONE:
            replica["first_waiting"] = request
        else:
            next_waiting[replica["last_waiting"]] = request
        replica["last_waiting"] = request
        replica["prefill_seconds"] += work.prefill_seconds[request]
        replica["requests"] += 1
        if replica["requests"] == 1:
            begin_next(number, now)
        elif replica["rounds_left"] and replica["batch"] < places:  # The run stops after its present round.
            seconds = round_seconds[replica["batch"]]
            rounds_not_begun = int((replica["busy_until"] - now) / seconds)
            replica["rounds_left"] -= rounds_not_begun
            replica["busy_until"] -= rounds_not_begun * seconds

    def expected_seconds(number: int) -> float:
        replica = replicas[number]
        batches_ahead = max((replica["requests"] + 1) / places, 1)
        pace = round_seconds[min(replica["requests"] + 1, places)] * (
            1 + SLOWDOWN_PER_REQUEST * replica["requests"]
        )
        return float(replica["prefill_seconds"] + batches_ahead * mean_rounds * pace)

    admitted = 0
    for request in range(len(work.arrived)):
        now = work.arrived[request]
        soonest = 0
        soonest_seconds = np.inf
        for offset in range(min(CANDIDATES, len(replicas))):
            number = (first_candidates[request] + offset) % len(replicas)
            admitted -= advance(number, now)
            seconds = expected_seconds(number)
            if seconds < soonest_seconds:
                soonest = number
                soonest_seconds = seconds
        if admitted < room:
            admitted += 1
            submit(soonest, request, now)
    for number in range(len(replicas)):
        advance(number, np.inf)
