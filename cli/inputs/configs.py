"""Read a Foredraft configuration from a Serve config file."""

from pathlib import Path
from typing import Annotated, Any

import typer
import yaml

from foredraft.cluster.config import Config, parse_config
from foredraft.cluster.errors import DeployError

ConfigArgument = Annotated[
    Path, typer.Argument(help="A Serve config, or a file of Foredraft's arguments alone.")
]
AppOption = Annotated[str | None, typer.Option(help="Which application, if the config has several.")]
_BUILDERS = ("foredraft:build", "foredraft.build", "foredraft:app", "foredraft.app")


def read_config(path: Path, app: str | None = None) -> Config:
    try:
        document = yaml.safe_load(path.read_bytes())  # from bytes, it recognises a BOM and UTF-16
    except OSError as error:
        raise DeployError(f"{path}: {error.strerror}") from None
    except yaml.YAMLError as error:
        raise DeployError(f"{path} is not YAML: {error}") from None
    if not isinstance(document, dict):
        raise DeployError(f"{path}: expected a Serve config with `applications`")
    return parse_config(
        _arguments(path, document["applications"], app) if "applications" in document else document
    )


def _arguments(path: Path, applications: Any, wanted: str | None) -> Any:
    ours = {
        str(entry.get("name", "default")): entry.get("args")
        for entry in (applications if isinstance(applications, list) else ())
        if isinstance(entry, dict) and entry.get("import_path") in _BUILDERS
    }
    if not ours:
        raise DeployError(f"{path}: no application has `import_path: foredraft:build`")
    if wanted is None and len(ours) == 1:
        (wanted,) = ours
    if wanted not in ours:
        raise DeployError(f"{path}: choose an application with --app, one of {', '.join(ours)}")
    return ours[wanted]
