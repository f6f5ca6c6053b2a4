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
from collections import Counter, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Mapping, Sequence

from foredraft.cluster.config import Limits
from foredraft.cluster.policies.routing import (
    Backlog,
    Prefix,
    PrefixIndex,
    Route,
    candidates,
    home_of,
    landmarks,
    prefixes,
    route,
)
from foredraft.cluster.status import RoutingStatus
from foredraft.deployments.background import FailureLog
from foredraft.deployments.gateway.assignment import Assignment, NotTakenError, UnreachableError
from foredraft.deployments.gateway.directory import RoutablePool, TargetDirectory
from foredraft.deployments.gateway.losses import Losses
from foredraft.deployments.gateway.prompt_parts import cache_scope, output_limit, prompt_parts
from foredraft.deployments.gateway.serve_details import ApplicationDetails
from foredraft.deployments.gateway.sharing.messages import SentPrompt
from foredraft.deployments.messages import RefusalError
from foredraft.telemetry.tracing.gateway_trace import Routing

_POLL_SECONDS = 2
_POLL_SECONDS_WITHOUT_TARGETS = 0.5
_POLL_SECONDS_AFTER_FAILURE = 0.25
_WAIT_SECONDS = 0.1  # between a waiting request's checks for a target
_WAKE_SLOWDOWN = 2  # against an idle replica, at which a pool that has scaled to zero is woken
_WAKE_SECONDS = 120  # that a woken pool gets to come up, before the next is tried
_LONGEST_REPLY_SECONDS = 30  # as far as `Retry-After` is concerned
_RETRY_SECONDS_WITHOUT_TARGETS = 10
_TARGETS_POLLED_PER_SECOND = 64  # at most, so that a large fleet's polls leave the gateway time to relay
_MOST_UNSHARED_PROMPTS = 1024
_ONLY_REPLICA = "only replica"  # as the reason for a choice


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
        self.base_names: Collection[str] = ()  # any other `model` is an adapter
        self.failures = FailureLog("Polling the targets")
        self._pools = pools
        self._fetch_application = fetch_application
        self._clock = clock
        self._directory = TargetDirectory(pools, clock)
        self._prefix_homes = PrefixIndex()
        self._assignments: set[Assignment] = set()
        self._call_failed = asyncio.Event()  # since the last poll began
        self._waking_until: dict[str, float] = {}  # by pool
        self._pools_that_served: set[str] = set()  # since they last slept
        self._other_gateways = 0
        self._unshared_prompts: deque[SentPrompt] = deque(maxlen=_MOST_UNSHARED_PROMPTS)
        self._why_hopeless: str | None = None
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
            pause = max(pause, len(self._directory.targets) / _TARGETS_POLLED_PER_SECOND)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._call_failed.wait(), pause - _POLL_SECONDS_AFTER_FAILURE)

    async def refresh(self) -> None:
        """Learn which targets are running, and then how busy and how fast they are."""
        await self.refresh_replicas()
        await self._directory.update_loads()
        self._withdraw_hopeless_calls()

    async def refresh_replicas(self) -> None:
        """Learn which targets are running."""
        directory = self._directory
        directory.update_replicas(await self._fetch_application())
        for pool in directory.sleeping_pools:
            self._pools_that_served.discard(pool)
            if self._waking_until.get(pool, math.inf) < self._clock():
                del self._waking_until[pool]
        self._pools_that_served |= directory.serving_pools
        for pool in directory.serving_pools:
            self._waking_until.pop(pool, None)
        for pool in directory.starting_pools - self._pools_that_served:  # another gateway has woken it
            self._waking_until.setdefault(pool, self._clock() + _WAKE_SECONDS)

    def give_up(self, reason: str) -> None:
        """Refuse the requests that wait for a target, since none will come."""
        self._why_hopeless = reason
        for assignment in self._assignments:
            if not assignment.is_answered:
                assignment.withdraw(NotTakenError())

    def requests_by_target(self) -> dict[str, int]:
        """Return how many of this gateway's requests each target has, leaving out those that have none."""
        return Counter(assignment.replica for assignment in self._assignments)

    def take_sent_prompts(self) -> list[SentPrompt]:
        """Return where prompts have gone since this was last asked, for the other gateways."""
        prompts = list(self._unshared_prompts)
        self._unshared_prompts.clear()
        return prompts

    def note_other_gateways(
        self, count: int, requests_by_target: Mapping[str, int], prompts: Iterable[SentPrompt]
    ) -> None:
        """Take what the other gateways have in progress, and where they have lately sent prompts."""
        self._other_gateways = count
        for replica, target in self._directory.targets.items():
            target.count_foreign_requests(requests_by_target.get(replica, 0))
        for prompt_prefixes, replica in prompts:
            self._prefix_homes.remember(prompt_prefixes, replica)

    @contextlib.asynccontextmanager
    async def assign(self, request: Mapping[str, object], losses: Losses) -> AsyncIterator[Assignment]:
        """Choose a target, and count the request in its backlog for the length of the `with` block.

        If no target is up, this waits for one, and raises `RefusalError` after `limits.target_wait_s`. If the
        block raises, its target is shunned, and `losses` keeps that for the request's next attempt.
        """
        losses.require_another_chance()
        replicas = await self._wait_for_replicas(losses)
        assignment = self._choose(request, self._having_the_model(replicas, request.get("model")))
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
    def foreign_requests(self) -> int:
        """How many requests the usable targets have from other gateways."""
        return sum(each.foreign_requests for each in self._directory.targets.values() if each.is_usable)

    @property
    def model_names(self) -> Collection[str]:
        """The names that the running targets answer to."""
        return self._directory.model_names.keys()

    @property
    def max_model_len(self) -> int | None:
        return self._directory.max_model_len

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
            if self._why_hopeless is not None:
                raise RefusalError(503, self._why_hopeless)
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

    def _having_the_model(self, replicas: list[str], name: object) -> list[str]:
        """During a rollout that adds or removes a name, return the replicas that serve it."""
        directory = self._directory
        if not isinstance(name, str) or directory.model_names.get(name, 0) in (0, len(directory.targets)):
            return replicas
        # One that has not yet said what it serves is new, like the config that this gateway follows.
        names_of = {replica: directory.targets[replica].model_names for replica in replicas}
        return [replica for replica, names in names_of.items() if name in names or not names] or replicas

    def _choose(self, request: Mapping[str, object], replicas: list[str]) -> Assignment:
        directory = self._directory
        if len(directory.targets) == 1 and not directory.sleeping_pools:
            self._record_choice(_ONLY_REPLICA, replicas[0])
            return self._assignment(replicas[0], prompt_tokens=0, routing=Routing(_ONLY_REPLICA))

        started_at = time.monotonic_ns()
        prompt_prefixes = prefixes(prompt_parts(request), cache_scope(request, self.base_names))
        prompt_tokens = 0
        if prompt_prefixes:
            _, prompt_tokens = prompt_prefixes[-1]
        cached_tokens = {
            replica: tokens
            for replica, tokens in self._prefix_homes.cached(prompt_prefixes).items()
            if replica in replicas
        }
        max_tokens = output_limit(request)
        chosen = route(
            backlogs=directory.backlogs,
            names=candidates(replicas, random.random()),
            usual=directory.usual_speed,
            prompt_tokens=prompt_tokens,
            max_tokens=max_tokens,
            cached=cached_tokens,
            home=None if cached_tokens else self._home(prompt_prefixes, replicas),
        )
        if directory.sleeping_pools and self._is_much_delayed(chosen, prompt_tokens, max_tokens):
            self._wake_a_pool()
        self._prefix_homes.remember(prompt_prefixes, chosen.replica)
        if self._other_gateways and prompt_prefixes:
            self._unshared_prompts.append((landmarks(prompt_prefixes), chosen.replica))
        self._record_choice(chosen.reason, f"{chosen.replica}, expecting {chosen.seconds:.2f} s")
        cached_there = cached_tokens.get(chosen.replica, 0)
        routing = Routing(
            reason=chosen.reason,
            candidates=len(replicas),
            expected_seconds=chosen.seconds,
            cached_tokens=round(cached_there),
            took_ns=time.monotonic_ns() - started_at,
        )
        return self._assignment(chosen.replica, prompt_tokens - cached_there, routing)

    def _home(self, prompt_prefixes: Sequence[Prefix], replicas: list[str]) -> str | None:
        """Return where another gateway would have sent this prompt, in case it has only just done so."""
        if not self._other_gateways or not prompt_prefixes:
            return None
        return home_of(prompt_prefixes[0], replicas)

    def _assignment(self, replica: str, prompt_tokens: float, routing: Routing) -> Assignment:
        return Assignment(replica, self._directory.targets[replica], prompt_tokens, routing)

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
