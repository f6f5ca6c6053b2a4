"""What the gateway's router knows of the targets: which are running, how fast each is, and its backlog.

Speeds are polled. Backlogs are counted in the gateway as requests come and go, so that a burst between two
polls does not pile up on one replica. A poll adds the requests that other gateways have sent.
"""

import asyncio
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from foredraft.cluster.policies.routing import Backlog, replace_stale_speeds, usual_speed
from foredraft.deployments.gateway.serve_details import ApplicationDetails
from foredraft.deployments.messages import TargetLoad


class RoutablePool(Protocol):
    """What routing needs of a pool of targets. `pools.PoolHandle` is the real one."""

    async def loads(self) -> dict[str, TargetLoad]: ...
    def wake(self) -> None: ...


@dataclass(slots=True)
class KnownTarget:
    """One running Target replica."""

    pool: str
    backlog: Backlog = field(default_factory=Backlog)  # its requests include `foreign_requests`
    foreign_requests: int = 0  # from other gateways, as of the last poll
    max_batch: int = 0  # 0 until it has answered a poll

    def take_report(self, load: TargetLoad) -> None:
        own_requests = self.backlog.requests - self.foreign_requests
        self.foreign_requests = max(load.ongoing_requests - own_requests, 0)
        self.backlog.requests = own_requests + self.foreign_requests
        self.backlog.speed = load.speed
        self.max_batch = load.max_batch


class TargetDirectory:
    """The running targets of all pools. Replicas are known by their ids, and pools by their names."""

    def __init__(self, pools: Mapping[str, RoutablePool], clock: Callable[[], float]) -> None:
        self._pools = pools
        self._clock = clock
        self.targets: dict[str, KnownTarget] = {}
        self.backlogs: dict[str, Backlog] = {}  # of the same targets, as the routing policy takes them
        self.shuffled_ids: list[str] = []  # the policy compares neighbours in this list
        self.listed_ids: set[str] = set()  # those that are starting or stopping too
        self.serving_pools: set[str] = set()
        self.sleeping_pools: list[str] = []  # scaled to zero
        self.usual_speed = usual_speed(())

    @property
    def places(self) -> int:
        """How many sequences the running targets' batches hold."""
        return sum([target.max_batch for target in self.targets.values()])

    def update_replicas(self, application: ApplicationDetails) -> None:
        """Take the list of replicas from Serve's details, keeping what is known of those that remain."""
        known = self.targets
        self.targets = {}
        self.listed_ids = set()
        self.sleeping_pools = []
        for pool in self._pools:
            deployment = application.deployments.get(pool)
            if deployment is None:
                continue
            if deployment.is_scaled_to_zero:
                self.sleeping_pools.append(pool)
            self.listed_ids.update(replica.replica_id for replica in deployment.replicas)
            for replica in deployment.running:
                self.targets[replica.replica_id] = known.get(replica.replica_id) or KnownTarget(pool)

        self.backlogs = {replica: target.backlog for replica, target in self.targets.items()}
        self.shuffled_ids = random.sample(list(self.targets), len(self.targets))
        self.serving_pools = {target.pool for target in self.targets.values()}

    async def update_loads(self) -> None:
        """Ask every running target for its speed and its requests."""
        polls = [self._pools[pool].loads() for pool in self.serving_pools]
        for loads in await asyncio.gather(*polls):
            for replica, load in loads.items():
                if replica in self.targets:
                    self.targets[replica].take_report(load)

        for pool in self.serving_pools:
            backlogs = [target.backlog for target in self.targets.values() if target.pool == pool]
            replace_stale_speeds(backlogs, self._clock())
        self.usual_speed = usual_speed(self.backlogs.values())
