"""The Trainer deployment: a `Coach` on a thread, between the targets' examples and the registry.

Serve takes an application down for a deployment that cannot start. So this one always starts, and reports a
learner that fails as a problem while it tries again.
"""

import asyncio
import logging
import os
import threading
from contextlib import ExitStack, closing
from importlib import import_module

import numpy as np
from ray import serve
from ray.serve.handle import DeploymentHandle

from foredraft.cluster.config import Learning
from foredraft.cluster.config.live import Settings
from foredraft.cluster.status import TrainerReport
from foredraft.deployments import ray_internals
from foredraft.deployments.background import FailureLog
from foredraft.deployments.launch import Launch
from foredraft.deployments.learning.calling import RegistryLink
from foredraft.deployments.learning.following import POLL_SECONDS
from foredraft.deployments.learning.priority import yield_to_serving
from foredraft.deployments.learning.workers import WorkerGroup
from foredraft.deployments.messages import BYTES_PER_MEGABYTE
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.learning.buffer import BufferLimits
from foredraft.drafters.learning.coach import Coach, Judgement
from foredraft.drafters.learning.examples import Encoded
from foredraft.drafters.learning.learner import CheckpointFiles, Learner
from foredraft.drafters.learning.messages import Candidate, CheckIn, Ruling, VersionName, basis_of
from foredraft.drafters.training_packages import use_training_packages
from foredraft.engine.causes import cause_of
from foredraft.engine.launch.options import pool_environment

_HELD_OUT_REQUESTS = 64
_RETRY_SECONDS = 30
_STOP_SECONDS = 10

logger = logging.getLogger("ray.serve")


class _BlockingLink:
    """The registry, for the coach's thread."""

    def __init__(self, trainer: "Trainer", loop: asyncio.AbstractEventLoop) -> None:
        self._trainer = trainer
        self._loop = loop

    def checkpoint(self, name: VersionName) -> CheckpointFiles:
        return asyncio.run_coroutine_threadsafe(self._trainer.registry.checkpoint(name), self._loop).result()

    def promote(self, candidate: Candidate) -> VersionName:
        return asyncio.run_coroutine_threadsafe(self._trainer.promote(candidate), self._loop).result()


class Trainer:
    """A Serve replica that trains the application's drafter."""

    async def __init__(  # type: ignore[misc]  # Serve awaits it
        self, launch: Launch, registry: DeploymentHandle[object]
    ) -> None:
        self._id = serve.get_replica_context().replica_id.unique_id
        self._launch = launch.with_settings(ray_internals.starting_user_config())
        self._basis = basis_of(self._launch.config)
        self.registry = RegistryLink(registry)
        self._coach = Coach(self._learning, self._basis, _BlockingLink(self, asyncio.get_running_loop()))
        self._asking = asyncio.Lock()  # so that no ruling from before a promotion is taken after it
        self._failure: str | None = None  # of the learner, until another has started
        self._has_trained = False
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._keep_training, name="foredraft-trainer", daemon=True)
        self._thread.start()
        self._checking_in = asyncio.create_task(self._keep_checking_in())

    @property
    def _learning(self) -> Learning:
        assert self._launch.config.learning is not None
        return self._launch.config.learning

    def _keep_training(self) -> None:
        while not self._stopping.is_set():
            try:
                self._train()
            except Exception as error:
                logger.exception("Training has failed, and will begin again.")
                self._failure = f"training has failed, and will begin again: {cause_of(error).text}"
            self._stopping.wait(_RETRY_SECONDS)

    def _train(self) -> None:
        with ExitStack() as resources:
            learner = self._open_learner(resources)
            self._failure = None
            self._has_trained = True
            self._coach.run(learner)

    def _open_learner(self, resources: ExitStack) -> Learner:
        launch = self._launch
        learning = self._learning
        os.environ.update(pool_environment(launch.config, launch.spec.pool))
        directory = learning.buffer_directory and launch.base / learning.buffer_directory.expanduser()
        limits = BufferLimits(learning.buffer_megabytes * BYTES_PER_MEGABYTE, _HELD_OUT_REQUESTS, directory)
        if learning.trainer.workers > 1:
            self._coach.report = TrainerReport(
                activity=f"waiting for its workers to get {launch.spec.needs()}"
            )
            return resources.enter_context(closing(WorkerGroup(launch, limits)))

        from foredraft.drafters.learning.training import free_the_device, open_learner  # imports PyTorch

        free_the_device()
        use_training_packages()
        import_module("speculators")  # which holds the interpreter's lock, and so must not be kept waiting
        yield_to_serving(launch)
        pair = Pair.open(launch.config, launch.base)
        return open_learner(pair, limits, launch.cpu_threads, learning.trainer.gpus)

    async def _keep_checking_in(self) -> None:
        log = FailureLog("Checking in with the registry")
        while True:
            async with self._asking:
                ruling = None
                with log.guard():
                    news = CheckIn(self._id, self._basis, VersionName(), trainer=self._report())
                    ruling = await self.registry.check_in(news)
                self._coach.ruling = ruling
            await asyncio.sleep(POLL_SECONDS)

    def _report(self) -> TrainerReport:
        if self._failure is None:
            return self._coach.report
        return TrainerReport(activity="waiting to begin again", problem=self._failure)

    async def promote(self, candidate: Candidate) -> VersionName:
        """Hand a candidate to the registry. The coach calls this."""
        async with self._asking:
            name = await self.registry.promote(candidate)
            self._coach.ruling = Ruling(name) if candidate.origin == "trained" else None
        return name

    async def reconfigure(self, settings: Settings) -> None:
        """Take new live settings. Serve calls this after the constructor, and whenever they change."""
        self._launch = self._launch.with_settings(settings)
        self._coach.settings = self._learning

    async def take(self, basis: str, examples: list[Encoded]) -> bool:
        """Return whether these examples have been taken."""
        if basis != self._basis or self._failure is not None:
            return False
        copies = await asyncio.to_thread(list, map(np.copy, examples))  # they are in Ray's object store
        return self._coach.take(copies)

    async def offer(self, files: CheckpointFiles, is_forced: bool) -> Judgement:
        """Judge an operator's checkpoint."""
        if self._failure is not None:
            return Judgement(None, self._failure)
        return await asyncio.wrap_future(self._coach.offer(files, is_forced))

    async def check_health(self) -> None:
        """Raise once a learner has failed on this process's GPU, since some of those faults never clear."""
        has_own_gpu = not self._launch.on_cpu and self._learning.trainer.workers == 1
        if has_own_gpu and self._has_trained and self._failure is not None:
            raise RuntimeError(self._failure)

    async def __del__(self) -> None:
        """Stop training. The thread may need this event loop until it has."""
        self._stopping.set()
        self._coach.stop()
        await asyncio.to_thread(self._thread.join, _STOP_SECONDS)
