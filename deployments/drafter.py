"""The Drafter deployment: one draft model, shared by several targets over a socket of its own."""

import asyncio
import concurrent.futures
import logging
import threading
import time
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import ray
from ray import serve

from foredraft.cluster.errors import DeployError
from foredraft.cluster.policies.capacity import DrafterMeter
from foredraft.deployments.replica import Launch, prepare_replica
from foredraft.engine.startup import without_collection

if TYPE_CHECKING:
    from foredraft.drafters.service.server import DraftServer

_DRAIN_SECONDS = 5
_HUNG_SECONDS = 120

logger = logging.getLogger(__name__)


class Drafter:
    async def __init__(self, launch: Launch) -> None:  # type: ignore[misc]  # Serve awaits it
        self._launch, began = launch, time.monotonic()
        self._id = serve.get_replica_context().replica_id.unique_id
        self._host, self._node = ray.util.get_node_ip_address(), ray.get_runtime_context().get_node_id()
        self._pair = prepare_replica(launch)
        started = concurrent.futures.Future["DraftServer"]()
        self._thread = threading.Thread(
            target=self._run, args=(started,), name="foredraft-drafter", daemon=True
        )
        self._thread.start()
        self._server = await asyncio.wrap_future(started)
        self._startup_seconds = time.monotonic() - began
        self._meter = DrafterMeter(launch.config.drafter.utilisation, time.monotonic())

    def _run(self, started: "concurrent.futures.Future[DraftServer]") -> None:
        """The model is built and used on this one thread, which leaves Serve's loop free."""
        launch = self._launch
        try:
            with without_collection():
                # vLLM comes first, since it prepares the environment for PyTorch, Triton and the GPU.
                from foredraft.engine.launch.drafting import load_drafter

                model = load_drafter(self._pair, launch.on_cpu)
                from foredraft.drafters.service.server import DraftServer
            server = DraftServer(
                model, self._host, launch.secret, self._id, self._node, launch.config.drafter.overlap
            )
        except Exception as error:
            logger.exception("The drafter failed to start.")
            started.set_exception(
                DeployError(f"the drafter could not start: {type(error).__name__}: {error}")
            )
            return
        started.set_result(server)
        server.serve()

    async def status(self) -> dict[str, Any]:
        """Also how targets find this replica."""
        return {
            "id": self._id,
            "node": self._node,
            "host": self._host,
            "port": self._server.port,
            **self._server.status().model_dump(),
        }

    async def record_autoscaling_stats(self) -> dict[str, float]:
        now = self._server.status().model_dump()
        memory = max(now["kv_blocks_used"] / now["kv_blocks"], now["requests"] / now["slots"])
        load = self._meter.measure(time.monotonic(), now["busy_seconds"], memory, len(now["targets"]))
        return asdict(load) | {"startup_seconds": self._startup_seconds}

    async def check_health(self) -> None:
        if not self._thread.is_alive():
            raise RuntimeError("the drafter's loop has ended; its log has the cause")
        if self._server.seconds_in_pass > _HUNG_SECONDS:
            raise RuntimeError(f"a forward pass has run for over {_HUNG_SECONDS} seconds")

    def __del__(self) -> None:
        """Serve does not drain our socket, so give the targets a moment to move to another drafter."""
        if server := getattr(self, "_server", None):
            deadline = time.monotonic() + _DRAIN_SECONDS
            while server.status().targets and time.monotonic() < deadline:
                time.sleep(0.1)
            server.stop()
            self._thread.join(_DRAIN_SECONDS)
