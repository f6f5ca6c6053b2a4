"""Have one target try a version before the others do, since a failed change may cost a target."""

import math

from foredraft.drafters.learning.messages import VersionName

_TRIAL_SECONDS = 60  # after which another target tries, if the first has not come to have the version


class FirstTries:
    """Which target is trying the version in use, until one has it."""

    def __init__(self) -> None:
        self._version = VersionName()
        self._is_proven = True
        self._replica = ""
        self._since = -math.inf

    def may_take(self, replica: str, has: VersionName, in_use: VersionName, now: float) -> bool:
        """Note the version that a target `has`, and return whether it may be told of the one in use."""
        if in_use != self._version:
            self._version = in_use
            self._is_proven = False
            self._since = -math.inf
        if has == in_use:
            self._is_proven = True
        if not self._is_proven and now - self._since >= _TRIAL_SECONDS:
            self._replica = replica
            self._since = now
        return self._is_proven or replica == self._replica
