"""The gateway's choice of a target for each request, across all pools.

The policy, in `cluster/policies/routing.py`, picks the replica on which a request should finish soonest. The
`Router` gives it live figures, and does what a pure function cannot: it waits while no target is up, keeps
requests from one that has failed or frozen, and wakes a pool that has scaled to zero.
"""

import asyncio
import contextlib
import math
import random
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping

import msgspec

from foredraft.cluster.config import Limits
from foredraft.cluster.policies.routing import Backlog, PrefixIndex, Route, candidates, prefixes, route
from foredraft.cluster.status import RoutingStatus
from foredraft.deployments.background import FailureLog
from foredraft.deployments.gateway.assignment import Assignment, NotTakenError, UnreachableError
from foredraft.deployments.gateway.directory import RoutablePool, TargetDirectory
from foredraft.deployments.gateway.losses import Losses
from foredraft.deployments.gateway.serve_details import ApplicationDetails
from foredraft.deployments.messages import RefusalError

_POLL_SECONDS = 2
_POLL_SECONDS_WITHOUT_TARGETS = 0.5
_POLL_SECONDS_AFTER_FAILURE = 0.25
_WAIT_SECONDS = 0.1  # between a waiting request's checks for a target
_WAKE_SLOWDOWN = 2  # against an idle replica, at which a pool that has scaled to zero is woken
_WAKE_SECONDS = 120  # that a woken pool gets to come up, before the next is tried
_LONGEST_REPLY_SECONDS = 30  # as far as `Retry-After` is concerned
_RETRY_SECONDS_WITHOUT_TARGETS = 10
_MOST_MEDIA_BYTES = 4096  # media are long in characters and not in tokens, so they count for little
_MOST_OUTPUT_TOKENS = 1 << 30


