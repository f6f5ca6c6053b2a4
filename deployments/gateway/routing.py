"""The gateway's choice of a target for each request, across all pools.

The policy, in `cluster/policies/routing.py`, picks the replica on which a request should finish soonest. The
`Router` gives it live figures, and does what a pure function cannot: it waits while no target is up, shuns
one that has just failed, and wakes a pool that has scaled to zero.
"""

import asyncio
import contextlib
import math
import random
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass

import msgspec

from foredraft.cluster.policies.routing import Backlog, PrefixIndex, Route, candidates, prefixes, route
from foredraft.cluster.status import RoutingStatus
from foredraft.deployments.gateway.directory import RoutablePool, TargetDirectory
from foredraft.deployments.gateway.serve_details import ApplicationDetails
from foredraft.deployments.messages import RefusalError

_POLL_SECONDS = 2
_POLL_SECONDS_WITHOUT_TARGETS = 0.5
_WAIT_SECONDS = 0.1  # between a waiting request's checks for a target
_SHUN_SECONDS = 15  # longer than three failed health checks take
_WAKE_SLOWDOWN = 2  # against an idle replica, at which a pool that has scaled to zero is woken
_WAKE_SECONDS = 120  # that a woken pool gets to come up, before the next is tried
_LONGEST_REPLY_SECONDS = 30  # as far as `Retry-After` is concerned
_RETRY_SECONDS_WITHOUT_TARGETS = 10
_MOST_MEDIA_BYTES = 4096  # media are long in characters and not in tokens, so they count for little
_MOST_OUTPUT_TOKENS = 1 << 30


@dataclass(eq=False)
class Assignment:
    """One request's place on the target that was chosen for it."""

    pool: str
    replica: str
    backlog: Backlog
    prompt_tokens: float = 0  # what the request adds to the backlog, until it is prefilled
    withdraw: Callable[[], None] | None = None  # cancels its call, until a replica has answered that

    def mark_prefilled(self) -> None:
        """Take the request's prompt out of the backlog, since it no longer delays others."""
        self.backlog.prompt_tokens -= self.prompt_tokens
        self.prompt_tokens = 0


