"""The Drafter deployment: one draft model, shared by several targets.

Serve starts, watches and scales the replica, but drafts do not pass through Serve. Each target learns the
replica's address from `status`, and then talks to its `DraftServer` over a socket of its own.
"""

import asyncio
import logging
import tempfile
import threading
import time
from concurrent.futures import Future
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle

from foredraft.cluster.config.live import Settings, describes_the_drafter
from foredraft.cluster.errors import DeployError
from foredraft.cluster.policies.capacity import DrafterMeter
from foredraft.cluster.status import DrafterInfo
from foredraft.deployments import ray_internals
from foredraft.deployments.autoscaling import pool_report
from foredraft.deployments.changing.capacity_basis import capacity_basis
from foredraft.deployments.changing.differences import Difference, compare
from foredraft.deployments.drafter_health import HangDetector
from foredraft.deployments.launch import Launch
from foredraft.deployments.learning.calling import RegistryLink
from foredraft.deployments.learning.following import VersionFollower
from foredraft.deployments.pairing_key import pairing_key
from foredraft.deployments.replica import drafter_secret, starting
from foredraft.drafters.learning.messages import HalfLoadedError, LocalVersion, VersionError, basis_of
from foredraft.engine.causes import cause_of
from foredraft.engine.startup import without_collection

if TYPE_CHECKING:
    from foredraft.drafters.service.server import DraftServer

_DRAIN_SECONDS = 5
_DRAIN_POLL_SECONDS = 0.1

logger = logging.getLogger(__name__)


