"""Keep a disaggregated target's engine pointed at the right drafter as the pool of drafters changes.

There is no coordinator. Each drafter lists its targets, so one broadcast tells a target all that
`assign_drafters` needs, and every target reaches the same assignment by itself.

That holds only while every drafter answers. So when one falls silent, a connected target stays where it is,
until Serve says that the silent one is stopping or it has been silent for too long.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING

from foredraft.cluster.policies.pairing import assign_drafters
from foredraft.cluster.status import DrafterInfo
from foredraft.deployments.background import FailureLog, SharedCall
from foredraft.deployments.broadcast import ANSWER_SECONDS
from foredraft.deployments.target.drafter_roster import fetch_roster

if TYPE_CHECKING:
    from vllm.v1.engine.async_llm import AsyncLLM

_POLL_SECONDS = 2
_POLL_SECONDS_WHEN_UNSETTLED = 0.5  # without a drafter, or while one is silent
_SILENCE_SECONDS = 10  # after which a drafter counts as gone, whatever Serve says
_LONGEST_POLL_SECONDS = 2 * ANSWER_SECONDS  # If a poll takes longer, this target itself was held up.
_REFRESH_SECONDS = 10  # for which a caller waits on an engine that may be frozen
_MOST_FAILURES = 5  # polls in a row without a working connection, before another drafter is tried
_AVOID_SECONDS = 60
_CONNECTION_CHECKS = 4
_CONNECTION_CHECK_SECONDS = 0.05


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
        fetch_roster: Callable[[], Awaitable[set[str] | None]] = fetch_roster,
    ) -> None:
        self._replica = replica
        self._node = node
        self._list_drafters = list_drafters
        self._connect = connect
        self._clock = clock
        self._pairing_key = pairing_key
        self._fetch_roster = fetch_roster
        self._connected: DrafterInfo | None = None
        self._failures = 0
        self._avoided_until: dict[str, float] = {}  # by drafter
        self._answered: set[str] = set()  # the drafters that answered the last poll
        self._silent_since: dict[str, float] = {}  # of those that answered an earlier one, and may again
        self._refresh = SharedCall(self._try_to_refresh)
        self._refresh_log = FailureLog("Looking for drafters")
        self._roster_log = FailureLog("Asking Serve's controller for the drafters")

    @property
    def drafter(self) -> str | None:
        """The id of the drafter that the engine is connected to."""
        return None if self._connected is None else self._connected.id

    async def keep_refreshing(self) -> None:
        """Refresh until cancelled."""
        while True:
            is_settled = self._connected is not None and not self._silent_since
            await asyncio.sleep(_POLL_SECONDS if is_settled else _POLL_SECONDS_WHEN_UNSETTLED)
            await self.refresh()

    async def refresh(self) -> None:
        """Ask the drafters for their targets, and connect to the one that this target should have.

        This neither raises nor hangs. A frozen engine is left with one question, which is no drafter's fault.
        """
        await self._refresh.wait(_REFRESH_SECONDS)

    async def _try_to_refresh(self) -> None:
        with self._refresh_log.guard():
            asked_at = self._clock()
            listed = await self._list_drafters()
            drafters = {each.id: each for each in listed.values() if each.pairing_key == self._pairing_key}
            await self._note_silences(set(drafters), asked_at)
            if self._connected is not None and self._should_stay(self._connected, drafters):
                if await self._connect(self._connected):
                    return
                self._connected = None
            if drafters:
                await self._use(self._choose(drafters))

    async def _note_silences(self, answered: set[str], asked_at: float) -> None:
        """Keep track of the drafters that have stopped answering, but may not be gone."""
        now = self._clock()
        silent_since = dict.fromkeys(self._answered, now) | self._silent_since
        if now - asked_at > _LONGEST_POLL_SECONDS:
            # A process that wakes from a pause times out before it reads the answers that came meanwhile.
            silent_since = dict.fromkeys(silent_since, now)
        self._answered = answered
        self._silent_since = {
            drafter: since
            for drafter, since in silent_since.items()
            if drafter not in answered and now - since < _SILENCE_SECONDS
        }
        if not self._silent_since:
            return
        with self._roster_log.guard():
            roster = await self._fetch_roster()
            if roster is not None:
                for gone in self._silent_since.keys() - roster:
                    del self._silent_since[gone]

    def _should_stay(self, connected: DrafterInfo, drafters: Mapping[str, DrafterInfo]) -> bool:
        """Return whether to keep the present drafter for as long as it works, without choosing anew."""
        if not drafters:
            return True
        is_gone = connected.id not in drafters and connected.id not in self._silent_since
        return bool(self._silent_since) and not is_gone

    async def _use(self, chosen: DrafterInfo) -> None:
        if await self._connect(chosen):
            self._connected = chosen
            self._failures = 0
            return
        self._connected = None
        self._failures += 1
        if self._failures >= _MOST_FAILURES:
            # It answers Serve but not us, which points to a firewall.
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