class Router:
    """The chooser of targets in one gateway."""

    def __init__(
        self,
        pools: Mapping[str, RoutablePool],
        fetch_application: Callable[[], Awaitable[ApplicationDetails]],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._pools = pools
        self._fetch_application = fetch_application
        self._clock = clock
        self._directory = TargetDirectory(pools, clock)
        self._prefix_homes = PrefixIndex()
        self._assignments: set[Assignment] = set()
        self._shunned_until: dict[str, float] = {}  # by replica
        self._waking_until: dict[str, float] = {}  # by pool
        self._requests_by_reason: Counter[str] = Counter()
        self._last_choice = ""

    async def keep_refreshing(self) -> None:
        """Poll the targets until cancelled. When a poll fails, routing goes on by what was last known."""
        while True:
            with contextlib.suppress(Exception):
                await self.refresh()
            await asyncio.sleep(_POLL_SECONDS if self._directory.targets else _POLL_SECONDS_WITHOUT_TARGETS)

    async def refresh(self) -> None:
        """Learn which targets are running, and then how busy and how fast they are."""
        self._directory.update_replicas(await self._fetch_application())
        self._withdraw_stranded_calls()
        for pool in self._directory.serving_pools:
            self._waking_until.pop(pool, None)
        await self._directory.update_loads()

    @contextlib.asynccontextmanager
    async def assign(self, request: Mapping[str, object], wait_seconds: float) -> AsyncIterator[Assignment]:
        """Choose a target, and count the request in its backlog for the length of the `with` block.

        If no target is up, this waits for one, and raises `RefusalError` after `wait_seconds`. If the block
        raises, its target is shunned for long enough that Serve can judge its health.
        """
        replicas = await self._wait_for_replicas(wait_seconds)
        assignment = self._choose(request, replicas)
        backlog = assignment.backlog
        backlog.requests += 1
        backlog.prompt_tokens += assignment.prompt_tokens
        self._assignments.add(assignment)
        try:
            yield assignment
        except Exception:
            self._shunned_until[assignment.replica] = self._clock() + _SHUN_SECONDS
            raise
        finally:
            assignment.mark_prefilled()
            backlog.requests -= 1
            backlog.used_at = self._clock()
            self._assignments.remove(assignment)

    @property
    def places(self) -> int:
        """How many sequences the running targets' batches hold."""
        return self._directory.places

    def retry_seconds(self) -> int:
        """Return when a refused client should try again.

        That is about one reply's time, spread so that those refused together do not return together.
        """
        speed = self._directory.usual_speed
        reply_seconds = min(speed.token_seconds * speed.output_tokens, _LONGEST_REPLY_SECONDS)
        return math.ceil(reply_seconds * random.uniform(1, 2))

    def status(self) -> RoutingStatus:
        return RoutingStatus(requests_by_reason=dict(self._requests_by_reason), last=self._last_choice)

    async def _wait_for_replicas(self, wait_seconds: float) -> list[str]:
        deadline = self._clock() + wait_seconds
        while True:
            replicas = self._usable_replicas()
            if replicas:
                return replicas
            self._wake_a_pool()
            if self._clock() > deadline:
                message = f"No target has been able to serve for {wait_seconds:g} seconds."
                raise RefusalError(503, message, _RETRY_SECONDS_WITHOUT_TARGETS)
            await asyncio.sleep(_WAIT_SECONDS)

    def _usable_replicas(self) -> list[str]:
        """Return the ids of the running targets that are not shunned."""
        running = self._directory.shuffled_ids
        if not self._shunned_until:
            return running
        now = self._clock()
        self._shunned_until = {replica: end for replica, end in self._shunned_until.items() if end > now}
        return [replica for replica in running if replica not in self._shunned_until]

    def _choose(self, request: Mapping[str, object], replicas: list[str]) -> Assignment:
        directory = self._directory
        if len(directory.targets) == 1 and not directory.sleeping_pools:
            self._record_choice("only replica", replicas[0])
            return self._assignment(replicas[0], prompt_tokens=0)

        # Requests with different salts cannot share a cached prefix.
        prompt_prefixes = prefixes(_prompt_parts(request), str(request.get("cache_salt")))
        prompt_tokens = 0
        if prompt_prefixes:
            _, prompt_tokens = prompt_prefixes[-1]
        cached_tokens = {
            replica: tokens
            for replica, tokens in self._prefix_homes.cached(prompt_prefixes).items()
            if replica in directory.targets and replica not in self._shunned_until
        }
        max_tokens = _max_tokens(request)
        chosen = route(
            backlogs=directory.backlogs,
            names=candidates(replicas, random.random()),
            usual=directory.usual_speed,
            prompt_tokens=prompt_tokens,
            max_tokens=max_tokens,
            cached=cached_tokens,
        )
        if directory.sleeping_pools and self._is_much_delayed(chosen, prompt_tokens, max_tokens):
            self._wake_a_pool()
        self._prefix_homes.remember(prompt_prefixes, chosen.replica)
        self._record_choice(chosen.reason, f"{chosen.replica}, expecting {chosen.seconds:.2f} s")
        return self._assignment(chosen.replica, prompt_tokens - cached_tokens.get(chosen.replica, 0))

    def _assignment(self, replica: str, prompt_tokens: float) -> Assignment:
        target = self._directory.targets[replica]
        return Assignment(target.pool, replica, target.backlog, prompt_tokens)

    def _record_choice(self, reason: str, where: str) -> None:
        self._requests_by_reason[reason] += 1
        self._last_choice = f"{reason}: {where}"

    def _is_much_delayed(self, chosen: Route, prompt_tokens: int, max_tokens: float) -> bool:
        """Return whether the request will take far longer than it would if its target were idle."""
        idle = Backlog(speed=self._directory.backlogs[chosen.replica].speed)
        alone = route(
            backlogs={chosen.replica: idle},
            names=[chosen.replica],
            usual=self._directory.usual_speed,
            prompt_tokens=prompt_tokens,
            max_tokens=max_tokens,
            cached={},
        )
        return chosen.seconds > _WAKE_SLOWDOWN * alone.seconds

    def _wake_a_pool(self) -> None:
        """Wake the first pool that has scaled to zero, unless another is still coming up."""
        now = self._clock()
        is_waking = any(now <= end for end in self._waking_until.values())
        if is_waking or not self._directory.sleeping_pools:
            return
        pool = self._directory.sleeping_pools.pop(0)
        self._waking_until[pool] = now + _WAKE_SECONDS
        self._pools[pool].wake()

    def _withdraw_stranded_calls(self) -> None:
        """Cancel the unanswered calls to a pool that has lost its last replica, so that they go elsewhere.

        Serve would hold such a call for as long as the pool has no replica.
        """
        for assignment in self._assignments:
            pool_is_empty = assignment.pool not in self._directory.serving_pools
            replica_is_gone = assignment.replica not in self._directory.listed_ids
            if assignment.withdraw and pool_is_empty and replica_is_gone:
                assignment.withdraw()


def _prompt_parts(request: Mapping[str, object]) -> list[str | tuple[int, ...]]:
    """Return a request's messages or prompts as texts, or its token ids, for matching prefixes."""
    prompt = request.get("messages") or request.get("prompt") or []
    items: list[object] = prompt if isinstance(prompt, list) else [prompt]
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], int):
        token_ids = tuple(token for token in items if isinstance(token, int))
        return [token_ids]
    return [_text_of(item) for item in items]


def _text_of(item: object) -> str:
    """Return the text of a message or a prompt. Anything else is represented by the start of its JSON."""
    content = item.get("content") if isinstance(item, dict) else item
    if isinstance(content, str):
        return content
    return msgspec.json.encode(content)[:_MOST_MEDIA_BYTES].decode("latin-1")


def _max_tokens(request: Mapping[str, object]) -> float:
    """Return a request's limit on its output, which is infinite if it has no valid one."""
    limit = request.get("max_completion_tokens") or request.get("max_tokens")
    if not isinstance(limit, int):
        return math.inf
    return min(max(limit, 1), _MOST_OUTPUT_TOKENS)
