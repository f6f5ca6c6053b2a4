"""The targets that one request has lost, and what follows from them for its next attempt."""

import math

from foredraft.deployments.gateway.known_target import HEALTH_VERDICT_SECONDS
from foredraft.deployments.messages import RefusalError

MOST_ATTEMPTS = 3

# A request that an engine cannot run ends it before its first token. One such failure proves nothing, since
# others were waiting too. After a second, a third engine would only be lost as well. The requests that those
# engines were already decoding are not blamed, so they outlive the one that was the cause.
_MOST_ENGINES = 2
# Engines that fail together should be known to have failed before the request is blamed for the next one.
_SETTLING_SECONDS = 0.5
_PAUSE_SECONDS = 0.05  # after a call that was not taken

_ENGINES_FAILED = "Two engines failed as they began this request. It may be the cause, so it gets no third."


class Losses:
    """One request's record of its failed attempts. Times are those of the router's clock."""

    def __init__(self) -> None:
        self.lost_at: dict[str, float] = {}  # by replica
        self.not_before = -math.inf  # the earliest time for its next call
        self.waiting_since: float | None = None  # when the present attempt first looked for a target
        self._count = 0
        self._failed_engines: set[str] = set()

    def note_not_taken(self, now: float) -> None:
        """Note a call that reached no target, and so is no attempt."""
        self.not_before = now + _PAUSE_SECONDS

    def note_loss(self, replica: str, now: float) -> None:
        self._count += 1
        self.lost_at[replica] = now
        self.waiting_since = None

    def note_engine_failure(self, replica: str, now: float, is_suspect: bool) -> None:
        """Note that a loss was that of an engine, and whether the request may have been its cause."""
        self.not_before = now + _SETTLING_SECONDS
        if is_suspect:
            self._failed_engines.add(replica)

    def require_another_chance(self) -> None:
        """Raise `RefusalError` if the request seems to kill engines."""
        if len(self._failed_engines) >= _MOST_ENGINES:
            raise RefusalError(503, _ENGINES_FAILED)

    def allows(self, replica: str, now: float) -> bool:
        """Return whether the next attempt may go to this target.

        The last attempt does not return to one that has failed it, until Serve has had time to stop that.
        """
        is_last = self._count >= MOST_ATTEMPTS - 1
        return not is_last or now - self.lost_at.get(replica, -math.inf) > HEALTH_VERDICT_SECONDS
