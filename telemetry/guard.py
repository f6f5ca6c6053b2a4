"""Keep background work going through its own failures, and tell the log of them without flooding it."""

import logging
import math
import time
from types import TracebackType

_SECONDS_BETWEEN_LOGS = 60


class Guard:
    """A reusable `with` block that swallows an exception, counts it, and logs at most one a minute.

    `consequence` says what a failure costs, and begins the line in the log.
    """

    def __init__(self, logger: logging.Logger, consequence: str) -> None:
        self.failures = 0
        self._logger = logger
        self._consequence = consequence
        self._logged_at = -math.inf

    def __enter__(self) -> None:
        return

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        if not isinstance(error, Exception):  # a cancellation or an exit must pass
            return False
        self.count_failure(error)
        return True

    def count_failure(self, error: Exception | None = None) -> None:
        """Count a failure that did not happen inside the block."""
        self.failures += 1
        now = time.monotonic()
        if now - self._logged_at >= _SECONDS_BETWEEN_LOGS:
            self._logged_at = now
            self._logger.warning("%s (%d so far).", self._consequence, self.failures, exc_info=error)
