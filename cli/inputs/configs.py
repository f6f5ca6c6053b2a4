"""Read Foredraft's applications from a Serve config, from a RayService, or from a file of arguments alone."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import typer
import yaml

from foredraft.cli.inputs.files import FileError, reading
from foredraft.cluster.config import Config, parse_config
from foredraft.cluster.config.door import DoorConfig, parse_door_config
from foredraft.cluster.config.live import with_settings
from foredraft.cluster.errors import DeployError

ConfigArgument = Annotated[
    Path, typer.Argument(help="A Serve config, a RayService, or a file of Foredraft's arguments alone.")
]
AppOption = Annotated[str | None, typer.Option(help="Which application, if the config has several.")]

Document = dict[str, Any]  # a YAML mapping, unchecked

DEFAULT_APP_NAME = "default"  # Serve's
_IMPORT_PATHS = ("foredraft:build", "foredraft.build", "foredraft:app", "foredraft.app")
_DOOR_IMPORT_PATHS = ("foredraft:gateway", "foredraft.gateway")
_LIST_KINDS = ("List", "RayServiceList")


@dataclass(frozen=True)
class ConfigFile:
    """A file that describes one or more of Foredraft's applications."""

    path: Path
    serve_config: Document  # for a file of arguments alone, one that is made around them
    is_arguments_alone: bool = False
    manifests: tuple[Document, ...] = ()  # if it holds a RayService: that, and the objects beside it
    text: str = field(default="", repr=False, compare=False)  # that it was parsed from

    @property
    def applications(self) -> dict[str, Document]:
        """The entries of the Serve config's `applications` that deploy a model, by name."""
        entries = self._entries.items()
        return {name: entry for name, entry in entries if entry.get("import_path") in _IMPORT_PATHS}

    @property
    def doors(self) -> dict[str, Document]:
        """The entries that put several applications behind one endpoint, by name."""
        entries = self._entries.items()
        return {name: entry for name, entry in entries if entry.get("import_path") in _DOOR_IMPORT_PATHS}

    @property
    def names(self) -> list[str]:
        """The names of all entries, Foredraft's or not."""
        return list(self._entries)

    @property
    def _entries(self) -> dict[str, Document]:
        entries = self.serve_config["applications"]
        if not isinstance(entries, list):
            return {}
        return {
            str(entry.get("name", DEFAULT_APP_NAME)): entry for entry in entries if isinstance(entry, dict)
        }

    def choose_door(self, wanted: str | None) -> str | None:
        """Return the door that is meant: the wanted one, or else the file's only one."""
        if wanted is None and len(self.doors) == 1:
            return next(iter(self.doors))
        return wanted if wanted in self.doors else None

    def applications_meant(self, door: str, wanted: str | None) -> list[str]:
        """Return the file's applications that are behind a door, or all of them if none was asked for."""
        listed = self.door_config(door).applications
        return [name for name in self.applications if wanted is None or name in listed]

    def door_config(self, name: str) -> DoorConfig:
        try:
            return parse_door_config(self.doors[name].get("args"))
        except DeployError as error:
            raise DeployError(f"{name}: {error.message}") from None

    def choose(self, wanted: str | None, may_be_several: bool = False) -> list[str]:
        """Return the names of the applications that are meant. Raises `DeployError` if that is unclear."""
        names = list(self.applications)
        if not names:
            raise DeployError(f"{self.path}: no application has `import_path: foredraft:build`")
        if self.is_arguments_alone or (wanted is None and (may_be_several or len(names) == 1)):
            return names
        if wanted is None or wanted not in names:
            raise DeployError(f"{self.path}: choose an application with --app, one of {', '.join(names)}")
        return [wanted]

    def config(self, name: str) -> Config:
        """Return an application's configuration, with the live settings that its overrides hold."""
        entry = self.applications[name]
        config = parse_config(entry.get("args"))
        settings = _live_settings(entry)
        return with_settings(config, settings) if settings else config


