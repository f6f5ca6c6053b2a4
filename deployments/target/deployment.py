"""The Target deployment: one vLLM engine behind its own OpenAI app."""

import asyncio
import logging
import socket
import tempfile
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import ExitStack, aclosing, contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle

from foredraft.cluster.config.live import Settings
from foredraft.cluster.config.model_names import served_names
from foredraft.cluster.status import DrafterInfo, TargetReport
from foredraft.deployments import ray_internals
from foredraft.deployments.autoscaling import ATTAINMENT_REPORT, REPORT_SECONDS, STALLED_REPORT, pool_report
from foredraft.deployments.broadcast import ask_replicas
from foredraft.deployments.changing.capacity_basis import capacity_basis
from foredraft.deployments.exposition import Exposition, expose
from foredraft.deployments.launch import Launch
from foredraft.deployments.learning.calling import RegistryLink
from foredraft.deployments.learning.following import VersionFollower
from foredraft.deployments.learning.shipping import keep_shipping
from foredraft.deployments.line import ReplyTerms
from foredraft.deployments.messages import Call, Part, TargetLoad
from foredraft.deployments.pairing_key import pairing_key
from foredraft.deployments.replica import starting
from foredraft.deployments.target.drafter_finder import DrafterFinder, connect_engine
from foredraft.deployments.target.hosted_target import HostedTarget
from foredraft.deployments.target.metrics import TargetMetrics
from foredraft.deployments.target.replying import Replier
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.learning.messages import basis_of
from foredraft.telemetry.context import TraceContext
from foredraft.telemetry.guard import Guard
from foredraft.telemetry.tracing.span import Attributes

logger = logging.getLogger(__name__)


@contextmanager
def _plain_errors() -> Iterator[None]:
    """Raise every error as a built-in one.

    To unpickle one of vLLM's, the gateway or Serve's controller would stop for as long as its import takes.
    """
    try:
        yield
    except Exception as error:
        raise ConnectionError(f"{type(error).__name__}: {error}") from error


