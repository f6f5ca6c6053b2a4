"""Put the plan of a change into words."""

from collections.abc import Iterator

from foredraft.deployments.changing.planning import Action, ChangePlan, DeploymentChange


def describe_plan(plan: ChangePlan) -> Iterator[str]:
    """Yield the lines that say what changes in place, what restarts and why, and whether service pauses."""
    if not plan.changes_anything:
        yield f"{plan.entry.name}: nothing changes."
    else:
        yield f"{plan.entry.name}:"
        yield from (f"  in place: {change}" for change in plan.in_place)
        for step in plan.steps:
            yield f"  {step.name} {_what_happens(step)}"
            yield from (f"    {reason}" for reason in step.reasons)
    if plan.pauses_service:
        yield "  Service will pause until a new target has loaded. Requests wait up to limits.target_wait_s."
    yield from (f"  note: {note}" for note in plan.notes)


def _what_happens(step: DeploymentChange) -> str:
    if step.action is Action.KEEP:
        return "keeps running."
    if step.action is Action.START:
        return "starts."
    if step.action is Action.REMOVE:
        return "is removed."
    if not step.before.serving:
        return "restarts, because of:"
    if not step.deployment.rollout.starts_new_first:
        return "restarts, old replicas first, since there is no room beside them, because of:"
    if step.room is not None and step.room.beside_old == 0:
        return "restarts if a node with room for it joins, because of:"
    return "restarts, a new replica first, because of:"