def read_config(path: Path, app: str | None = None) -> Config:
    """Return the file's configuration, or raise `DeployError`. `app` chooses among several applications."""
    file = read_config_file(path)
    (name,) = file.choose(app)
    return file.config(name)


def read_config_file(path: Path) -> ConfigFile:
    """Return what a file holds, or raise `DeployError`. Its applications are not yet validated."""
    try:
        with reading(path) as text:
            return parse_config_file(text, path)
    except FileError as error:
        raise DeployError(str(error)) from None


def parse_config_file(text: str, path: Path, loader: type[yaml.SafeLoader] = yaml.SafeLoader) -> ConfigFile:
    """Return what the text of the file at `path` holds, or raise `DeployError`."""
    documents = _without_lists(_parse_yaml(text, str(path), loader))
    services = [document for document in documents if is_ray_service(document)]
    if len(services) > 1:
        raise DeployError(f"{path}: it has {len(services)} RayServices; give each a file of its own")
    if services:
        serve_config = _serve_config_of(services[0], path, loader)
        return ConfigFile(path, serve_config, manifests=tuple(documents), text=text)
    kinds = [repr(each["kind"]) for each in documents if isinstance(each, dict) and "kind" in each]
    if kinds:
        raise DeployError(f"{path}: expected an object with `kind: RayService`, and found {', '.join(kinds)}")
    if len(documents) != 1 or not isinstance(documents[0], dict):
        raise DeployError(f"{path}: expected a Serve config with `applications`")
    if "applications" in documents[0]:
        return ConfigFile(path, documents[0], text=text)
    entry = {"import_path": "foredraft:build", "args": documents[0]}
    return ConfigFile(path, {"applications": [entry]}, is_arguments_alone=True, text=text)


def is_ray_service(document: object) -> bool:
    """Return whether a YAML document is KubeRay's RayService."""
    return isinstance(document, dict) and document.get("kind") == "RayService"


def _parse_yaml(text: str, source: str, loader: type[yaml.SafeLoader]) -> list[Any]:
    """Return the documents that are not empty."""
    try:
        return [document for document in yaml.load_all(text, loader) if document is not None]
    except yaml.YAMLError as error:
        raise DeployError(f"{source} is not YAML: {error}") from None


def _without_lists(documents: list[Any]) -> list[Any]:
    """Return the documents with each list of Kubernetes objects, as `kubectl get` prints one, unpacked."""
    unpacked = []
    for document in documents:
        is_list = isinstance(document, dict) and document.get("kind") in _LIST_KINDS
        items = document.get("items") if is_list else None
        if items and isinstance(items, list):
            unpacked.extend(items)
        else:
            unpacked.append(document)
    return unpacked


def _serve_config_of(service: Document, path: Path, loader: type[yaml.SafeLoader]) -> Document:
    spec = service.get("spec")
    text = spec.get("serveConfigV2") if isinstance(spec, dict) else None
    documents = _parse_yaml(text, f"{path}: spec.serveConfigV2", loader) if isinstance(text, str) else []
    if len(documents) != 1 or not isinstance(documents[0], dict) or "applications" not in documents[0]:
        raise DeployError(
            f"{path}: spec.serveConfigV2 must be the text of a Serve config with `applications`"
        )
    return documents[0]


def _live_settings(entry: Document) -> Mapping[str, Mapping[str, object]]:
    """Return the `user_config` that an entry's overrides share, as `foredraft apply --print` writes it."""
    overrides = entry.get("deployments") or []
    if not isinstance(overrides, list) or not all(
        isinstance(each, dict) and "name" in each for each in overrides
    ):
        raise DeployError("deployments: expected a list, each of whose entries has a `name`")
    given = [override["user_config"] for override in overrides if override.get("user_config")]
    if not given:
        return {}
    settings = given[0]
    if any(other != settings for other in given):
        raise DeployError("deployments: each `user_config` must be the same")
    if not isinstance(settings, dict) or not all(isinstance(section, dict) for section in settings.values()):
        raise DeployError(
            "deployments: a `user_config` holds sections of `args`, such as `slo: {ttft_ms: 500}`"
        )
    return settings
