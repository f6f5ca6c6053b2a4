"""The arguments of `foredraft:gateway`, which puts several applications behind one endpoint."""

from collections.abc import Mapping

from pydantic import Field, NonNegativeFloat, ValidationError, field_validator

from foredraft.cluster.config.gateways import Gateways
from foredraft.cluster.config.live import Settings
from foredraft.cluster.config.section import Section, describe, from_text
from foredraft.cluster.config.serving import Limits
from foredraft.cluster.errors import DeployError

_LIVE_SECTION = "door"  # of `user_config`


class DoorConfig(Section):
    """The validated arguments of one door. Each model's limits are those of its own application."""

    applications: tuple[str, ...] = Field(min_length=1)  # by their names in Serve
    gateway: Gateways = Gateways()
    drain_s: NonNegativeFloat = Limits().drain_s  # how long a gateway that is stopping gets to finish

    @field_validator("applications", mode="before")
    @classmethod
    def _read_names(cls, given: object) -> object:
        """Read `a,b` from a command line, and a name that YAML has taken for a number."""
        listed = from_text(given)
        if isinstance(given, str) and not isinstance(listed, list):
            listed = given.split(",")
        if not isinstance(listed, list | tuple):
            return given
        return [str(name).strip() if isinstance(name, str | int) else name for name in listed]

    @field_validator("applications")
    @classmethod
    def _check_names(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        if "" in names or len(set(names)) < len(names):
            raise ValueError(f"name each application once, not {list(names)}")
        return names


def parse_door_config(args: Mapping[str, object] | DoorConfig | None) -> DoorConfig:
    """Validate a door's arguments, or raise a `DeployError` that names each bad field."""
    if isinstance(args, DoorConfig):
        return args
    try:
        return DoorConfig.model_validate(args or {})
    except ValidationError as error:
        raise DeployError(describe(error)) from None


def door_settings(config: DoorConfig) -> Settings:
    """Return what a door's running gateways take without restarting."""
    return {_LIVE_SECTION: {"applications": list(config.applications)}}


def with_door_settings(config: DoorConfig, settings: Settings) -> DoorConfig:
    """Return the configuration with these live settings. Raises `DeployError` if they are invalid."""
    return parse_door_config(config.model_dump() | settings.get(_LIVE_SECTION, {}))
