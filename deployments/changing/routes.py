"""Move a route from one application to another, as when a door is put in front of a running model.

Serve lets only one application have a route. So both are first applied under the routes that they have, and
the route moves only once its next owner runs.
"""

from collections.abc import Sequence
from dataclasses import replace

from ray.serve.schema import ServeApplicationSchema

from foredraft.cluster.errors import DeployError
from foredraft.deployments import ray_internals
from foredraft.deployments.changing import versions
from foredraft.deployments.changing.planning import ChangePlan
from foredraft.deployments.changing.running import read_details, read_instance
from foredraft.deployments.changing.versions import VersionedDeployment
from foredraft.deployments.messages import GATEWAY


def find_route_changers(plans: Sequence[ChangePlan]) -> list[ChangePlan]:
    """Return the plans that take a route from another of them, or give one up to another.

    Raises `DeployError` if one wants the route of an application that keeps it.
    """
    if not ray_internals.is_serve_running():
        return []
    owners = {read_details(name).route_prefix: name for name in read_instance().applications}
    wanted = {plan.entry.name: plan.entry.route_prefix for plan in plans}
    names = set()
    for name, route in wanted.items():
        owner = owners.get(route, name)
        if route is None or owner == name:
            continue
        if wanted.get(owner, route) == route:
            raise DeployError(
                f"route_prefix: the running application {owner} has {route}; to change that one, "
                f"give {name} its name, and else choose another route"
            )
        names |= {name, owner}
    return [plan for plan in plans if plan.entry.name in names]


def keeping_its_route(plan: ChangePlan) -> ChangePlan:
    """Return the plan without its change of route. A new application gets none."""
    return replace(plan, entry=_with_route(plan.entry, _present_route(plan)))


def move_routes(plans: Sequence[ChangePlan]) -> None:
    """Give each application the route of its plan. A route answers 404 for the moment that this takes.

    Raises `DeployError`, having moved none, if one has been changed or deleted since its plan ran.
    """
    deployments = {plan.entry.name: _as_applied(plan) for plan in plans}
    for plan in plans:
        if _present_route(plan) is not None:
            versions.deploy(_with_route(plan.entry, None), GATEWAY, deployments[plan.entry.name])
    for plan in plans:
        if plan.entry.route_prefix is not None:
            versions.deploy(plan.entry, GATEWAY, deployments[plan.entry.name])


def taken_from(plan: ChangePlan, route_changers: Sequence[ChangePlan]) -> set[str]:
    """Return the name of the other application whose route a plan takes, if there is one."""
    route = plan.entry.route_prefix
    owners = {each.entry.name for each in route_changers if route and _present_route(each) == route}
    return owners - {plan.entry.name}


def _as_applied(plan: ChangePlan) -> list[VersionedDeployment]:
    name = plan.entry.name
    applied = plan.stages()[-1]
    held = versions.fetch_deployments(name)
    is_as_applied = all(key in held and held[key].version == each.version for key, each in applied.items())
    if not is_as_applied or read_details(name).status in ("", "DELETING"):
        raise DeployError(f"{name} has been changed or deleted meanwhile, so no route has moved")
    return [held[key] for key in applied]


def _present_route(plan: ChangePlan) -> str | None:
    return None if plan.running is None else plan.running.details.route_prefix


def _with_route(entry: ServeApplicationSchema, route: str | None) -> ServeApplicationSchema:
    return entry.model_copy(update={"route_prefix": route})