class Target:
    """A Serve replica that joins a `HostedTarget` to the gateway, the drafters and the scaling policy."""

    async def __init__(  # type: ignore[misc]  # Serve awaits it
        self,
        launch: Launch,
        drafters: DeploymentHandle[object] | None,
        registry: DeploymentHandle[object] | None = None,
        trainer: DeploymentHandle[object] | None = None,
    ) -> None:
        """It has `drafters` if those are disaggregated, and the other two if the application learns."""
        self._resources = ExitStack()
        self._id = serve.get_replica_context().replica_id.unique_id
        self._app_name = serve.get_replica_context().app_name
        self._node = ray.get_runtime_context().get_node_id()
        self._launch = launch.with_settings(ray_internals.starting_user_config())
        async with starting(self._launch) as pair:
            self._hosted = await self._start_engine(self._launch, pair)
        if registry is not None and trainer is not None:
            await self._start_learning(registry, trainer)
        self._finder: DrafterFinder | None = None
        if drafters is not None:
            self._finder = await self._start_finder(drafters, pair)

        self._replier = Replier()
        self._metrics = TargetMetrics()
        self._hosted.observers.append(self._metrics)
        self._cancel_at_exit(asyncio.create_task(self._keep_reporting()))

    async def _start_engine(self, launch: Launch, pair: Pair) -> HostedTarget:
        private_directory = self._resources.enter_context(tempfile.TemporaryDirectory(prefix="foredraft-"))
        self._private_directory = Path(private_directory)
        span_attributes: Attributes = {
            "service.instance.id": self._id,
            "host.name": socket.gethostname(),
            "host.id": self._node,
            "foredraft.application": self._app_name,
            "foredraft.role": "target",
            "foredraft.hardware": launch.spec.hardware.name,
        }
        hosted = HostedTarget(pair, span_attributes, self._private_directory)
        self._resources.callback(hosted.close)
        await hosted.start(launch.on_cpu)
        return hosted

    async def _start_learning(
        self, registry: DeploymentHandle[object], trainer: DeploymentHandle[object]
    ) -> None:
        learning = self._hosted.learning
        assert learning is not None
        basis = basis_of(self._launch.config)
        follower = VersionFollower(
            registry=RegistryLink(registry),
            replica=self._id,
            basis=basis,
            private_directory=self._private_directory,
            use=self._hosted.use_version,
            take_first_drafts=learning.take_first_drafts,
            is_dear=self._launch.config.placement == "colocated",
        )
        await follower.refresh()  # so that the first request has the version in use
        self._cancel_at_exit(asyncio.create_task(follower.keep_refreshing()))
        self._cancel_at_exit(asyncio.create_task(keep_shipping(learning, trainer, basis)))

    async def _start_finder(self, drafters: DeploymentHandle[object], pair: Pair) -> DrafterFinder:
        finder = DrafterFinder(
            replica=self._id,
            node=self._node,
            list_drafters=partial(ask_replicas, drafters, "status", DrafterInfo),
            connect=self._connect_engine,
            pairing_key=pairing_key(pair),
        )
        # If a drafter is up, the first request then has drafts. None has to be.
        await finder.refresh()
        self._cancel_at_exit(asyncio.create_task(finder.keep_refreshing()))
        return finder

    async def _connect_engine(self, drafter: DrafterInfo) -> bool:
        connecting = connect_engine(self._hosted.engine, self._id, self._node, drafter)
        return await self._hosted.watcher.wait_for(connecting)

    def _cancel_at_exit(self, task: asyncio.Task[None]) -> None:
        """Keep a background task until `__del__`, which may run on another thread than the task's."""
        loop = task.get_loop()
        self._resources.callback(lambda: loop.call_soon_threadsafe(task.cancel))

    async def _keep_reporting(self) -> None:
        guard = Guard(logger, "Could not bring the metrics up to date")
        while True:
            with guard:
                self._report_metrics()
            await asyncio.sleep(REPORT_SECONDS)

    def _report_metrics(self) -> None:
        drafter_connected = None if self._finder is None else bool(self._finder.drafter)
        self._metrics.report(self._hosted.status(), drafter_connected)

    async def reconfigure(self, settings: Settings) -> None:
        """Take new live settings. Serve calls this after the constructor, and whenever they change."""
        self._launch = self._launch.with_settings(settings)
        ray_internals.follow_autoscaling_config()
        with _plain_errors():
            await self._hosted.reconfigure(self._launch.config)

    async def handle(
        self, call: Call, context: TraceContext, terms: ReplyTerms, replica: str | None = None
    ) -> AsyncIterator[Part]:
        """Send the reply to a call. `replica` is read only by `NamedReplicaRouter`, on the way here."""
        async with aclosing(self._replier.reply(terms, partial(self._answer, call, context))) as parts:
            async for part in parts:
                yield part

    async def _answer(
        self, call: Call, context: TraceContext, pause: Callable[[], float], received_ns: int
    ) -> AsyncGenerator[Part]:
        context = replace(context, received_ns=received_ns)  # which was by the gateway's clock
        with _plain_errors():
            async with aclosing(self._hosted.handle(call, context, pause)) as parts:
                async for part in parts:
                    yield part

    async def metrics(self) -> Exposition:
        """Return this replica's metrics and vLLM's, for `/metrics`."""
        self._report_metrics()
        labels = {"application": self._app_name, "deployment": self._launch.spec.name, "replica": self._id}
        return await asyncio.to_thread(expose, self._id, self._metrics.families(), labels)

    async def status(self) -> TargetReport:
        """Return this replica's part of the application's status."""
        drafter = None if self._finder is None else self._finder.drafter
        return TargetReport(id=self._id, drafter=drafter, **self._hosted.status().model_dump())

    async def load(self) -> TargetLoad:
        """Return what the gateway's router needs to know of this replica."""
        self._hosted.measure()
        config = self._hosted.engine.vllm_config
        return TargetLoad(
            id=self._id,
            ongoing_requests=self._hosted.ongoing,
            max_batch=config.scheduler_config.max_num_seqs * config.parallel_config.data_parallel_size,
            speed=self._hosted.steering.measured_speed(),
            stalled=self._hosted.is_stalled,
            model_names=tuple(served_names(self._launch.config)),
            max_model_len=config.model_config.max_model_len,
        )

    async def record_autoscaling_stats(self) -> dict[str, float]:
        """Return this replica's state and the fields of its `Load`, for the scaling policy."""
        config = self._launch.config
        report = {
            ATTAINMENT_REPORT: config.slo.attainment,
            STALLED_REPORT: float(self._hosted.is_stalled),
            **pool_report(config.target, capacity_basis(config, self._launch.spec)),
        }
        load = self._hosted.measure()
        if load is None:
            return report
        return report | asdict(load)

    async def check_health(self) -> None:
        """Raise if the engine has died or is hung, so that Serve replaces the replica."""
        with _plain_errors():
            await self._hosted.check_health()

    def __del__(self) -> None:
        """Stop everything. Serve calls this once the replica has drained."""
        self._resources.close()
