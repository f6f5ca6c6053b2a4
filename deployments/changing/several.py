"""Carry out the plans of several applications, so that one which fails takes no other out of service."""

from collections.abc import Sequence, Set

from foredraft.cluster.errors import DeployError
from foredraft.deployments.changing.applying import Say, apply_plan
from foredraft.deployments.changing.doors import applications_behind
from foredraft.deployments.changing.planning import ChangePlan
from foredraft.deployments.changing.routes import keeping_its_route, move_routes, taken_from


def apply_plans(
    plans: Sequence[ChangePlan], route_changers: Sequence[ChangePlan], patience_seconds: float, say: Say
) -> None:
    """Carry out each plan in turn, and then move the routes that change hands.

    Raises `DeployError` at the end if any has failed.
    """
    changing_routes = {plan.entry.name for plan in route_changers}
    failures: dict[str, DeployError] = {}
    for plan in plans:
        name = plan.entry.name
        try:
            _require_no_loss(plan, route_changers, failures.keys())
            _apply(keeping_its_route(plan) if name in changing_routes else plan, patience_seconds, say)
        except DeployError as failure:
            if len(plans) == 1:
                raise
            say(f"{name} is not applied.")
            failures[name] = failure

    if changing_routes & failures.keys():
        say(f"These keep the routes that they had: {', '.join(sorted(changing_routes))}.")
    elif route_changers:
        move_routes(route_changers)
        for plan in route_changers:
            say(f"{plan.entry.name} now has the route {plan.entry.route_prefix or 'null'}.")
    if failures:
        raise DeployError("\n".join(f"{name}: {failure.message}" for name, failure in failures.items()))


def _require_no_loss(plan: ChangePlan, route_changers: Sequence[ChangePlan], failed: Set[str]) -> None:
    """Raise if a door would stop serving a model, while one that may be its successor has failed."""
    behind = applications_behind(plan)
    served_now = taken_from(plan, route_changers)
    if plan.running is not None:
        served_now |= set(plan.running.details.applications_behind)
    if behind & failed and served_now - behind:
        dropped = ", ".join(sorted(served_now - behind))
        raise DeployError(
            f"it would stop serving {dropped}, though {', '.join(sorted(behind & failed))} failed"
        )


def _apply(plan: ChangePlan, patience_seconds: float, say: Say) -> None:
    try:
        apply_plan(plan, patience_seconds, say)
    except KeyboardInterrupt:
        say("Serve goes on with the change. Apply this config again to follow it, or the last to undo it.")
        raise
    if plan.changes_anything:
        say(f"{plan.entry.name} is applied.")
