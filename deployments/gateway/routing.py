"""The gateway's choice of a target across all pools, and the Serve router that carries it out."""

import asyncio
import contextlib
import math
import random
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from foredraft.cluster.policies.capacity import Speed
from foredraft.cluster.policies.routing import (
    Backlog,
    PrefixHomes,
    candidates,
    prefixes,
    replace_stale_speeds,
    route,
    usual_speed,
)
from foredraft.deployments.broadcast import ask_replicas
from foredraft.deployments.gateway.overview import Overview
from foredraft.deployments.messages import RefusalError

_POLL_SECONDS = 2
_SUSPECT_SECONDS = 15  # longer than three failed health checks take
_WAKE_SLOWDOWN = 2  # against an idle replica, at which a pool that has scaled to zero is woken
_WAKE_SECONDS = 120  # that a woken pool gets to come up, before the next is tried


@dataclass(eq=False)
class Ticket:
    pool: str
    replica: str
    backlog: Backlog
    prompt_tokens: float = 0
    withdraw: Callable[[], None] | None = None  # its call, until a replica has answered that

    def prefilled(self) -> None:
        self.backlog.prompt_tokens, self.prompt_tokens = self.backlog.prompt_tokens - self.prompt_tokens, 0


def _prompt(body: Mapping[str, Any]) -> list[Any]:
    prompt = body.get("messages") or body.get("prompt") or []
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], int):
        return [tuple(token for token in prompt if isinstance(token, int))]
    parts = prompt if isinstance(prompt, list) else [prompt]
    contents = (part.get("content") if isinstance(part, dict) else part for part in parts)
    # Media are long in characters and not in tokens, so they count for little.
    return [
        part if isinstance(part, str) else msgspec.json.encode(part)[:4096].decode("latin-1")
        for part in contents
    ]


