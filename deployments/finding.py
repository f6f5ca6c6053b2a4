"""Which of a cluster's applications a client or a command means."""

import asyncio
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from foredraft.deployments import ray_internals
from foredraft.deployments.gateway.serve_details import ApplicationDetails, InstanceDetails


class NoApplicationError(LookupError):
    """The application is not running, or it is unclear which one is meant. The message says which."""


def find_application(wanted: str | None) -> str:
    """Return the name of the wanted application of the connected cluster. It blocks on Serve's controller."""
    return choose_application(_running_applications(), wanted)


def choose_application(running: Mapping[str, ApplicationDetails], wanted: str | None) -> str:
    """Return `wanted`, or else the only door if all the others are behind it, or the only application."""
    ours = {name: details for name, details in running.items() if details.is_foredrafts}
    if not ours:
        raise NoApplicationError("this Ray cluster runs no Foredraft application; start one with `serve run`")
    if wanted is not None and wanted in ours:
        return wanted
    behind_doors = {name for details in ours.values() for name in details.applications_behind}
    entrances = [name for name in ours if name not in behind_doors]
    if wanted is None and len(entrances) == 1:
        return entrances[0]
    problem = "several applications are running" if wanted is None else f"there is no application {wanted!r}"
    choices = ", ".join(repr(name) for name in sorted(ours))
    raise NoApplicationError(f"{problem}; pass one of app={choices}")


def _running_applications() -> dict[str, ApplicationDetails]:
    if not ray_internals.is_serve_running():
        return {}
    # On a thread of its own, since the caller's may be running an event loop.
    with ThreadPoolExecutor(1) as thread:
        details = thread.submit(asyncio.run, ray_internals.fetch_serve_details()).result()
    applications = InstanceDetails.model_validate(details).applications
    return {name: ApplicationDetails.model_validate(each) for name, each in applications.items()}
