"""Hand a plan to Serve, and see it through: unblock a rollout that sticks, and undo one that fails.

Serve goes on with a change if this process ends. Only the unblocking and the undoing are then lost, and
applying the same config again takes those up.
"""

import contextlib
import time
from collections.abc import Callable, Iterable
from dataclasses import replace

import ray

from foredraft.cluster.errors import DeployError
from foredraft.cluster.placement.pools import TARGET
from foredraft.cluster.policies.rollout import RolloutProgress, unblock
from foredraft.deployments import ray_internals
from foredraft.deployments.changing import versions
from foredraft.deployments.changing.planning import Action, ChangePlan
from foredraft.deployments.changing.replaced import remember_replaced
from foredraft.deployments.changing.room import as_ray_has_placed, measure_room, rollout_for
from foredraft.deployments.changing.running import (
    launch_of,
    progress_of,
    read_details,
)
from foredraft.deployments.changing.versions import VersionedDeployment
from foredraft.deployments.gateway.serve_details import ApplicationDetails, ReplicaDetails
from foredraft.deployments.messages import GATEWAY
from foredraft.deployments.startup.nodes import running_cluster

Say = Callable[[str], None]  # shows the operator a sentence

_POLL_SECONDS = 0.5
_TAKE_UP_SECONDS = 60


class _OvertakenError(DeployError):
    """Someone else has changed or deleted the application, which must not be undone."""


def apply_plan(plan: ChangePlan, patience_seconds: float, say: Say) -> None:
    """Carry out a plan, and return once its replicas serve.

    `patience_seconds` is how long a replica may wait for a node. Raises `DeployError` if the change fails,
    after putting back what ran before.
    """
    for step in plan.steps:
        if step.action is Action.RESTART:
            remember_replaced(plan.entry.name, plan.fallback[step.name], successor=step.deployment)
    stages = plan.stages()
    try:
        for stage in stages:
            change = _Change(plan, stage, patience_seconds, say)
            if plan.changes_anything:
                change.submit()
            change.follow()
            if plan.swaps_pools:
                _require_a_lasting_target(plan.entry.name, lasting=stages[-1].keys())
    except _OvertakenError:
        raise
    except DeployError as failure:
        if plan.running is None or not (plan.changes_anything or plan.fallback != plan.running.deployments):
            raise
        say(f"{failure.message}\nGoing back to what ran before.")
        try:
            _undo(plan, plan.running.details.route_prefix, patience_seconds, say)
        except DeployError as second_failure:
            raise DeployError(f"the change failed, and so did going back: {second_failure.message}") from None
        raise DeployError(f"the change was undone, since {failure.message}") from None


def _require_a_lasting_target(app_name: str, lasting: Iterable[str]) -> None:
    """Raise unless one of the pools that will remain has a target that serves, or has scaled to zero."""
    application = read_details(app_name)
    pools = [application.deployment(name) for name in lasting if name.startswith(TARGET)]
    if not any(pool.running or pool.is_scaled_to_zero for pool in pools):
        raise DeployError("no target of the new hardware has a node, so removing the old would end service")


def _undo(plan: ChangePlan, route_prefix: str | None, patience_seconds: float, say: Say) -> None:
    """Deploy again what ran before a plan. The replicas that are left of that have its version, and stay."""
    failed = versions.fetch_deployments(plan.entry.name)
    details = read_details(plan.entry.name)
    deployments = dict(plan.fallback)
    for name, old in plan.fallback.items():
        if name in failed and failed[name].version != old.version:
            replicas = details.deployment(name)
            room = measure_room(old, failed[name], replicas, running_cluster() or [])
            deployments[name] = old.with_rollout(rollout_for(old, progress_of(replicas), room))

    entry = plan.entry.model_copy(update={"route_prefix": route_prefix})
    change = _Change(replace(plan, entry=entry), deployments, patience_seconds, say)
    change.submit()
    change.follow()


