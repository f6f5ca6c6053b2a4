"""Ray Serve's part in autoscaling, which a test holds equal to Ray's own code."""

import math
from collections import deque
from statistics import fmean

_LOOK_BACK_SECONDS = 30  # its default


class Delays:
    """A change takes effect once it has been asked for, in one direction, for the whole delay."""

    def __init__(self, up: float, down: float) -> None:
        self._delays = {1: up, -1: down}
        self._direction, self._since = 0, 0.0

    def apply(self, desired: int, wanted: int, now: float) -> int:
        direction = (desired > wanted) - (desired < wanted)
        if direction != self._direction:
            self._direction, self._since = direction, now
        if direction and now - self._since >= self._delays[direction]:
            self._direction = 0
            return desired
        return wanted


class RequestCount:
    """Its default policy."""

    def __init__(self, target_ongoing_requests: float) -> None:
        self._target = target_ongoing_requests
        self._samples: deque[tuple[float, int]] = deque()

    def desired(self, ongoing: int, now: float) -> int:
        self._samples.append((now, ongoing))
        while now - self._samples[0][0] > _LOOK_BACK_SECONDS:
            self._samples.popleft()
        return math.ceil(fmean(count for _, count in self._samples) / self._target)
