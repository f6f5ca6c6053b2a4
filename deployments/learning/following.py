"""Keep a Target or a Drafter replica on the version that the registry says is in use.

Each replica asks for itself, so one that starts later needs nothing more than one that was there. While the
registry is away, every replica keeps the version that it has.
"""

import asyncio
import logging
import shutil
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from foredraft.cluster.versions import FIRST, FirstDrafts
from foredraft.deployments.background import FailureLog
from foredraft.deployments.learning.calling import RegistryLink
from foredraft.drafters.checkpoints.headers import SINGLE_FILE
from foredraft.drafters.learning.learner import CheckpointFiles
from foredraft.drafters.learning.messages import (
    CheckIn,
    HalfLoadedError,
    LocalVersion,
    Ruling,
    VersionError,
    VersionName,
)
from foredraft.drafters.learning.store import read_checkpoint, write_checkpoint

POLL_SECONDS = 1
_RETRY_SECONDS = 30  # for a version that could not be taken

logger = logging.getLogger("ray.serve")


class VersionFollower:
    """One replica's follower. `use` loads a version, or raises `VersionError`."""

    def __init__(
        self,
        registry: RegistryLink,
        replica: str,
        basis: str,
        private_directory: Path,
        use: Callable[[LocalVersion], Awaitable[None]],
        take_first_drafts: Callable[[], FirstDrafts] = FirstDrafts,
        is_dear: bool = False,
    ) -> None:
        self.version = LocalVersion()
        self._registry = registry
        self._replica = replica
        self._basis = basis
        self._directory = private_directory
        self._use = use
        self._take_first_drafts = take_first_drafts
        self._is_dear = is_dear
        self._problem: str | None = None
        self._spoilt_by: VersionName | None = None
        self._retry_at: dict[VersionName, float] = {}  # of the one that failed last
        self._log = FailureLog("Following the drafter's versions")

    async def keep_refreshing(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            await self.refresh()

    async def refresh(self) -> None:
        """Check in, and do what the registry says. This never raises."""
        with self._log.guard():
            ruling = await self._check_in()
            if ruling is None:
                return
            if ruling.wants_a_copy:
                files = await asyncio.to_thread(read_checkpoint, self._folder(self.version.name))
                await self._registry.recover(self.version.name, files)
            elif ruling.version == self.version.name:
                self._problem = None
            elif self._spoilt_by is None and time.monotonic() >= self._retry_at.get(ruling.version, 0):
                await self._try_to_change(ruling.version)
                await self._check_in()  # other targets wait to hear how that went

    async def _check_in(self) -> Ruling | None:
        news = CheckIn(
            replica=self._replica,
            basis=self._basis,
            version=self.version.name,
            first_drafts=self._take_first_drafts(),
            problem=self._problem,
            spoilt_by=self._spoilt_by,
            is_dear=self._is_dear,
        )
        return await self._registry.check_in(news)

    async def _try_to_change(self, name: VersionName) -> None:
        folder = self._folder(name)
        wanted = LocalVersion(name, None if name.number == FIRST else str(folder / SINGLE_FILE))
        try:
            if wanted.file is not None:
                await asyncio.to_thread(_keep_copy, folder, await self._registry.checkpoint(name))
            await self._use(wanted)
        except (VersionError, OSError) as error:
            self._problem = f"it cannot take version {name.number}: {error}"
            self._retry_at = {name: time.monotonic() + _RETRY_SECONDS}
            if isinstance(error, HalfLoadedError):
                self._spoilt_by = name
            logger.warning("This replica's drafter: %s", self._problem)
            await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)
            return
        earlier = self._folder(self.version.name)
        self.version = wanted
        self._problem = None
        logger.info("Drafting with version %d.", name.number)
        await asyncio.to_thread(shutil.rmtree, earlier, ignore_errors=True)

    def _folder(self, name: VersionName) -> Path:
        return self._directory / f"v{name.number}-{name.digest}"


def _keep_copy(folder: Path, files: CheckpointFiles) -> None:
    folder.mkdir(exist_ok=True)
    write_checkpoint(folder, files)
