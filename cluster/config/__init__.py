"""The arguments of `foredraft:build`. docs/configuration.md describes each key."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from foredraft.cluster.config.presets import with_preset
from foredraft.cluster.config.section import Section, as_mapping, describe, one_of, option_name
from foredraft.cluster.config.speculation import Speculation
from foredraft.cluster.errors import DeployError
from foredraft.cluster.placement.hardware import NAMED

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_DRAFTER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Each is loaded at this commit unless the config names a revision, so that every node has the same weights.
DEFAULT_REVISIONS = {
    DEFAULT_TARGET: "31b70e2e869a7173562077fd711b654946d38674",
    DEFAULT_DRAFTER: "12fd25f77366fa6b3b4b768ec3050bf629380bac",
}

HardwareName = Annotated[str, one_of(["auto", *NAMED])]

_SET_ELSEWHERE = {
    "model": "set `model` at the top level",
    "speculative_config": "use `speculation`",
    "tensor_parallel_size": "set it one level up, beside engine_args",
    "api_key": "set the environment variable FOREDRAFT_API_KEY",
    "host": "use Serve's http_options",
    "port": "use Serve's http_options",
    "scheduler_cls": "Foredraft's scheduler records the rounds",
    "worker_extension_cls": "Foredraft's extension times the rounds",
}


_ONLY_COLOCATED = {
    "draft_sample_method": "greedy",
    "draft_tensor_parallel_size": 1,
}


def _from_text(value: Any) -> Any:
    """A command line gives only strings: read `false` and `4096` as what they say."""
    try:
        return json.loads(value.lower() if value.lower() in ("true", "false") else value)
    except (AttributeError, ValueError):
        return value


class Pool(Section):
    """What the replicas of one deployment share."""

    min_replicas: NonNegativeInt = 1
    max_replicas: PositiveInt = 1
    upscale_delay_s: NonNegativeFloat = 5
    downscale_delay_s: NonNegativeFloat = 60
    cpus: PositiveInt | None = None
    engine_args: dict[str, Any] = Field(default={})
    env: dict[str, str] = Field(default={}, repr=False)

    @property
    def ranks(self) -> int:
        """The worker processes of one replica."""
        return 1

    @classmethod
    def with_defaults(cls, data: dict[str, Any]) -> dict[str, Any]:
        least = str(data.get("min_replicas", 1))
        return {"max_replicas": max(int(least), 1) if least.isdecimal() else 1} | data

    @field_validator("engine_args", mode="before")
    @classmethod
    def _read_engine_args(cls, given: Any) -> Any:
        if not isinstance(given := as_mapping(given), Mapping):
            return given
        options = {option_name(key): value for key, value in given.items()}
        for name in options:
            if name.endswith("_parallel_size") and not str(options[name]).isdecimal():
                raise ValueError(f"{name} is a number, not {options[name]!r}")
            if reason := _SET_ELSEWHERE.get(name.partition(".")[0]):
                raise ValueError(f"{name} cannot be set here; {reason}")
        return {
            name: v if isinstance(v := _from_text(value), int) else value for name, value in options.items()
        }

    @field_validator("env", mode="before")
    @classmethod
    def _read_env(cls, given: Any) -> Any:
        if not isinstance(given := as_mapping(given), Mapping):
            return given
        return {name: str(int(value) if isinstance(value, bool) else value) for name, value in given.items()}

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.max_replicas < self.min_replicas:
            raise ValueError(f"max_replicas {self.max_replicas} is below min_replicas {self.min_replicas}")
        return self


class TargetPool(Pool):
    tensor_parallel_size: PositiveInt = 1

    @property
    def ranks(self) -> int:
        others = (self.engine_args.get(f"{kind}_parallel_size", 1) for kind in ("pipeline", "data"))
        return self.tensor_parallel_size * int(next(others)) * int(next(others))


class DrafterPool(Pool):
    hardware: HardwareName | None = None
    min_replicas: PositiveInt = 1
    gpus: float = Field(default=1, ge=0.01, le=1)
    utilisation: float = Field(default=0.6, gt=0, le=1)
    deadline_ms: PositiveFloat | None = None
    eight_bit_features: bool = False
    overlap: bool = False


class Limits(Section):
    max_body_megabytes: PositiveFloat = 32
    max_sequences: PositiveInt = 1024  # of one request
    max_queued_requests: NonNegativeInt = 256  # sequences, beyond what the running targets' batches hold
    target_wait_s: PositiveFloat = 600
    drain_s: NonNegativeFloat = 600
    stream_messages_per_second: PositiveFloat | None = None


class Slo(Section):
    ttft_ms: PositiveFloat = 1000
    tpot_ms: PositiveFloat = 25
    attainment: float = Field(default=0.95, gt=0, lt=1)

    def is_met(self, ttft: float, decoding: float, tokens: int) -> bool:
        """By a reply that took `ttft` seconds to its first token, and `decoding` more to its last."""
        return ttft <= self.ttft_ms / 1e3 and (tokens < 2 or decoding <= (tokens - 1) * self.tpot_ms / 1e3)


class Tracing(Section):
    directory: Path | None = Path("traces")
    max_megabytes: PositiveFloat = 256
    otlp_endpoint: str | None = None
    sample_ratio: float = Field(default=1, ge=0, le=1)
    capture_text: bool = False

    @field_validator("directory", "otlp_endpoint", mode="before")
    @classmethod
    def _read_off(cls, value: Any) -> Any:
        return None if value in ("", "null", "none", False) else value

    @field_validator("otlp_endpoint")
    @classmethod
    def _check_url(cls, url: str | None) -> str | None:
        if url is not None and not (urlsplit(url).scheme in ("http", "https") and urlsplit(url).hostname):
            raise ValueError(f"{url!r} is not an OTLP/HTTP address such as http://127.0.0.1:4318")
        return url


class Config(Section):
    preset: str | None = None
    model: str = Field(default=DEFAULT_TARGET, min_length=1)
    hardware: tuple[HardwareName, ...] = Field(default=("auto",), min_length=1)
    placement: Annotated[Literal["colocated", "disaggregated"], one_of(["colocated", "disaggregated"])] = (
        "colocated"
    )
    rehearsal: bool = False
    speculation: Speculation = Speculation(method="draft_model", model=DEFAULT_DRAFTER)
    target: TargetPool = TargetPool()
    drafter: DrafterPool = DrafterPool()
    slo: Slo = Slo()
    limits: Limits = Limits()
    tracing: Tracing = Tracing()

    @classmethod
    def with_defaults(cls, data: dict[str, Any]) -> dict[str, Any]:
        data = with_preset(data)
        speculation = data.get("speculation")
        if speculation is False or (isinstance(speculation, str) and "{" not in speculation):
            speculation = {"method": speculation or "none"}
        speculation = as_mapping(speculation)
        default_target = "model" not in data and isinstance(speculation, Mapping)
        if (
            default_target
            and "subfolder" not in speculation
            and "draft" in str(speculation.get("method", "draft_model")).lower()
        ):
            speculation = {"model": DEFAULT_DRAFTER, **speculation}
        return data | {"speculation": speculation}

    @field_validator("hardware", mode="before")
    @classmethod
    def _read_hardware(cls, value: Any) -> Any:
        return value.split(",") if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(set(self.hardware)) < len(self.hardware) or (
            "auto" in self.hardware and len(self.hardware) > 1
        ):
            raise ValueError(f"hardware: list each kind once, and auto only alone, not {list(self.hardware)}")
        if self.placement == "colocated" and self.drafter != DrafterPool():
            raise ValueError("drafter: this section needs `placement: disaggregated`")
        if self.placement == "disaggregated":
            self._check_remote_drafting()
        return self

    def _check_remote_drafting(self) -> None:
        method, options = self.speculation.method, self.speculation.options
        if self.speculation.verifies_adaptively and method != "dspark":
            raise ValueError(
                "speculation.enable_adaptive_verification: only dspark has it when disaggregated"
            )
        if self.target.ranks != self.target.tensor_parallel_size:
            raise ValueError(
                "placement: disaggregated targets are only tensor parallel; add replicas instead"
            )
        if self.drafter.overlap and method != "draft_model":
            raise ValueError(
                f"drafter.overlap: {method} drafts from the target's own results, so it cannot start before "
                "them; use draft_model, or set this to false"
            )
        for key, usual in _ONLY_COLOCATED.items():
            if _from_text(options.get(key, usual)) != usual:
                raise ValueError(f"speculation.{key}: {options[key]!r} needs `placement: colocated`")


def parse_config(args: Mapping[str, Any] | Config | None) -> Config:
    """Validate application arguments, or raise a `DeployError` that names each bad field."""
    if isinstance(args, Config):
        return args
    try:
        return Config.model_validate(args or {})
    except ValidationError as error:
        raise DeployError(describe(error)) from None
