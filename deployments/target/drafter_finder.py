"""Keep a disaggregated target's engine pointed at the right drafter as the pool of drafters changes.

There is no coordinator. Each drafter lists its targets, so one broadcast tells a target all that
`assign_drafters` needs, and every target reaches the same assignment by itself.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING

from foredraft.cluster.policies.pairing import assign_drafters
from foredraft.cluster.status import DrafterInfo

if TYPE_CHECKING:
    from vllm.v1.engine.async_llm import AsyncLLM

_POLL_SECONDS = 2
_POLL_SECONDS_WITHOUT_DRAFTER = 0.5
_MOST_FAILURES = 5  # polls in a row without a working connection, before another drafter is tried
_AVOID_SECONDS = 60
_CONNECTION_CHECKS = 4
_CONNECTION_CHECK_SECONDS = 0.05

logger = logging.getLogger(__name__)


async def connect_engine(engine: "AsyncLLM", replica: str, node: str, drafter: DrafterInfo) -> bool:
    """Point an engine at a drafter, and return whether it is connected.

    The worker dials in the background, so it is asked a few times.
    """
    arguments = (drafter.host, drafter.port, replica, node)
    for _ in range(_CONNECTION_CHECKS):
        connected_by_rank = await engine.collective_rpc("use_drafter", args=arguments)
        if any(connected_by_rank):
            return True
        await asyncio.sleep(_CONNECTION_CHECK_SECONDS)
    return False


class DrafterFinder:
    """The chooser of a drafter for one Target replica, which is known by its id and its node."""

    def __init__(
        self,
        replica: str,
        node: str,
        list_drafters: Callable[[], Awaitable[Mapping[str, DrafterInfo]]],
        connect: Callable[[DrafterInfo], Awaitable[bool]],
        clock: Callable[[], float] = time.monotonic,
        pairing_key: str = "",
    ) -> None:
        self.drafter: str | None = None  # the id of the one that the engine is connected to
        self._replica = replica
        self._node = node
        self._list_drafters = list_drafters
        self._connect = connect
        self._clock = clock
        self._pairing_key = pairing_key
        self._failures = 0
        self._avoided_until: dict[str, float] = {}  # by drafter

    async def keep_refreshing(self) -> None:
        """Refresh until cancelled, and more often while there is no drafter."""
        while True:
            await asyncio.sleep(_POLL_SECONDS if self.drafter else _POLL_SECONDS_WITHOUT_DRAFTER)
            try:
                await self.refresh()
            except Exception as error:
                logger.warning("Could not look for drafters: %r", error)

    async def refresh(self) -> None:
        """Ask the drafters for their targets, and connect to the one that this target should have."""
        listed = await self._list_drafters()
        drafters = {each.id: each for each in listed.values() if each.pairing_key == self._pairing_key}
        if not drafters:
            self.drafter = None
            return
        chosen = self._choose(drafters)
        if await self._connect(chosen):
            self.drafter = chosen.id
            self._failures = 0
            return
        self.drafter = None
        self._failures += 1
        if self._failures >= _MOST_FAILURES:
            # It answers Serve but not us, which points to a firewall or to another build's secret.
            self._avoided_until[chosen.id] = self._clock() + _AVOID_SECONDS
            self._failures = 0

    def _choose(self, drafters: Mapping[str, DrafterInfo]) -> DrafterInfo:
        target_nodes: dict[str, str] = {}
        for drafter in drafters.values():
            target_nodes.update(drafter.targets)
        target_nodes[self._replica] = self._node

        # A target that is moving may be listed twice. The order makes every target settle that alike.
        current_drafters: dict[str, str] = {}
        for drafter_id in sorted(drafters):
            for target in drafters[drafter_id].targets:
                current_drafters[target] = drafter_id

        drafter_nodes = {drafter.id: drafter.node for drafter in self._eligible(drafters)}
        assignment = assign_drafters(target_nodes, drafter_nodes, current_drafters)
        return drafters[assignment[self._replica]]

    def _eligible(self, drafters: Mapping[str, DrafterInfo]) -> list[DrafterInfo]:
        """Return the drafters that are not being avoided, or all of them if that leaves none."""
        now = self._clock()
        self._avoided_until = {drafter: end for drafter, end in self._avoided_until.items() if end > now}
        not_avoided = [drafter for drafter in drafters.values() if drafter.id not in self._avoided_until]
        return not_avoided or list(drafters.values())