class _Change:
    """One set of deployments on its way to running."""

    def __init__(
        self, plan: ChangePlan, deployments: dict[str, VersionedDeployment], patience_seconds: float, say: Say
    ) -> None:
        self._entry = plan.entry
        self._deployments = dict(deployments)
        self._before = {step.name: step.before for step in plan.steps}
        self._kept = {step.name for step in plan.steps if step.action is Action.KEEP}
        self._replaced = plan.fallback
        self._patience_seconds = patience_seconds
        self._say = say
        self._shown: dict[str, RolloutProgress] = {}
        self._blocked_since: dict[str, float] = {}
        self._left_waiting: set[str] = set()  # pools whose further replicas the cluster has no room for

    def submit(self) -> None:
        """Hand the deployments to Serve, and wait until its controller has taken them up."""
        before = read_details(self._entry.name)
        removed = before.deployments.keys() - self._deployments.keys()
        versions.deploy(self._entry, GATEWAY, self._deployments.values())
        deadline = time.monotonic() + _TAKE_UP_SECONDS
        while not self._is_taken_up(removed):
            if time.monotonic() > deadline:
                raise _OvertakenError("Serve has not taken up the change; see whether another was deployed")
            time.sleep(_POLL_SECONDS / 5)
        for name in removed:
            _end_unplaced(before.deployments[name].replicas)

    def follow(self) -> None:
        """Return once every deployment is done. Raises `DeployError` if one cannot be."""
        while True:
            details = read_details(self._entry.name)  # Ray retries this while the controller restarts
            if details.status in ("", "DELETING"):
                raise _OvertakenError(f"{self._entry.name} was deleted meanwhile")
            # Serve lists no deployment from the moment that it is given another config to build.
            if not details.deployments or self._is_overtaken():
                raise _OvertakenError(f"another change to {self._entry.name} has taken this one's place")
            for deployment in details.deployments.values():
                _end_unplaced(each for each in deployment.replicas if each.state == "STOPPING")
            stuck = self._stuck_deployments(details)
            done = [self._advance(name, details, is_stuck=name in stuck) for name in self._deployments]
            if all(done):
                return
            time.sleep(_POLL_SECONDS)

    def _is_taken_up(self, removed: Iterable[str]) -> bool:
        if not all(versions.is_removed(self._entry.name, name) for name in removed):
            return False
        held = versions.fetch_deployments(self._entry.name)
        return all(name in held and held[name].is_like(each) for name, each in self._deployments.items())

    def _is_overtaken(self) -> bool:
        held = versions.fetch_deployments(self._entry.name)
        return any(
            name in held and held[name].version != each.version for name, each in self._deployments.items()
        )

    def _advance(self, name: str, application: ApplicationDetails, is_stuck: bool) -> bool:
        """Do what one deployment needs now, and return whether it is done."""
        details = application.deployment(name)
        if details.failed_to_start:
            raise DeployError(f"{name} could not start: {details.cause}")
        progress = progress_of(details)
        # Replicas that the scaling policy adds meanwhile are not waited for.
        needed = min(progress.wanted, max(self._deployments[name].min_replicas, self._before[name].serving))
        is_listed = name in application.deployments
        if is_listed and not progress.outdated and (progress.current >= needed or name in self._left_waiting):
            return True

        self._show(name, progress)
        if not is_stuck:
            self._blocked_since.pop(name, None)
            return False
        now = time.monotonic()
        if now - self._blocked_since.setdefault(name, now) > self._patience_seconds:
            del self._blocked_since[name]
            self._deal_with_block(name, progress, application)
        return False

    def _stuck_deployments(self, application: ApplicationDetails) -> set[str]:
        """Return the names of those that wait for room which nothing under way will free."""
        unmet = versions.unmet_demands()
        progress = {name: progress_of(details) for name, details in application.deployments.items()}
        for name in progress.keys() & self._deployments.keys():
            without_room = unmet.count(self._deployments[name].demand)
            progress[name] = as_ray_has_placed(progress[name], without_room)
        # One pool may be waiting for the room that another is about to free.
        if any(_frees_room(pool) for name, pool in progress.items() if name != GATEWAY):
            return set()
        return {name for name, each in progress.items() if each.is_blocked}

    def _deal_with_block(self, name: str, progress: RolloutProgress, application: ApplicationDetails) -> None:
        """Make room for a replica that has stayed unplaced, or give up on it."""
        new = self._deployments[name]
        launch = launch_of(new)
        needs = "a node" if launch is None else launch.spec.needs()
        wait = f"{name} has waited {self._patience_seconds:g} s for {needs}"
        if not progress.outdated and (progress.current or not self._before[name].serving):
            self._say(f"{wait}. Serve starts its other replicas when there is room.")
            self._left_waiting.add(name)
            return

        old = self._replaced.get(name, new)
        room = measure_room(new, old, application.deployment(name), running_cluster() or [])
        rollout = unblock(progress, room)
        if rollout is None:
            raise DeployError(f"{wait}, and stopping an old replica would not make room")
        self._say(f"{wait}, so an old replica stops first.")
        if _serving_targets(application) == 1 and name.startswith(TARGET):
            self._say("It is the only target, so service pauses until the new one has loaded.")
        self._deployments[name] = new.with_rollout(rollout)
        self.submit()

    def _show(self, name: str, progress: RolloutProgress) -> None:
        if progress == self._shown.get(name):
            return
        self._shown[name] = progress
        is_in_place = name in self._kept and not self._before[name].outdated
        not_yet_current = "taking the new settings" if is_in_place else "outdated"
        others = {
            not_yet_current: progress.outdated,
            "loading": progress.loading,
            "pending": progress.unplaced,
            "stopping": progress.stopping,
        }
        counts = [f"{count} {stage}" for stage, count in others.items() if count]
        self._say(", ".join([f"{name}: {progress.current} of {progress.wanted} up to date", *counts]))


def _frees_room(pool: RolloutProgress) -> bool:
    return bool(pool.stopping or (pool.loading and pool.outdated))


def _serving_targets(application: ApplicationDetails) -> int:
    pools = [details for name, details in application.deployments.items() if name.startswith(TARGET)]
    return sum(progress_of(pool).serving for pool in pools)


def _end_unplaced(replicas: Iterable[ReplicaDetails]) -> None:
    """Of these replicas, which Serve is stopping, kill those that never had a node.

    Serve waits out the whole drain time for such a replica to answer, and holds up a rollout meanwhile.
    """
    for replica in replicas:
        if replica.node_id is None and replica.actor_name:
            with contextlib.suppress(ValueError):  # it has just gone
                ray.kill(ray.get_actor(replica.actor_name, namespace=ray_internals.SERVE_NAMESPACE))