class Drafter:
    """A Serve replica that runs a `DraftServer` on a thread, which leaves Serve's event loop free."""

    async def __init__(  # type: ignore[misc]  # Serve awaits it
        self, launch: Launch, registry: DeploymentHandle[object] | None = None
    ) -> None:
        """It has a `registry` if the application learns."""
        began = time.monotonic()
        self._launch = launch.with_settings(ray_internals.starting_user_config())
        self._built_with = launch
        self._outdated_by: list[Difference] = []
        self._limits = self._launch.config.limits
        self._id = serve.get_replica_context().replica_id.unique_id
        self._host = ray.util.get_node_ip_address()
        self._node = ray.get_runtime_context().get_node_id()
        async with starting(self._launch) as pair:
            self._pair = pair
            started: Future[DraftServer] = Future()
            self._thread = threading.Thread(
                target=self._run, args=(started,), name="foredraft-drafter", daemon=True
            )
            self._thread.start()
            self._server = await asyncio.wrap_future(started)

        self._hang_detector = HangDetector(self._thread)
        self._why_unfit: str | None = None
        self._follower = None if registry is None else await self._start_following(registry)
        self._startup_seconds = time.monotonic() - began
        config = self._launch.config
        self._pool_report = pool_report(config.drafter, capacity_basis(config, self._launch.spec))
        self._meter = DrafterMeter(config.drafter.utilisation, time.monotonic())

    async def _start_following(self, registry: DeploymentHandle[object]) -> VersionFollower:
        self._private = tempfile.TemporaryDirectory(prefix="foredraft-")
        basis = basis_of(self._launch.config)
        directory = Path(self._private.name)
        follower = VersionFollower(RegistryLink(registry), self._id, basis, directory, self._use_version)
        await follower.refresh()
        self._following = asyncio.create_task(follower.keep_refreshing())
        return follower

    async def _use_version(self, version: LocalVersion) -> None:
        """Draft with this version from the next pass on. Raises `VersionError`."""
        try:
            load_weights = await asyncio.to_thread(self._model.prepare_version, version.file)
        except Exception as error:
            raise VersionError(str(error)) from None
        try:
            await asyncio.wrap_future(self._server.change_version(version.key, load_weights))
        except Exception as error:
            self._why_unfit = f"version {version.number} is half loaded: {error}"
            raise HalfLoadedError(self._why_unfit) from None

    def _run(self, started: "Future[DraftServer]") -> None:
        """Load the model and serve until stopped. The model is built and used on this one thread."""
        try:
            server = self._build_server()
        except BaseException as error:  # even a `SystemExit`, or the constructor would wait for ever
            logger.exception("The drafter failed to start.")
            failure = DeployError(f"the drafter could not start: {cause_of(error).text}")
            failure.__context__ = error
            started.set_exception(failure)
            return
        started.set_result(server)
        try:
            server.serve()
        except Exception:
            logger.exception("The drafter's loop has failed.")

    def _build_server(self) -> "DraftServer":
        launch = self._launch
        with without_collection():
            # vLLM comes first, since it prepares the environment for PyTorch, Triton and the GPU.
            from foredraft.engine.launch.drafting import load_drafter

            self._model = load_drafter(self._pair, launch.on_cpu)
            from foredraft.drafters.service.server import DraftServer

        overlap = launch.config.drafter.overlap
        return DraftServer(self._model, self._host, drafter_secret(), self._id, self._node, overlap)

    async def reconfigure(self, settings: Settings) -> None:
        """Take new live settings. Serve calls this after the constructor, and whenever they change.

        A config from `foredraft apply --print` names the drafter among them. If that is another drafter,
        this replica fails its health checks, which makes Serve replace it.
        """
        config = self._built_with.with_settings(settings).config
        self._meter.utilisation = config.drafter.utilisation
        self._limits = config.limits
        self._pool_report = pool_report(config.drafter, capacity_basis(config, self._launch.spec))
        if describes_the_drafter(settings):
            self._outdated_by = compare(self._launch.config, config).drafters
        ray_internals.follow_autoscaling_config()

    async def status(self) -> DrafterInfo:
        """Return this replica's address, targets and counts. Targets find their drafter by it."""
        return DrafterInfo(
            id=self._id,
            node=self._node,
            host=self._host,
            port=self._server.port,
            pairing_key=pairing_key(self._pair),
            version=None if self._follower is None else self._follower.version.number,
            **self._server.status().model_dump(),
        )

    async def record_autoscaling_stats(self) -> dict[str, float]:
        """Return the fields of this replica's `Load`, which Serve passes to the scaling policy."""
        status = self._server.status()
        share_of_blocks = status.kv_blocks_used / status.kv_blocks
        share_of_slots = status.requests / status.slots
        load = self._meter.measure(
            now=time.monotonic(),
            busy_seconds=status.busy_seconds,
            memory_share=max(share_of_blocks, share_of_slots),
            targets=len(status.targets),
        )
        return asdict(load) | {"startup_seconds": self._startup_seconds} | self._pool_report

    async def check_health(self) -> None:
        """Raise if the server has ended, hangs or is outdated, so that Serve replaces the replica."""
        if self._outdated_by:
            raise RuntimeError(f"the drafter is being replaced: {'; '.join(map(str, self._outdated_by))}")
        if self._why_unfit is not None:
            raise RuntimeError(self._why_unfit)
        if not self._thread.is_alive():
            raise RuntimeError("the drafter's loop has ended; its log has the cause")
        if self._is_hung():
            raise RuntimeError(f"a forward pass has hung for {self._server.seconds_in_pass:.0f} seconds")

    def _is_hung(self) -> bool:
        return self._hang_detector.is_hung(self._server.seconds_in_pass, self._limits.stall_s)

    def __del__(self) -> None:
        """Stop the server. Serve does not drain our socket, so first give the targets a moment to move."""
        has_started = hasattr(self, "_hang_detector")
        if not has_started or self._is_hung():  # a hung loop would see neither its targets leave nor a stop
            return
        deadline = time.monotonic() + _DRAIN_SECONDS
        while self._server.status().targets and time.monotonic() < deadline:
            time.sleep(_DRAIN_POLL_SECONDS)
        self._server.stop()
        self._thread.join(_DRAIN_SECONDS)
        if hasattr(self, "_private"):
            self._private.cleanup()
