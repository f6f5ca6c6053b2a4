"""The `target` and `drafter` sections, each of which describes a pool of replicas."""

import copy
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from foredraft.cluster.config.section import Section, as_mapping, from_text, one_of, option_name
from foredraft.cluster.placement.hardware import NAMED

HardwareName = Annotated[str, one_of(["auto", *NAMED])]

# The options of `vllm serve` that `engine_args` refuses, each with the end of its error message.
_RESERVED_ENGINE_ARGS = {
    "model": "set `model` at the top level",
    "speculative_config": "use `speculation`",
    "tensor_parallel_size": "set it one level up, beside engine_args",
    "api_key": "set the environment variable FOREDRAFT_API_KEY",
    "host": "use Serve's http_options",
    "port": "use Serve's http_options",
    "scheduler_cls": "Foredraft's scheduler records the rounds",
    "worker_extension_cls": "Foredraft's extension times the rounds",
}


class Pool(Section):
    """The settings that the replicas of one deployment share, be they targets or drafters."""

    min_replicas: NonNegativeInt = 1
    max_replicas: PositiveInt = 1
    # How long the scaling policy must keep asking for a change before Serve makes it.
    upscale_delay_s: NonNegativeFloat = 5
    downscale_delay_s: NonNegativeFloat = 60
    # The longest that the pool waits for a peak, or any traffic, to come back. None means 15 start-ups.
    max_hold_s: NonNegativeFloat | None = None
    cpus: PositiveInt | None = None  # the cores that Ray reserves for each replica
    engine_args: dict[str, Any] = Field(default={})  # options of `vllm serve`, whose parser checks them
    env: dict[str, str] = Field(default={}, repr=False)  # kept out of logs, since it may hold secrets

    @property
    def ranks(self) -> int:
        """The number of worker processes in one replica."""
        return 1

    @classmethod
    def with_defaults(cls, data: dict[str, object]) -> dict[str, object]:
        """Let `max_replicas` default to `min_replicas`, so that a pool scales only if it is asked to."""
        min_replicas = str(data.get("min_replicas", 1))
        max_replicas = 1
        if min_replicas.isdecimal():  # Any other value is left for its own field to refuse.
            max_replicas = max(int(min_replicas), 1)
        return {"max_replicas": max_replicas, **data}

    @field_validator("engine_args", mode="before")
    @classmethod
    def _read_engine_args(cls, given: object) -> object:
        """Spell each option one way, and read the integers and booleans that were given as text."""
        given = as_mapping(given)
        if not isinstance(given, Mapping):
            return given
        options = {option_name(key): value for key, value in given.items()}
        for name, value in options.items():
            _check_engine_arg(name, value)
            parsed = from_text(value)
            if isinstance(parsed, int | bool):
                options[name] = parsed
        return options

    @field_validator("env", mode="before")
    @classmethod
    def _read_env(cls, given: object) -> object:
        given = as_mapping(given)
        if not isinstance(given, Mapping):
            return given
        return {name: _environment_text(value) for name, value in given.items()}

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.max_replicas < self.min_replicas:
            raise ValueError(f"max_replicas {self.max_replicas} is below min_replicas {self.min_replicas}")
        return self


class TargetPool(Pool):
    """The `target` section: the replicas that run the served model."""

    tensor_parallel_size: PositiveInt = 1

    @property
    def ranks(self) -> int:
        pipeline_parallel_size = int(self.engine_args.get("pipeline_parallel_size", 1))
        data_parallel_size = int(self.engine_args.get("data_parallel_size", 1))
        return self.tensor_parallel_size * pipeline_parallel_size * data_parallel_size

    @property
    def hf_overrides(self) -> dict[str, Any]:
        """A copy of that option, which may lengthen the context, whether it is one mapping or dotted keys."""
        overrides: dict[str, Any] = copy.deepcopy(dict(as_mapping(self.engine_args.get("hf_overrides"))))
        for key, value in self.engine_args.items():
            if not key.startswith("hf_overrides."):
                continue
            _, *section_names, name = key.split(".")
            section = overrides
            for section_name in section_names:
                section = section.setdefault(section_name, {})
            section[name] = value
        return overrides


class DrafterPool(Pool):
    """The `drafter` section: the replicas that draft for the targets under `placement: disaggregated`."""

    hardware: HardwareName | None = None  # None means that of the first target pool
    min_replicas: PositiveInt = 1
    gpus: float = Field(default=1, ge=0.01, le=1)  # for each replica: one GPU, or a fraction of one
    utilisation: float = Field(default=0.6, gt=0, le=1)  # the share of its time that a drafter should work
    deadline_ms: PositiveFloat | None = None  # how long a round waits for its drafts
    eight_bit_features: bool = False  # send the target's hidden states as 8-bit floats
    overlap: bool = False  # draft the next proposal while the target verifies this one


def _check_engine_arg(name: str, value: object) -> None:
    """Refuse an option that is set elsewhere, or a parallel size that placement could not count with."""
    if name.endswith("_parallel_size") and not str(value).isdecimal():
        raise ValueError(f"{name} is a number, not {value!r}")
    top_level_name, _, _ = name.partition(".")
    if top_level_name in _RESERVED_ENGINE_ARGS:
        raise ValueError(f"{name} cannot be set here; {_RESERVED_ENGINE_ARGS[top_level_name]}")


def _environment_text(value: object) -> str:
    """Return a YAML value as an environment variable's text, in which a boolean is 1 or 0."""
    if isinstance(value, bool):
        return "1" if value else "0"
    return str(value)
