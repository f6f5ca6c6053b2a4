"""Presets: named settings for well-known targets, which a configuration's own keys override."""

from collections.abc import Mapping
from functools import cache
from importlib.resources import files

import yaml

from foredraft.cluster.config.section import as_mapping, option_name
from foredraft.cluster.errors import suggest


@cache
def presets() -> dict[str, dict[str, object]]:
    """Return the settings of each preset in `presets.yaml`, by its name."""
    text = files(__package__).joinpath("presets.yaml").read_bytes()
    return dict(yaml.safe_load(text))


def with_preset(data: dict[str, object]) -> dict[str, object]:
    """Return a configuration with the settings of the preset that it names, if it names one."""
    given = data.get("preset")
    if given is None:
        return data
    name = str(given).lower()
    if name not in presets():
        raise ValueError(f"preset: unknown value {given!r}; {suggest(name, presets())}")
    return _merge(presets()[name], data)


def _merge(base: Mapping[str, object], overrides: Mapping[str, object]) -> dict[str, object]:
    """Return `base` with `overrides` on top. A section that both have is merged key by key."""
    merged = dict(base)
    named = {option_name(key): value for key, value in overrides.items()}
    for name, value in named.items():
        base_section = base.get(name)
        if isinstance(base_section, Mapping):
            value = as_mapping(value)
            if isinstance(value, Mapping):
                value = _merge(base_section, value)
        merged[name] = value
    return merged
