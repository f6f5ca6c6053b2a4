"""The names by which a request may ask for an application's model, or for one of its LoRA adapters."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from foredraft.cluster.config.application import Config


@dataclass(frozen=True)
class Adapter:
    """One entry of `target.engine_args.lora_modules`."""

    name: str
    path: str
    base_model_name: str | None = None


def base_names(config: Config) -> list[str]:
    """Return the names of the target itself. Replies carry the first."""
    given = config.target.engine_args.get("served_model_name")
    return [str(name) for name in _as_list(given)] or [config.model]


def adapters(config: Config) -> list[Adapter]:
    """Return the config's adapters. An entry that cannot be read is left for vLLM's parser to refuse."""
    entries = _as_list(config.target.engine_args.get("lora_modules"))
    found = [_read_adapter(entry) for entry in entries]
    return [adapter for adapter in found if adapter is not None]


def served_names(config: Config) -> list[str]:
    """Return every value that a request's `model` may have."""
    return [*base_names(config), *(adapter.name for adapter in adapters(config))]


def describe_clashes(names_by_app: Mapping[str, Sequence[str]]) -> list[str]:
    """Return a sentence for each name that an application shares with an earlier one."""
    owners: dict[str, str] = {}
    sentences = []
    for app, names in names_by_app.items():
        for name in names:
            owner = owners.setdefault(name, app)
            if owner != app:
                sentences.append(
                    f"{owner} and {app} both serve `{name}`, so its requests go to {owner} while that runs; "
                    "give one another name in target.engine_args.served_model_name"
                )
    return sentences


def _as_list(given: object) -> list[object]:
    if given is None:
        return []
    return list(given) if isinstance(given, list) else [given]


def _read_adapter(entry: object) -> Adapter | None:
    """Read `name=path`, or a JSON object, as vLLM does."""
    if isinstance(entry, str) and "=" in entry and "," not in entry:
        name, _, path = entry.partition("=")
        return Adapter(name, path)
    if isinstance(entry, str):
        try:
            entry = json.loads(entry)
        except ValueError:
            return None
    if not isinstance(entry, Mapping) or not {"name", "path"} <= entry.keys():
        return None
    return Adapter(str(entry["name"]), str(entry["path"]), entry.get("base_model_name"))
