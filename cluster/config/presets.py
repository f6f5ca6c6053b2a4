"""Named settings for well-known targets, under which a configuration's own keys are laid."""

from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any

import yaml

from foredraft.cluster.config.section import as_mapping, option_name
from foredraft.cluster.errors import suggest


@cache
def presets() -> dict[str, Any]:
    return dict(yaml.safe_load(files(__package__).joinpath("presets.yaml").read_bytes()))


def _merged(base: Any, given: Any) -> Any:
    if not isinstance(base, Mapping) or not isinstance(given := as_mapping(given), Mapping):
        return given
    named = {option_name(key): value for key, value in given.items()}
    return {**base, **{key: _merged(base.get(key), value) for key, value in named.items()}}


def with_preset(data: dict[str, Any]) -> dict[str, Any]:
    if data.get("preset") is None:
        return data
    if (name := str(data["preset"]).lower()) not in presets():
        raise ValueError(f"preset: unknown value {data['preset']!r}; {suggest(name, presets())}")
    return dict(_merged(presets()[name], data))