class Router:
    """Speeds are polled. Backlogs are counted here, so that a burst does not pile up on one replica."""

    def __init__(self, pools: Mapping[str, Any], overview: Overview) -> None:
        self._pools, self._overview = pools, overview
        self._backlogs: dict[str, Backlog] = {}
        self._pool_of: dict[str, str] = {}
        self._foreign: dict[str, int] = {}  # requests from other gateways
        self._asleep, self._waking = list[str](), dict[str, float]()
        self._tickets = set[Ticket]()
        self._batches, self._suspects = dict[str, int](), dict[str, float]()
        self._names, self._usual = list[str](), usual_speed(())
        self._homes, self._reasons, self._last = PrefixHomes(), Counter[str](), ""

    async def follow(self) -> None:
        while True:
            with contextlib.suppress(Exception):  # it routes by what it last knew
                await self._look()
            await asyncio.sleep(_POLL_SECONDS if self._backlogs else 0.5)

    @property
    def places(self) -> int:
        """How many requests the running targets' batches hold."""
        return sum(self._batches.values())

    def retry_seconds(self) -> int:
        """About one reply's time, spread so that those refused together do not return together."""
        return math.ceil(
            min(self._usual.token_seconds * self._usual.output_tokens, 30) * random.uniform(1, 2)
        )

    @contextlib.asynccontextmanager
    async def ticket(self, body: Mapping[str, Any], patience: float) -> AsyncIterator[Ticket]:
        """Waits for a target if none is up. One that fails its ticket is shunned until Serve judges it."""
        deadline = time.monotonic() + patience
        while not (names := self._trusted()):
            if self._asleep:
                self._wake()
            if time.monotonic() > deadline:
                raise RefusalError(503, f"No target has been able to serve for {patience:g} seconds.", 10)
            await asyncio.sleep(0.1)
        ticket = self._choose(body, names)
        ticket.backlog.requests += 1
        ticket.backlog.prompt_tokens += ticket.prompt_tokens
        self._tickets.add(ticket)
        try:
            yield ticket
        except Exception:
            self._suspects[ticket.replica] = time.monotonic() + _SUSPECT_SECONDS
            raise
        finally:
            ticket.prefilled()
            ticket.backlog.requests -= 1
            ticket.backlog.used_at = time.monotonic()
            self._tickets.remove(ticket)

    def status(self) -> dict[str, Any]:
        return {"requests_by_reason": dict(self._reasons), "last": self._last}

    def _trusted(self) -> list[str]:
        if self._suspects:
            self._suspects = {name: end for name, end in self._suspects.items() if end > time.monotonic()}
        return [name for name in self._names if name not in self._suspects] if self._suspects else self._names

    def _wake(self) -> None:
        if (now := time.monotonic()) > max(self._waking.values(), default=0):
            self._waking[pool := self._asleep.pop(0)] = now + _WAKE_SECONDS
            self._pools[pool].load.remote()  # any call makes Serve start a replica

    def _withdraw_stranded(self, listed: set[str]) -> None:
        """Serve would hold a call to a pool that has lost its last replica for as long as it has none."""
        serving = set(self._pool_of.values())
        for ticket in self._tickets:
            if ticket.withdraw and ticket.pool not in serving and ticket.replica not in listed:
                ticket.withdraw()

    def _choose(self, body: Mapping[str, Any], names: list[str]) -> Ticket:
        backlogs = self._backlogs
        if len(backlogs) == 1 and not self._asleep:
            self._note("only replica", names[0])
            return Ticket(self._pool_of[names[0]], names[0], backlogs[names[0]])
        found = prefixes(_prompt(body), str(body.get("cache_salt")))
        tokens = found[-1][1] if found else 0
        cached = {
            name: n
            for name, n in self._homes.cached(found).items()
            if name in backlogs and name not in self._suspects
        }
        most = body.get("max_completion_tokens") or body.get("max_tokens")
        most = min(max(most, 1), 1 << 30) if isinstance(most, int) else math.inf
        chosen = route(backlogs, candidates(names, random.random()), self._usual, tokens, most, cached)
        backlog = backlogs[chosen.replica]
        alone = route({"": Backlog(backlog.speed)}, [""], self._usual, tokens, most, {}).seconds
        if self._asleep and chosen.seconds > _WAKE_SLOWDOWN * alone:
            self._wake()
        self._homes.remember(found, chosen.replica)
        self._note(chosen.reason, f"{chosen.replica}, expecting {chosen.seconds:.2f} s")
        return Ticket(
            self._pool_of[chosen.replica], chosen.replica, backlog, tokens - cached.get(chosen.replica, 0)
        )

    def _note(self, reason: str, where: str) -> None:
        self._reasons[reason] += 1
        self._last = f"{reason}: {where}"

    async def _look(self) -> None:
        deployments = (await self._overview.application()).get("deployments", {})
        ours = {name: deployments[name] for name in self._pools if name in deployments}
        self._asleep = [name for name, each in ours.items() if not each["target_num_replicas"]]
        self._pool_of = {
            replica["replica_id"]: name
            for name, each in ours.items()
            for replica in each["replicas"]
            if replica["state"] == "RUNNING"
        }
        self._withdraw_stranded({r["replica_id"] for each in ours.values() for r in each["replicas"]})
        self._waking = {pool: end for pool, end in self._waking.items() if pool not in self._pool_of.values()}
        self._backlogs = {name: self._backlogs.get(name) or Backlog() for name in self._pool_of}
        self._names = random.sample(list(self._pool_of), len(self._pool_of))
        self._foreign = {name: self._foreign.get(name, 0) for name in self._pool_of}
        self._batches = {name: batch for name, batch in self._batches.items() if name in self._pool_of}
        pools = [ask_replicas(self._pools[name], "load") for name in set(self._pool_of.values())]
        for answers in await asyncio.gather(*pools):
            for name in answers.keys() & self._backlogs.keys():
                backlog, report = self._backlogs[name], answers[name]
                self._batches[name] = report["max_batch"]
                backlog.speed = report["speed"] and Speed(**report["speed"])
                foreign = max(report["ongoing"] - (backlog.requests - self._foreign[name]), 0)
                backlog.requests, self._foreign[name] = (
                    backlog.requests + foreign - self._foreign[name],
                    foreign,
                )
        for pool in ours:
            members = [self._backlogs[name] for name, its_pool in self._pool_of.items() if its_pool == pool]
            replace_stale_speeds(members, time.monotonic())
        self._usual = usual_speed(self._backlogs.values())
