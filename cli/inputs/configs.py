"""Read a Foredraft configuration from a Serve config file, or from a file of its arguments alone."""

from pathlib import Path
from typing import Annotated, Any

import typer
import yaml

from foredraft.cli.inputs.files import FileError, reading
from foredraft.cluster.config import Config, parse_config
from foredraft.cluster.errors import DeployError

ConfigArgument = Annotated[
    Path, typer.Argument(help="A Serve config, or a file of Foredraft's arguments alone.")
]
AppOption = Annotated[str | None, typer.Option(help="Which application, if the config has several.")]

_IMPORT_PATHS = ("foredraft:build", "foredraft.build", "foredraft:app", "foredraft.app")


def read_config(path: Path, app: str | None = None) -> Config:
    """Return the file's configuration, or raise `DeployError`. `app` chooses among several applications."""
    document = _read_yaml(path)
    if not isinstance(document, dict):
        raise DeployError(f"{path}: expected a Serve config with `applications`")
    if "applications" not in document:
        return parse_config(document)

    applications = _our_applications(document["applications"])
    name = _choose_application(path, list(applications), app)
    return parse_config(applications[name].get("args"))


def _read_yaml(path: Path) -> object:
    try:
        with reading(path) as text:
            return yaml.safe_load(text)
    except FileError as error:
        raise DeployError(str(error)) from None
    except yaml.YAMLError as error:
        raise DeployError(f"{path} is not YAML: {error}") from None


def _our_applications(entries: object) -> dict[str, dict[str, Any]]:
    """Return, by name, the entries of a Serve config's `applications` that deploy Foredraft."""
    if not isinstance(entries, list):
        return {}
    ours = [
        entry for entry in entries if isinstance(entry, dict) and entry.get("import_path") in _IMPORT_PATHS
    ]
    return {str(entry.get("name", "default")): entry for entry in ours}


def _choose_application(path: Path, names: list[str], wanted: str | None) -> str:
    if not names:
        raise DeployError(f"{path}: no application has `import_path: foredraft:build`")
    if wanted is None and len(names) == 1:
        return names[0]
    if wanted is None or wanted not in names:
        raise DeployError(f"{path}: choose an application with --app, one of {', '.join(names)}")
    return wanted
