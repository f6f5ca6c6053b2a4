"""One replica's attempt to start, in the light of those before it.

Serve replaces a replica that fails to start at once, whatever the cause, and gives the deployment up after
three failures for each replica that it wants. So the replicas themselves wait out what may pass, which saves
those tries, and repeat a lasting failure without loading anything, which spends them.
"""

import asyncio
import hashlib
import logging
import time
from collections.abc import Callable
from typing import TypeVar

import msgspec
import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from foredraft.cluster.errors import DeployError, PassingError
from foredraft.deployments import ray_internals
from foredraft.deployments.launch import Launch
from foredraft.deployments.start_records import FailedStart, StartRecords
from foredraft.engine.causes import Outlook

Result = TypeVar("Result")

PATIENCE_SECONDS = 15 * 60  # for one fault to pass, in each of Serve's tries
_FIRST_WAIT_SECONDS = 2  # between two looks at such a fault; it doubles
_LONGEST_WAIT_SECONDS = 60
_PAUSES_AFTER_FAILURES = (10, 60, 300)  # seconds after a node's first failure, its second, and any later one
_SIBLING_POLL_SECONDS = 2
_LONGEST_LOAD_SECONDS = 60 * 60  # for which a replica on another node is waited for
_CONTROLLER_SECONDS = 10

logger = logging.getLogger(__name__)


class _Replica(msgspec.Struct):
    state: str
    node_id: str | None = None


class _Deployment(msgspec.Struct):
    replicas: list[_Replica] = []


class _Application(msgspec.Struct):
    """The little that is needed here of Serve's details of an application, under Serve's names."""

    last_deployed_time_s: float
    deployments: dict[str, _Deployment] = {}


class StartAttempt:
    """This replica's start. Call `begin` first, and `succeed` or `fail` last."""

    def __init__(self, launch: Launch) -> None:
        context = serve.get_replica_context()
        self._records = StartRecords(context.app_name, context.deployment)
        self._replica = context.replica_id.unique_id
        self._node = ray.get_runtime_context().get_node_id()
        self._shares_a_gpu = 0 < launch.spec.gpus < 1
        # A drafter can be replaced through the live settings, under the same version of Serve's.
        self._version = f"{context.code_version} {launch.config.speculation.checkpoint}"
        self._deploy = self._replica  # matches no record, should the controller not answer
        self._earlier: FailedStart | None = None

    @property
    def follows_hub_failure(self) -> bool:
        """Whether the last start on this node failed because the hub was away."""
        return self._earlier is not None and self._earlier.needs_hub

    async def begin(self) -> None:
        """Return once a start on this node is worth trying. Raises `DeployError` if it would fail again."""
        application = await self._fetch_application()
        if application is not None:
            # Serve moves that time only for a config file. A deploy from Python that keeps the version
            # differs in its live settings.
            settings = hashlib.sha256(repr(ray_internals.starting_user_config()).encode()).hexdigest()
            self._deploy = f"{self._version} {application.last_deployed_time_s} {settings}"
        earlier = self._records.failure(self._node, self._deploy)
        self._earlier = earlier
        if earlier is None:
            return
        if earlier.is_lasting and not await self._starts_elsewhere(earlier):
            raise DeployError(earlier.message)

        pause = _PAUSES_AFTER_FAILURES[min(earlier.count, len(_PAUSES_AFTER_FAILURES)) - 1]
        remaining = min(earlier.time + pause - time.time(), pause)
        if remaining > 0:
            await self._wait(remaining, f"the last start on its node failed: {earlier.message}")

    async def patiently(self, step: Callable[[], Result]) -> Result:
        """Run a step on a thread, and again while it raises `PassingError`, for up to `PATIENCE_SECONDS`."""
        waited = 0
        wait = _FIRST_WAIT_SECONDS
        while True:
            try:
                return await asyncio.to_thread(step)
            except PassingError as error:
                if waited >= PATIENCE_SECONDS:
                    raise
                reason = str(error)
            await self._wait(wait, reason)
            waited += wait
            wait = min(2 * wait, _LONGEST_WAIT_SECONDS)

    def stop_waiting(self) -> None:
        """Take back whatever this replica has said that it waits for."""
        if self._records.delay(self._node, self._replica):
            self._records.set_delay(self._node, self._replica, "")

    def succeed(self) -> None:
        """Record that this version can start, and that this node has nothing against it."""
        self._records.set_started(self._version)
        self._records.set_failure(self._node, None)

    def fail(self, message: str, outlook: Outlook) -> None:
        """Record this failure, for the next replica on this node."""
        is_too_large = outlook is Outlook.OUT_OF_GPU_MEMORY and not self._shares_a_gpu
        failure = FailedStart(
            deploy=self._deploy,
            message=message,
            is_lasting=outlook is Outlook.LASTING or is_too_large,
            needs_hub=outlook is Outlook.HUB_AWAY,
            count=1 if self._earlier is None else self._earlier.count + 1,
            time=time.time(),
        )
        self._records.set_failure(self._node, failure)

    async def _starts_elsewhere(self, earlier: FailedStart) -> bool:
        """Return whether a replica of this version has started, which puts the blame on this node alone.

        Replicas that are still loading on other nodes are waited for. Failing again and again meanwhile would
        spend the whole deployment's tries.
        """
        deadline = time.monotonic() + _LONGEST_LOAD_SECONDS
        has_said_so = False
        while not self._records.has_started(self._version):
            if time.monotonic() > deadline or not await self._is_loading_elsewhere():
                return self._records.has_started(self._version)
            if not has_said_so:
                self._say(f"waits to see whether other nodes fail as its own did: {earlier.message}")
                has_said_so = True
            await asyncio.sleep(_SIBLING_POLL_SECONDS)
        return True

    async def _is_loading_elsewhere(self) -> bool:
        """Return whether a replica is starting on a node that has had no lasting failure."""
        application = await self._fetch_application()
        if application is None:
            return False
        deployment = application.deployments.get(self._records.deployment, _Deployment())
        for replica in deployment.replicas:
            if replica.state == "STARTING" and replica.node_id:
                failure = self._records.failure(replica.node_id, self._deploy)
                if failure is None or not failure.is_lasting:
                    return True
        return False

    async def _fetch_application(self) -> _Application | None:
        """Return what Serve's controller knows of this application, or None if it does not say."""
        try:
            details = await asyncio.wait_for(ray_internals.fetch_serve_details(), _CONTROLLER_SECONDS)
        except (TimeoutError, RayError, RayServeException) as error:
            logger.warning("Serve's controller did not answer: %r", error)
            return None
        applications = msgspec.convert(details["applications"], dict[str, _Application])
        return applications.get(self._records.app_name)

    async def _wait(self, seconds: float, reason: str) -> None:
        self._say(f"tries again in {seconds:.0f} s, since {reason}")
        await asyncio.sleep(seconds)

    def _say(self, delay: str) -> None:
        logger.warning("This replica %s", delay)
        self._records.set_delay(self._node, self._replica, delay)