class Router:
    """The chooser of targets in one gateway."""

    def __init__(
        self,
        pools: Mapping[str, RoutablePool],
        fetch_application: Callable[[], Awaitable[ApplicationDetails]],
        limits: Limits,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.limits = limits
        self.failures = FailureLog("Polling the targets")
        self._pools = pools
        self._fetch_application = fetch_application
        self._clock = clock
        self._directory = TargetDirectory(pools, clock)
        self._prefix_homes = PrefixIndex()
        self._assignments: set[Assignment] = set()
        self._call_failed = asyncio.Event()  # since the last poll began
        self._waking_until: dict[str, float] = {}  # by pool
        self._requests_by_reason: Counter[str] = Counter()
        self._last_choice = ""

    async def keep_refreshing(self) -> None:
        """Poll the targets until cancelled. When a poll fails, routing goes on by what was last known."""
        while True:
            self._call_failed.clear()
            with self.failures.guard():
                await self.refresh()
            pause = _POLL_SECONDS if self._directory.usable_ids else _POLL_SECONDS_WITHOUT_TARGETS
            await asyncio.sleep(_POLL_SECONDS_AFTER_FAILURE)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._call_failed.wait(), pause - _POLL_SECONDS_AFTER_FAILURE)

    async def refresh(self) -> None:
        """Learn which targets are running, and then how busy and how fast they are."""
        await self.refresh_replicas()
        await self._directory.update_loads()
        self._withdraw_hopeless_calls()

    async def refresh_replicas(self) -> None:
        """Learn which targets are running."""
        self._directory.update_replicas(await self._fetch_application())
        for pool in self._directory.serving_pools:
            self._waking_until.pop(pool, None)

    @contextlib.asynccontextmanager
    async def assign(self, request: Mapping[str, object], losses: Losses) -> AsyncIterator[Assignment]:
        """Choose a target, and count the request in its backlog for the length of the `with` block.

        If no target is up, this waits for one, and raises `RefusalError` after `limits.target_wait_s`. If the
        block raises, its target is shunned, and `losses` keeps that for the request's next attempt.
        """
        losses.require_another_chance()
        replicas = await self._wait_for_replicas(losses)
        assignment = self._choose(request, replicas)
        seemed_sound = assignment.target.seems_sound(self._clock())
        backlog = assignment.target.backlog
        backlog.requests += 1
        backlog.prompt_tokens += assignment.prompt_tokens
        self._assignments.add(assignment)
        try:
            yield assignment
        except Exception as error:
            self._note_failure(assignment, error, losses, seemed_sound)
            raise
        finally:
            assignment.mark_prefilled()
            backlog.requests -= 1
            backlog.used_at = self._clock()
            self._assignments.remove(assignment)

    @property
    def can_serve(self) -> bool:
        """Whether a target can be given a request. A pool at zero counts, since a request wakes it."""
        return bool(self._directory.usable_ids or self._directory.sleeping_pools)

    @property
    def places(self) -> int:
        """How many sequences the usable targets' batches hold."""
        return self._directory.places

    @property
    def silent_ids(self) -> list[str]:
        """The running targets that have missed several polls in a row."""
        return [replica for replica, target in self._directory.targets.items() if target.is_silent]

    def retry_seconds(self) -> int:
        """Return when a refused client should try again.

        That is about one reply's time, spread so that those refused together do not return together.
        """
        speed = self._directory.usual_speed
        reply_seconds = min(speed.token_seconds * speed.output_tokens, _LONGEST_REPLY_SECONDS)
        return math.ceil(reply_seconds * random.uniform(1, 2))

    def status(self) -> RoutingStatus:
        return RoutingStatus(requests_by_reason=dict(self._requests_by_reason), last=self._last_choice)

    def _note_failure(
        self, assignment: Assignment, error: Exception, losses: Losses, seemed_sound: bool
    ) -> None:
        now = self._clock()
        self._directory.shun(assignment.target)
        self._call_failed.set()
        if isinstance(error, NotTakenError):
            losses.note_not_taken(now)
            return
        losses.note_loss(assignment.replica, now)
        if isinstance(error, ConnectionError):  # which a target raises when its engine has died or stalled
            is_suspect = seemed_sound and not assignment.is_prefilled
            losses.note_engine_failure(assignment.replica, now, is_suspect)

    async def _wait_for_replicas(self, losses: Losses) -> list[str]:
        if losses.waiting_since is None:
            losses.waiting_since = max(self._clock(), losses.not_before)
        while True:
            now = self._clock()
            wait_seconds = self.limits.target_wait_s
            if now - losses.waiting_since > wait_seconds:
                message = f"No target has been able to serve for {wait_seconds:g} seconds."
                raise RefusalError(503, message, _RETRY_SECONDS_WITHOUT_TARGETS)
            replicas = self._best_replicas(losses, now)
            if not replicas:
                self._wake_a_pool()
            elif now >= losses.not_before:
                return replicas
            await asyncio.sleep(_WAIT_SECONDS)

    def _best_replicas(self, losses: Losses, now: float) -> list[str]:
        """Return the targets for a request. It gets one that has failed only if there is no other."""
        directory = self._directory
        if not losses.lost_at:
            return directory.preferred_ids or directory.usable_ids
        allowed = [replica for replica in directory.usable_ids if losses.allows(replica, now)]
        untried = [replica for replica in allowed if replica not in losses.lost_at]
        preferred = [replica for replica in untried if not directory.targets[replica].is_shunned]
        return preferred or untried or allowed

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
            if replica in replicas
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
        return Assignment(replica, self._directory.targets[replica], prompt_tokens)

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
        pool = self._directory.sleeping_pools[0]
        self._waking_until[pool] = now + _WAKE_SECONDS
        self._pools[pool].wake()

    def _withdraw_hopeless_calls(self) -> None:
        """End the calls that would otherwise wait for minutes, so that their requests go elsewhere."""
        for assignment in self._assignments:
            target = assignment.target
            if target.is_unreachable and target.silent_seconds >= self.limits.stall_s:
                assignment.withdraw(UnreachableError())
            elif self._is_stranded(assignment):
                assignment.withdraw(NotTakenError())

    def _is_stranded(self, assignment: Assignment) -> bool:
        """Return whether a call's pool has lost its last replica. Serve holds it until there is another."""
        pool_is_empty = assignment.target.pool not in self._directory.serving_pools
        replica_is_gone = assignment.replica not in self._directory.listed_ids
        may_be_there = assignment.is_answered or assignment.target.is_overlooked
        return pool_is_empty and replica_is_gone and not may_be_there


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
