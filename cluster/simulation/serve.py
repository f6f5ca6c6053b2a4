"""Ray Serve's part in autoscaling, for the simulator. A test holds it equal to Ray's own code."""

import math
from collections import deque
from statistics import fmean
from typing import Literal

_LOOK_BACK_SECONDS = 30  # Serve's default


class Delays:
    """Serve's delays: a change takes effect once it has been asked for, in one direction, for long enough."""

    def __init__(self, up: float, down: float) -> None:
        self._delays = {"up": up, "down": down}
        self._direction: Literal["up", "down"] | None = None  # of the change that is being asked for
        self._asked_since = 0.0

    def apply(self, desired: int, wanted: int, now: float) -> int:
        """Return the number of replicas to have: the policy's `desired`, or as yet the earlier `wanted`."""
        if desired == wanted:
            self._direction = None
            return wanted
        direction: Literal["up", "down"] = "up" if desired > wanted else "down"
        if direction != self._direction:
            self._direction = direction
            self._asked_since = now
        if now - self._asked_since < self._delays[direction]:
            return wanted
        self._direction = None
        return desired if wanted == 1 else max(desired, 1)  # Only a pool of one goes to zero.


def damped(desired: float, running: int, factor: float) -> int:
    """Return the replicas that Serve asks for if its `upscaling_factor` and `downscaling_factor` are this."""
    if not running:
        return math.ceil(desired)
    replicas = math.ceil(running + factor * (desired - running))
    return running - 1 if math.ceil(desired) < running == replicas else replicas


class RequestCount:
    """Serve's default policy, which wants one replica for every so many ongoing requests."""

    def __init__(self, target_ongoing_requests: float) -> None:
        self._requests_per_replica = target_ongoing_requests
        self._times: deque[float] = deque()
        self._counts: deque[int] = deque()

    def desired(self, ongoing: int, now: float) -> int:
        """Record the pool's ongoing requests, and return the replicas that their recent mean needs."""
        return math.ceil(self.fraction(ongoing, now))

    def fraction(self, ongoing: int, now: float) -> float:
        """Do the same, without rounding up."""
        self._times.append(now)
        self._counts.append(ongoing)
        while now - self._times[0] > _LOOK_BACK_SECONDS:
            self._times.popleft()
            self._counts.popleft()
        return fmean(self._counts) / self._requests_per_replica
