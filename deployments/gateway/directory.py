"""What the gateway's router knows of the targets: which are running, how fast each is, and its backlog.

Speeds are polled. Backlogs are counted in the gateway as requests come and go, so that a burst between two
polls does not pile up on one replica. The requests of other gateways come from the polls too, and more
often from the lead gateway.
"""

import asyncio
import logging
import random
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Protocol

from foredraft.cluster.policies.routing import Backlog, replace_stale_speeds, usual_speed
from foredraft.deployments.gateway.known_target import KnownTarget
from foredraft.deployments.gateway.serve_details import ApplicationDetails, DeploymentDetails
from foredraft.deployments.messages import TargetLoad

_SHORTEST_POLL_SECONDS = 1.5  # A poll that comes sooner than this after a missed one is not a second miss.
_LONGEST_POLL_SECONDS = 5  # If more passes between two polls, the gateway itself was held up.

logger = logging.getLogger("ray.serve")


class RoutablePool(Protocol):
    """What routing needs of a pool of targets. `pools.PoolHandle` is the real one."""

    async def loads(self) -> dict[str, TargetLoad]: ...
    def wake(self) -> None: ...


class TargetDirectory:
    """The running targets of all pools. Replicas are known by their ids, and pools by their names."""

    def __init__(self, pools: Mapping[str, RoutablePool], clock: Callable[[], float]) -> None:
        self._pools = pools
        self._clock = clock
        self._counted_at = clock()  # when missed polls were last counted
        # A target that is stopping is not polled. One that had fallen silent before still holds requests,
        # which Serve would wait for, so its silence goes on being counted.
        self._stopped_silent: list[KnownTarget] = []

        self.targets: dict[str, KnownTarget] = {}
        self.backlogs: dict[str, Backlog] = {}  # of the same targets, as the routing policy takes them
        self.usable_ids: list[str] = []  # shuffled, since the policy compares neighbours in this list
        self.preferred_ids: list[str] = []  # those of them that are not shunned
        self.places = 0  # how many sequences the usable targets' batches hold
        self.listed_ids: set[str] = set()  # those that are starting or stopping too
        self.serving_pools: set[str] = set()
        self.sleeping_pools: list[str] = []  # scaled to zero
        self.starting_pools: set[str] = set()  # wanted, and without a target so far
        self.usual_speed = usual_speed(())
        self.model_names: dict[str, int] = {}  # with how many of the targets serve each
        self.max_model_len: int | None = None  # the last that was reported

    def update_replicas(self, application: ApplicationDetails) -> None:
        """Take the list of replicas from Serve's details, keeping what is known of those that remain."""
        targets: dict[str, KnownTarget] = {}
        self.listed_ids = set()
        self.sleeping_pools = []
        wanted_pools = set()
        for pool in self._pools:
            deployment = application.deployment(pool)
            if deployment.is_scaled_to_zero:
                self.sleeping_pools.append(pool)
            elif deployment.target_num_replicas:
                wanted_pools.add(pool)
            self.listed_ids.update(replica.replica_id for replica in deployment.replicas)
            targets |= self._targets_of(pool, deployment)

        self._stopped_silent += [target for replica, target in self.targets.items() if replica not in targets]
        self._stopped_silent = [each for each in self._stopped_silent if each.is_silent and each.own_requests]
        self.targets = targets
        self.backlogs = {replica: target.backlog for replica, target in targets.items()}
        self.serving_pools = {target.pool for target in targets.values()}
        self.starting_pools = wanted_pools - self.serving_pools
        self._rank()

    async def update_loads(self) -> None:
        """Ask every running target for its speed and its requests, and note those that do not answer."""
        asked_at = self._clock()
        asked = self.targets
        loads: dict[str, TargetLoad] = {}
        for answers in await asyncio.gather(*[self._pools[pool].loads() for pool in self.serving_pools]):
            loads |= answers

        were_usable = {replica: target.is_usable for replica, target in asked.items()}
        for replica in asked.keys() & loads.keys():
            asked[replica].take_report(loads[replica], asked_at)
        silent = [target for replica, target in asked.items() if replica not in loads]
        self._count_missed_poll(silent + self._stopped_silent, others_answered=bool(loads))
        for replica, target in asked.items():
            if target.is_usable != were_usable[replica]:
                _log_change(replica, target)
        self._rank()

        for pool in self.serving_pools:
            backlogs = [target.backlog for target in self.targets.values() if target.pool == pool]
            replace_stale_speeds(backlogs, self._clock())
        self.usual_speed = usual_speed(self.backlogs.values())
        contexts = [load.max_model_len for load in loads.values() if load.max_model_len]
        self.max_model_len = min(contexts, default=self.max_model_len)

    def shun(self, target: KnownTarget) -> None:
        """Prefer the other targets, until this one has answered another poll."""
        target.failed_at = self._clock()
        if not target.is_shunned:
            target.is_shunned = True
            self._rank()

    def _count_missed_poll(self, targets: list[KnownTarget], others_answered: bool) -> None:
        now = self._clock()
        seconds = min(now - self._counted_at, _LONGEST_POLL_SECONDS)
        if seconds < _SHORTEST_POLL_SECONDS:
            return
        self._counted_at = now
        for target in targets:
            target.miss_poll(seconds, others_answered, now)

    def _targets_of(self, pool: str, deployment: DeploymentDetails) -> dict[str, KnownTarget]:
        """Return a pool's targets: those that Serve says are running, and those that it is unsure of."""
        targets = {}
        for replica in deployment.running:
            known = self.targets.get(replica.replica_id)
            targets[replica.replica_id] = known or KnownTarget(pool, replica.node_id)

        states = {replica.replica_id: replica for replica in deployment.replicas}
        for replica_id, target in self.targets.items():
            if target.pool != pool:
                continue
            target.is_overlooked = not deployment.is_complete and replica_id not in states
            is_recovering = replica_id in states and states[replica_id].is_recovering
            if is_recovering or (target.is_overlooked and not target.has_vanished):
                targets[replica_id] = target
        return targets

    def _rank(self) -> None:
        usable = [replica for replica, target in self.targets.items() if target.is_usable]
        random.shuffle(usable)
        self.usable_ids = usable
        self.preferred_ids = [replica for replica in usable if not self.targets[replica].is_shunned]
        self.model_names = Counter(name for target in self.targets.values() for name in target.model_names)
        self.places = sum(self.targets[replica].max_batch for replica in usable)


def _log_change(replica: str, target: KnownTarget) -> None:
    if target.is_usable:
        logger.info("Target %s gets requests again.", replica)
    elif target.is_stalled:
        logger.warning("Target %s says that its engine has stalled, so it gets no requests.", replica)
    else:
        logger.warning("Target %s has stopped answering, so it gets no requests.", replica)
