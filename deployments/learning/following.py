"""Keep a Target or a Drafter replica on the version that the registry says is in use.

Each replica asks for itself, so one that starts later needs nothing more than one that was there. While the
registry is away, every replica keeps the version that it has.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from foredraft.cluster.versions import FIRST, FirstDrafts
from foredraft.deployments.background import FailureLog
from foredraft.deployments.learning.calling import RegistryLink
from foredraft.drafters.learning.messages import CheckIn, LocalVersion, VersionError, VersionName

POLL_SECONDS = 1
_RETRY_SECONDS = 30  # for a version that could not be taken

logger = logging.getLogger("ray.serve")


class VersionFollower:
    """One replica's follower. `use` loads a version, or raises `VersionError` and keeps the one before."""

    def __init__(
        self,
        registry: RegistryLink,
        replica: str,
        basis: str,
        private_directory: Path,
        use: Callable[[LocalVersion], Awaitable[None]],
        take_first_drafts: Callable[[], FirstDrafts] = FirstDrafts,
    ) -> None:
        self.version = LocalVersion()
        self._registry = registry
        self._replica = replica
        self._basis = basis
        self._directory = private_directory
        self._use = use
        self._take_first_drafts = take_first_drafts
        self._problem: str | None = None
        self._retry_at: dict[VersionName, float] = {}  # of the one that failed last
        self._log = FailureLog("Following the drafter's versions")

    async def keep_refreshing(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            await self.refresh()

    async def refresh(self) -> None:
        """Check in, and change the version if that is due. This never raises."""
        with self._log.guard():
            news = CheckIn(
                self._replica, self._basis, self.version.name, self._take_first_drafts(), self._problem
            )
            ruling = await self._registry.check_in(news)
            if ruling is None or ruling.version == self.version.name:
                self._problem = None
            elif time.monotonic() >= self._retry_at.get(ruling.version, 0):
                await self._try_to_change(ruling.version)

    async def _try_to_change(self, name: VersionName) -> None:
        file = self._directory / f"version-{name.number}-{name.digest}.safetensors"
        wanted = LocalVersion(name, None if name.number == FIRST else str(file))
        try:
            if wanted.file is not None:
                await asyncio.to_thread(file.write_bytes, await self._registry.weights(name))
            await self._use(wanted)
        except (VersionError, OSError) as error:
            self._problem = f"it keeps version {self.version.number}, and cannot take {name.number}: {error}"
            self._retry_at = {name: time.monotonic() + _RETRY_SECONDS}
            logger.warning("This replica's drafter: %s", self._problem)
            await asyncio.to_thread(_delete, wanted)
            return
        earlier = self.version
        self.version = wanted
        self._problem = None
        logger.info("Drafting with version %d.", name.number)
        await asyncio.to_thread(_delete, earlier)


def _delete(version: LocalVersion) -> None:
    if version.file is not None:
        Path(version.file).unlink(missing_ok=True)
