"""The Registry deployment: the directory of versions, on the head node, and the say on which is in use.

It is apart from the Trainer, which may die or move to another node at no cost to the versions. Weights reach
the other nodes through Ray's object store.
"""

import asyncio

import ray
from prometheus_client import CollectorRegistry
from ray import serve

from foredraft.cluster.config import Learning
from foredraft.cluster.config.live import Settings
from foredraft.cluster.status import LearningStatus
from foredraft.deployments import ray_internals
from foredraft.deployments.background import FailureLog
from foredraft.deployments.exposition import Exposition, expose
from foredraft.deployments.launch import Launch
from foredraft.deployments.learning.metrics import LearningMetrics
from foredraft.drafters.learning.keeper import Keeper
from foredraft.drafters.learning.learner import CheckpointFiles
from foredraft.drafters.learning.messages import Candidate, CheckIn, Ruling, VersionName, basis_of

_MAINTAIN_SECONDS = 2


class Registry:
    """A Serve replica around a `Keeper`. It starts even if its directory cannot be used, and says so."""

    async def __init__(self, launch: Launch) -> None:  # type: ignore[misc]  # Serve awaits it
        context = serve.get_replica_context()
        self._id = context.replica_id.unique_id
        self._labels = {"application": context.app_name, "deployment": launch.spec.name, "replica": self._id}
        self._launch = launch.with_settings(ray_internals.starting_user_config())
        directory = launch.base / self._learning.directory.expanduser()
        self._keeper = Keeper(directory, basis_of(self._launch.config), self._learning.keep)
        self._shared: dict[
            VersionName, ray.ObjectRef[CheckpointFiles]
        ] = {}  # the one that was asked for last
        self._sharing = asyncio.Lock()
        self._collectors = CollectorRegistry()
        self._metrics = LearningMetrics(self._collectors)
        await asyncio.to_thread(self._keeper.maintain)
        self._maintaining = asyncio.create_task(self._keep_maintaining())

    @property
    def _learning(self) -> Learning:
        assert self._launch.config.learning is not None
        return self._launch.config.learning

    async def _keep_maintaining(self) -> None:
        log = FailureLog("Keeping the drafter's versions")
        while True:
            with log.guard():
                await asyncio.to_thread(self._keeper.maintain)
                self._report_metrics()
            await asyncio.sleep(_MAINTAIN_SECONDS)

    def _report_metrics(self) -> None:
        keeper = self._keeper
        self._metrics.report(keeper.status(self._id), keeper.promotions, keeper.rollbacks)

    async def reconfigure(self, settings: Settings) -> None:
        """Take new live settings. Serve calls this after the constructor, and whenever they change."""
        self._launch = self._launch.with_settings(settings)
        self._keeper.keep = self._learning.keep

    async def check_in(self, news: CheckIn) -> Ruling | None:
        return self._keeper.check_in(news)

    async def recover(self, name: VersionName, files: CheckpointFiles) -> None:
        await asyncio.to_thread(self._keeper.recover, name, files)

    async def checkpoint(self, name: VersionName) -> "list[ray.ObjectRef[CheckpointFiles]]":
        """Return a reference to a version, in a list so that Serve does not fetch that itself."""
        async with self._sharing:
            if name not in self._shared:
                files = await asyncio.to_thread(self._keeper.checkpoint, name)
                self._shared = {name: await asyncio.to_thread(ray.put, files)}
            return [self._shared[name]]

    async def promote(self, candidate: Candidate) -> VersionName:
        return await asyncio.to_thread(self._keeper.promote, candidate)

    async def pin(self, number: int | None) -> int:
        return await asyncio.to_thread(self._keeper.pin, number)

    async def roll_back(self) -> int:
        return await asyncio.to_thread(self._keeper.roll_back)

    async def status(self) -> LearningStatus:
        return self._keeper.status(self._id)

    async def metrics(self) -> Exposition:
        self._report_metrics()
        return expose(self._id, self._collectors.collect(), self._labels)

    def __del__(self) -> None:
        """Write the ledger, and leave the directory to the next replica."""
        self._keeper.close()
