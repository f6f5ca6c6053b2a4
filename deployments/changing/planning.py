"""Decide what a new config does to each deployment of an application."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum

from ray.serve.schema import ServeApplicationSchema

from foredraft.cluster.placement.auto_hardware import describe_auto_hardware
from foredraft.cluster.placement.hardware import Node
from foredraft.cluster.placement.pools import TARGET
from foredraft.cluster.placement.seating import place
from foredraft.cluster.policies.rollout import Rollout, RolloutProgress, Room
from foredraft.deployments.changing.building import Build, WantedApplication, build
from foredraft.deployments.changing.differences import compare
from foredraft.deployments.changing.learning import require_safe_learning
from foredraft.deployments.changing.reasons import restart_reasons
from foredraft.deployments.changing.replaced import last_settled
from foredraft.deployments.changing.room import FreeResources, free_after_change, measure_room, rollout_for
from foredraft.deployments.changing.running import RunningApplication, config_of, progress_of
from foredraft.deployments.changing.versions import VersionedDeployment
from foredraft.deployments.launch import with_absolute_trace_directory
from foredraft.deployments.messages import GATEWAY

# Serve's options that follow from the live settings.
_DERIVED_OPTIONS = ("user_config", "num_replicas", "autoscaling_config", "graceful_shutdown_timeout_s")


class Action(Enum):
    """What happens to a deployment's replicas."""

    KEEP = "keep"
    START = "start"
    RESTART = "restart"
    REMOVE = "remove"


@dataclass(frozen=True)
class DeploymentChange:
    """What happens to one deployment."""

    name: str
    action: Action
    deployment: VersionedDeployment  # what Serve is handed, unless it is being removed
    before: RolloutProgress  # its replicas as the plan found them
    reasons: list[str] = field(default_factory=list)  # for a restart
    room: Room | None = None  # for a restart

    @property
    def leaves_none_serving(self) -> bool:
        """Whether the deployment has no replica for a while, or from now on."""
        if self.room is not None and not self.deployment.rollout.starts_new_first:
            is_alone = min(self.before.serving, self.deployment.max_replicas) <= 1
            return is_alone or self.room.beside_one_old == 0
        return self.action is Action.REMOVE or not self.before.serving


@dataclass(frozen=True)
class ChangePlan:
    """How one application gets from what is running to what a file asks for."""

    entry: ServeApplicationSchema
    running: RunningApplication | None
    fallback: dict[str, VersionedDeployment]  # what to go back to, if the change fails
    steps: list[DeploymentChange]
    in_place: list[str]  # a phrase for each thing that changes under the running replicas
    notes: list[str]

    @property
    def changes_anything(self) -> bool:
        return bool(self.in_place) or any(step.action is not Action.KEEP for step in self.steps)

    @property
    def pauses_service(self) -> bool:
        """Whether there are targets serving now, and will be none for a while."""
        pools = [step for step in self.steps if step.name.startswith(TARGET)]
        serves_now = any(step.before.serving for step in pools)
        return serves_now and not self.swaps_pools and all(step.leaves_none_serving for step in pools)

    @property
    def swaps_pools(self) -> bool:
        """Whether one pool of targets starts while another is removed."""
        actions = {step.action for step in self.steps if step.name.startswith(TARGET)}
        return {Action.START, Action.REMOVE} <= actions

    def stages(self) -> list[dict[str, VersionedDeployment]]:
        """Return the sets of deployments that Serve is handed in turn, each once the last one runs.

        Serve stops a removed pool at once, and a gateway knows only the pools that it was built with. So a
        swap starts the new pools, then moves to the new gateway, and only then removes the old pools.
        """
        final = {step.name: step.deployment for step in self.steps if step.action is not Action.REMOVE}
        if not self.swaps_pools or self.running is None:
            return [final]
        with_old_pools = self.running.deployments | final
        return [with_old_pools | {GATEWAY: self.running.deployments[GATEWAY]}, with_old_pools, final]


