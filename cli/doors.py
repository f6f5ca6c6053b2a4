"""What can be said of a door from its config file alone."""

from collections.abc import Mapping

from foredraft.cli.inputs.configs import ConfigFile
from foredraft.cluster.config import Config
from foredraft.cluster.config.model_names import describe_clashes, served_names
from foredraft.cluster.errors import suggest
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
            _note_own_route(findings, file, name)
        elif name in file.names:
            findings.problems.append(f"applications: {name} does not have `import_path: foredraft:build`")
        else:
            hint = f"; {suggest(name, file.applications)}" if file.applications else ""
            findings.advice.append(
                f"applications: this file has no {name!r}, so it must be deployed apart{hint}"
            )
    names_by_app = {name: served_names(configs[name]) for name in listed if name in configs}
    findings.problems.extend(describe_clashes(names_by_app))
    return findings


def _note_own_route(findings: Review, file: ConfigFile, name: str) -> None:
    entry = file.applications[name]
    if "route_prefix" not in entry:
        findings.advice.append(f"{name} has Serve's default route, /; give it `route_prefix: null`")
