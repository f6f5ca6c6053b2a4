"""`foredraft apply --print`: the same file, rewritten so that Serve changes its live settings in place."""

from collections.abc import Mapping
from pathlib import Path

from foredraft.cli.apply.schema import serve_schema
from foredraft.cli.apply.verbatim_yaml import VerbatimLoader, dump_verbatim
from foredraft.cli.inputs.configs import DEFAULT_APP_NAME, ConfigFile, is_ray_service, parse_config_file
from foredraft.cli.output.terminal import err, printable
from foredraft.cluster.config import Config
from foredraft.cluster.config.live import has_replaceable_drafter
from foredraft.cluster.placement.pools import deployment_specs
from foredraft.deployments.changing.printing import printed_entry
from foredraft.deployments.startup.builder import check_for_cluster
from foredraft.deployments.startup.nodes import this_machine
from foredraft.deployments.startup.vetting import CHECKPOINTS_CHECK

_HEADING = (
    "# Written by `foredraft apply --print`. Change the config that it came from, and print it again.\n"
)


def print_file(file: ConfigFile, configs: Mapping[str, Config], app: str | None) -> None:
    """Check these applications of the file as far as this machine can, and print the file."""
    serve_schema(file)
    for name, config in configs.items():
        specs = deployment_specs(config, [this_machine()])
        findings = check_for_cluster(config, specs, nodes=None, base=Path.cwd())
        absences = findings.skipped.get(CHECKPOINTS_CHECK)
        if absences:
            _warn_of_unchecked(name, config, absences)
    print(printed_text(file, configs, app), end="")


def _warn_of_unchecked(name: str, config: Config, absences: str) -> None:
    """A checkpoint that is not here may be on the nodes, or may be misspelt."""
    warning = f"Warning: {name}'s checkpoints could not be checked from this machine: {absences}"
    if has_replaceable_drafter(config):
        warning += "\nServe does not check a printed config's drafter before it stops the running ones."
    err.print(printable(warning), soft_wrap=True)


def printed_text(file: ConfigFile, configs: Mapping[str, Config], app: str | None) -> str:
    """Return the file with these applications rewritten. `app` names that of a file of arguments alone."""
    rewritten = parse_config_file(file.text, file.path, VerbatimLoader)
    for name, config in configs.items():
        entry = rewritten.applications[name]
        entry.update(printed_entry(entry, config))
    serve_config = rewritten.serve_config
    if file.is_arguments_alone:
        (entry,) = serve_config["applications"]
        named = {"name": app or DEFAULT_APP_NAME, "route_prefix": "/", **entry}
        # A Serve config listens on every interface unless it says otherwise.
        serve_config = {"http_options": {"host": "127.0.0.1"}, "applications": [named]}

    text = dump_verbatim([serve_config])
    if not rewritten.manifests:
        return _HEADING + text
    for manifest in rewritten.manifests:
        if is_ray_service(manifest):
            manifest["spec"]["serveConfigV2"] = text
    return _HEADING + dump_verbatim(list(rewritten.manifests))
