"""The Target deployment: one vLLM engine behind its own OpenAI app."""

import asyncio
import socket
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, aclosing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import ray
from ray import serve

from foredraft.deployments.autoscaling import REPORT_SECONDS
from foredraft.deployments.messages import Call, Part
from foredraft.deployments.replica import Launch, prepare_replica
from foredraft.deployments.target.drafter_finder import DrafterFinder
from foredraft.deployments.target.hosted_target import HostedTarget
from foredraft.deployments.target.metrics import TargetMetrics
from foredraft.telemetry.context import TraceContext


@contextmanager
def _plain_errors() -> Iterator[None]:
    """To unpickle one of vLLM's, the gateway or Serve's controller would stop for as long as its import."""
    try:
        yield
    except Exception as error:
        raise ConnectionError(f"{type(error).__name__}: {error}") from error


class Target:
    async def __init__(self, launch: Launch, drafters: Any) -> None:  # type: ignore[misc]  # Serve awaits it
        self._resources = ExitStack()
        self._id, node = (
            serve.get_replica_context().replica_id.unique_id,
            ray.get_runtime_context().get_node_id(),
        )
        pair = prepare_replica(launch)
        private = Path(self._resources.enter_context(tempfile.TemporaryDirectory(prefix="foredraft-")))
        replica = {"service.instance.id": self._id, "host.name": socket.gethostname(), "host.id": node}
        self._hosted = HostedTarget(
            pair, {**replica, "foredraft.hardware": launch.spec.hardware.name}, private
        )
        self._resources.callback(self._hosted.close)
        await self._hosted.start(launch.on_cpu)
        self._finder = (
            None if drafters is None else DrafterFinder(drafters, self._hosted.engine, self._id, node)
        )
        if self._finder:
            await self._finder.start()
            self._resources.callback(self._finder.stop)
        self._hosted.observers.append(metrics := TargetMetrics())
        reporting = asyncio.create_task(self._report(metrics))
        self._resources.callback(lambda: reporting.get_loop().call_soon_threadsafe(reporting.cancel))

    async def _report(self, metrics: TargetMetrics) -> None:
        while True:
            metrics.report(
                self._hosted.status().model_dump(), bool(self._finder.drafter) if self._finder else None
            )
            await asyncio.sleep(REPORT_SECONDS)

    async def handle(
        self, call: Call, context: TraceContext, replica: str | None = None
    ) -> AsyncIterator[Part]:
        """`replica` is for Serve's router, on the way here."""
        with _plain_errors():
            async with aclosing(self._hosted.handle(call, context)) as parts:
                async for part in parts:
                    yield part

    async def status(self) -> dict[str, Any]:
        return {
            "id": self._id,
            "drafter": self._finder and self._finder.drafter,
            **self._hosted.status().model_dump(),
        }

    async def load(self) -> dict[str, Any]:
        """For the gateway's routing."""
        self._hosted.measure()
        hosted = self._hosted
        config = hosted.engine.vllm_config
        batch = config.scheduler_config.max_num_seqs * config.parallel_config.data_parallel_size
        return {
            "id": self._id,
            "ongoing": hosted.ongoing,
            "max_batch": batch,
            "speed": hosted.steering.speed(),
        }

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return asdict(load) if (load := self._hosted.measure()) else {}

    async def check_health(self) -> None:
        with _plain_errors():
            await self._hosted.engine.check_health()

    def __del__(self) -> None:
        """Serve calls this once the replica has drained."""
        self._resources.close()
