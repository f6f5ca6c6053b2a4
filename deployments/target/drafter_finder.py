"""Keep a target's engine pointed at the right drafter as the pool changes."""

import asyncio
import logging
import time
from typing import Any

from foredraft.cluster.policies.pairing import assign_drafters
from foredraft.deployments.broadcast import ask_replicas

_PERIOD_SECONDS = 2
_TRIES = 5  # looks without a working connection, before trying another drafter
_AVOID_SECONDS = 60

logger = logging.getLogger(__name__)


class DrafterFinder:
    """Each drafter lists its targets, so one broadcast tells a target all that `assign_drafters` needs."""

    def __init__(self, drafters: Any, engine: Any, replica: str, node: str) -> None:
        self.drafter: str | None = None  # the one that the engine is connected to
        self._drafters, self._engine = drafters, engine
        self._replica, self._node = replica, node
        self._misses = 0
        self._avoid_until: dict[str, float] = {}

    async def start(self) -> None:
        """Connect first if a drafter is up, so that the first request has drafts. None has to be."""
        await self._look()
        self._task = asyncio.create_task(self._follow())

    def stop(self) -> None:
        self._task.get_loop().call_soon_threadsafe(self._task.cancel)

    async def _follow(self) -> None:
        while True:
            await asyncio.sleep(_PERIOD_SECONDS if self.drafter else _PERIOD_SECONDS / 4)
            try:
                await self._look()
            except Exception as error:
                logger.warning("Could not look for drafters: %r", error)

    async def _look(self) -> None:
        if not (pool := await ask_replicas(self._drafters)):
            self.drafter = None
            return
        self._avoid_until = {name: end for name, end in self._avoid_until.items() if end > time.monotonic()}
        current = {target: name for name, drafter in sorted(pool.items()) for target in drafter["targets"]}
        targets = {target: node for drafter in pool.values() for target, node in drafter["targets"].items()}
        nodes = {name: drafter["node"] for name, drafter in pool.items()}
        nodes = {name: node for name, node in nodes.items() if name not in self._avoid_until} or nodes
        chosen = pool[assign_drafters(targets | {self._replica: self._node}, nodes, current)[self._replica]]
        arguments = (chosen["host"], chosen["port"], self._replica, self._node)
        for _ in range(4):
            if connected := any(await self._engine.collective_rpc("use_drafter", args=arguments)):
                break
            await asyncio.sleep(0.05)
        self.drafter = chosen["id"] if connected else None
        self._misses = 0 if connected else self._misses + 1
        if self._misses >= _TRIES:  # it answers Serve but not us: a firewall, or another build's secret
            self._misses, self._avoid_until[chosen["id"]] = 0, time.monotonic() + _AVOID_SECONDS
