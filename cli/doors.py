"""What can be said of a door from its config file alone."""

import contextlib
from collections.abc import Mapping

from foredraft.cli.inputs.configs import ConfigFile
from foredraft.cluster.config import Config
from foredraft.cluster.config.model_names import describe_clashes, served_names
from foredraft.cluster.errors import DeployError, suggest
from foredraft.drafters.checkpoints.review import Review


def review_door(file: ConfigFile, door: str, configs: Mapping[str, Config]) -> Review:
    """Check a door against the rest of its file. `configs` has those of its applications that parse."""
    findings = Review()
    listed = file.door_config(door).applications
    for name in listed:
        if name in file.doors:
            findings.problems.append(
                f"applications: {name} is a door; list the applications behind it instead"
            )
        elif name in file.applications:
            continue
        elif name in file.names:
            findings.problems.append(f"applications: {name} does not have `import_path: foredraft:build`")
        else:
            hint = f"; {suggest(name, file.applications)}" if file.applications else ""
            findings.advice.append(
                f"applications: this file has no {name!r}, so it must be deployed apart{hint}"
            )
    names_by_app = {name: served_names(configs[name]) for name in listed if name in configs}
    findings.problems.extend(describe_clashes(names_by_app))
    findings.problems.extend(_describe_shared_routes(file))
    return findings


def _describe_shared_routes(file: ConfigFile) -> list[str]:
    """Serve refuses a file in which two applications have one route, as all have by default."""
    owners: dict[str, str] = {}
    problems = []
    for name, entry in (file.doors | file.applications).items():
        route = entry.get("route_prefix", "/")
        owner = name if route is None else owners.setdefault(str(route), name)
        if owner != name:
            problems.append(
                f"{owner} and {name} both have the route {route}; give {name} `route_prefix: null`"
            )
    return problems


def describe_name_clashes(file: ConfigFile, application: str) -> list[str]:
    """Return a sentence for each name that an application shares with another behind one of its doors.

    An entry that does not parse is left out, and is refused when it is itself checked.
    """
    neighbours: list[str] = []
    for door in file.doors:
        with contextlib.suppress(DeployError):
            behind = file.applications_meant(door, wanted=door)
            if application in behind:
                neighbours += [name for name in behind if name != application]
    problems = []
    for other in dict.fromkeys(neighbours):
        with contextlib.suppress(DeployError):
            problems += describe_clashes(
                {name: served_names(file.config(name)) for name in (application, other)}
            )
    return problems