def plan_change(
    request: WantedApplication, running: RunningApplication | None, nodes: Sequence[Node]
) -> ChangePlan:
    """Check a request, and plan it. Nothing is changed. Raises `DeployError` to refuse it."""
    built = build(request, running, nodes)
    if running is not None:
        require_safe_learning(running, built, nodes)
    fallback = {} if running is None else last_settled(request.entry.name, running)
    free = {} if running is None else free_after_change(running, built.deployments, nodes)
    steps = [_step(new, request.entry, running, fallback, nodes, free) for new in built.deployments.values()]
    if running is not None:
        for name, old in running.deployments.items():
            if name not in built.deployments:
                steps.append(
                    DeploymentChange(name, Action.REMOVE, old, progress_of(running.details.deployment(name)))
                )

    # The checks concern what replicas load, so they can find nothing new if none does.
    if any(step.action in (Action.START, Action.RESTART) and step.name != GATEWAY for step in steps):
        built.check(nodes, needs_hub=running is not None)
    in_place = [] if running is None else _changes_in_place(request.entry, running, steps)
    return ChangePlan(request.entry, running, fallback, steps, in_place, _notes(built, running, nodes))


def _step(
    new: VersionedDeployment,
    entry: ServeApplicationSchema,
    running: RunningApplication | None,
    fallback: dict[str, VersionedDeployment],
    nodes: Sequence[Node],
    free_by_node: FreeResources,
) -> DeploymentChange:
    if running is None or new.name not in running.deployments:
        return DeploymentChange(new.name, Action.START, new, RolloutProgress(wanted=0))
    old = running.deployments[new.name]
    details = running.details.deployment(new.name)
    before = progress_of(details)
    overrides_placement = _overrides_placement(entry, new.name)

    reasons = restart_reasons(old, new, overrides_placement)
    # New settings make Serve try the failed replicas again, so those that serve need not go with them.
    retries_in_place = before.current > 0 and new.user_config != old.user_config
    if not reasons and details.failed_to_start and not retries_in_place:
        reasons = ["its replicas failed to start"]
    if not reasons:
        kept = new.keeping_replicas_of(old).with_rollout(_rollout_in_place(old, new, before))
        return DeploymentChange(new.name, Action.KEEP, kept, before)

    replaced = fallback[new.name]
    if replaced.version != old.version and not restart_reasons(replaced, new, overrides_placement):
        new = new.keeping_replicas_of(replaced)
        reasons.append("this undoes an unfinished change, so the replicas from before it stay")
    room = measure_room(new, old, details, nodes, free_by_node)
    rollout = rollout_for(new, before, room)
    return DeploymentChange(new.name, Action.RESTART, new.with_rollout(rollout), before, reasons, room)


def _rollout_in_place(old: VersionedDeployment, new: VersionedDeployment, before: RolloutProgress) -> Rollout:
    """Return the rollout of a deployment that keeps its replicas, by which Serve paces reconfiguring too."""
    if before.outdated:  # an earlier change is still rolling
        return old.rollout
    if new.min_replicas > before.serving:
        # Serve counts the missing replicas as out of service, and would reconfigure none until they run.
        return Rollout(stop_share=1)
    return Rollout()


def _overrides_placement(entry: ServeApplicationSchema, name: str) -> bool:
    overrides = [override for override in entry.deployments if override.name == name]
    return any("ray_actor_options" in override.model_fields_set for override in overrides)


def _changes_in_place(
    entry: ServeApplicationSchema, running: RunningApplication, steps: list[DeploymentChange]
) -> list[str]:
    kept = {step.name: step.deployment for step in steps if step.action is Action.KEEP}
    (gateway,) = [step.deployment for step in steps if step.name == GATEWAY]
    config = with_absolute_trace_directory(config_of(gateway), running.base)
    changes = [str(difference) for difference in compare(running.config, config).in_place]
    if not running.details.deployment(GATEWAY).is_complete:
        changes.append("this takes the place of a config that Serve refused")
    has_other_causes = bool(changes) or len(kept) < len(steps)
    for name, deployment in kept.items():
        old_options = running.deployments[name].options_in_place()
        for option, value in deployment.options_in_place().items():
            is_explained = has_other_causes and option in _DERIVED_OPTIONS
            if value != old_options[option] and not is_explained:
                changes.append(f"{name}'s {option} changes")
    if entry.route_prefix != running.details.route_prefix:
        changes.append(f"route_prefix: {running.details.route_prefix} -> {entry.route_prefix}")
    return changes


def _notes(built: Build, running: RunningApplication | None, nodes: Sequence[Node]) -> list[str]:
    notes = list(place(built.specs, nodes).problems)
    auto_note = describe_auto_hardware(built.config, nodes) if running is None else None
    if auto_note is not None:
        notes.append(auto_note)
    if running is not None and running.config.model != built.config.model:
        notes.append(
            "Until the old targets have stopped, either model may answer a request. To switch at one moment, "
            "deploy the new model as an application of its own."
        )
    return notes
