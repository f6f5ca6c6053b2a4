"""Decide what a new config does to a door. Its list of applications and its bounds change in place."""

from collections.abc import Sequence

from ray.serve.exceptions import RayServeException
from ray.serve.schema import ServeApplicationSchema

from foredraft.cluster.config.door import DoorConfig, with_door_settings
from foredraft.cluster.config.http_options import API_KEY_VARIABLE
from foredraft.cluster.errors import DeployError
from foredraft.cluster.placement.hardware import Node
from foredraft.cluster.policies.rollout import Rollout, RolloutProgress
from foredraft.deployments import ray_internals
from foredraft.deployments.changing import versions
from foredraft.deployments.changing.building import api_key_digest_for, runtime_env_for
from foredraft.deployments.changing.planning import Action, ChangePlan, DeploymentChange
from foredraft.deployments.changing.reasons import changed_options
from foredraft.deployments.changing.running import (
    RunningApplication,
    api_key_digest_of,
    foredraft_applications,
    progress_of,
    read_details,
)
from foredraft.deployments.changing.versions import VersionedDeployment
from foredraft.deployments.messages import GATEWAY
from foredraft.deployments.startup.builder import bind_door
from foredraft.deployments.startup.serve_options import GATEWAY_SURGE_PERCENT


def plan_door(
    config: DoorConfig, entry: ServeApplicationSchema, nodes: Sequence[Node], models: Sequence[ChangePlan]
) -> ChangePlan:
    """Plan a door, given the plans that come before it. Raises `DeployError` to refuse it."""
    running = _read_door(entry.name)
    digest = api_key_digest_for(entry, running)
    keys_behind = {} if digest else _keys_behind(config, models)
    guarded = ", ".join(keys_behind)
    notes = []
    if keys_behind and running is None:
        if len(set(keys_behind.values())) > 1:
            raise DeployError(
                f"{entry.name}: {guarded} have different API keys; set {API_KEY_VARIABLE} for the door"
            )
        digest = next(iter(keys_behind.values()))
        notes.append(f"it asks for the API key of {guarded}")
    elif keys_behind:
        notes.append(f"unless its nodes have {API_KEY_VARIABLE}, it serves {guarded} without their API key")

    app = bind_door(config, nodes, digest)
    try:
        new = versions.build_deployments(app, entry, runtime_env_for(entry))[GATEWAY]
    except (TypeError, ValueError, RayServeException) as error:
        raise DeployError(f"Serve refuses {entry.name}: {error}") from None
    if running is None:
        step = DeploymentChange(GATEWAY, Action.START, new, RolloutProgress(wanted=0))
        return ChangePlan(entry, None, fallback={}, steps=[step], in_place=[], notes=notes)

    old = running.deployments[GATEWAY]
    details = running.details.deployment(GATEWAY)
    reasons = changed_options(old, new, overrides_placement=True)
    if api_key_digest_of(old) != api_key_digest_of(new):
        reasons.append("the API key changes")
    if details.failed_to_start:
        reasons.append("its replicas failed to start")
    if reasons:
        surging = new.with_rollout(Rollout(surge_percent=GATEWAY_SURGE_PERCENT))
        step = DeploymentChange(GATEWAY, Action.RESTART, surging, progress_of(details), reasons)
    else:
        kept = new.keeping_replicas_of(old).with_rollout(Rollout())
        step = DeploymentChange(GATEWAY, Action.KEEP, kept, progress_of(details))

    in_place = [] if reasons else _changes_in_place(old, new)
    if entry.route_prefix != running.details.route_prefix:
        in_place.append(f"route_prefix: {running.details.route_prefix} -> {entry.route_prefix}")
    return ChangePlan(entry, running, running.deployments, [step], in_place, notes)


def applications_behind(plan: ChangePlan) -> set[str]:
    """Return the applications that a plan puts behind its door. A model's plan has none."""
    config = _config_of(plan.stages()[-1][GATEWAY])
    return set() if config is None else set(config.applications)


def _keys_behind(config: DoorConfig, models: Sequence[ChangePlan]) -> dict[str, bytes]:
    """Return the digest of each application behind a door that has an API key, once the plans have run."""
    planned = {plan.entry.name: plan.stages()[-1] for plan in models}
    running = foredraft_applications()
    digests = {}
    for name in config.applications:
        if name in planned or name in running:
            deployments = planned.get(name) or versions.fetch_deployments(name)
            digests[name] = api_key_digest_of(deployments[GATEWAY])
    return {name: digest for name, digest in digests.items() if digest}


def _read_door(name: str) -> RunningApplication | None:
    if not ray_internals.is_serve_running():
        return None
    details = read_details(name)
    if details.status == "DELETING":
        raise DeployError(f"{name} is being deleted; try again when `serve status` no longer lists it")
    deployments = versions.fetch_deployments(name)
    if not deployments:
        return None
    if deployments.keys() != {GATEWAY} or _config_of(deployments[GATEWAY]) is None:
        raise DeployError(f"the running application {name} is no door; choose another name")
    return RunningApplication(details, deployments)


def _config_of(gateway: VersionedDeployment) -> DoorConfig | None:
    match gateway.init_args:
        case (DoorConfig() as config, *_):
            return with_door_settings(config, gateway.user_config or {})
    return None


def _changes_in_place(old: VersionedDeployment, new: VersionedDeployment) -> list[str]:
    old_options = old.options_in_place()
    changed = [name for name, value in new.options_in_place().items() if value != old_options[name]]
    changes = [f"{GATEWAY}'s {name} changes" for name in changed if name != "user_config"]
    before = _config_of(old)
    after = _config_of(new)
    if before is not None and after is not None and before.applications != after.applications:
        changes.append(f"applications: {', '.join(before.applications)} -> {', '.join(after.applications)}")
    return changes
