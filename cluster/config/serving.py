"""The sections that govern how requests are served: `limits`, `slo` and `tracing`."""

from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from foredraft.cluster.config.section import Section, from_text

_WAYS_TO_SAY_OFF = ("", "null", "none", False)

# OpenTelemetry's variables decide these keys of `tracing`, if the config leaves them out or gives this value.
_KEYS_WITH_VARIABLES = ("otlp_endpoint", "otlp_protocol", "sample_ratio")
_LEFT_TO_VARIABLES = "environment"

FEWEST_SPANS_PER_TRACE = 10
OtlpProtocol = Literal["http/protobuf", "grpc"]


class Limits(Section):
    """The `limits` section: how much the application takes on, and how long it waits."""

    max_body_megabytes: PositiveFloat = 32
    max_sequences: PositiveInt = 1024  # in one request
    max_messages: PositiveInt = 4096  # in one chat
    max_values: PositiveInt = 131_072  # JSON values in one request, apart from those of `prompt`
    max_queued_requests: NonNegativeInt = 256  # in sequences, beyond what the running targets' batches hold
    target_wait_s: PositiveFloat = 600  # how long a request waits for a target while none is up
    drain_s: NonNegativeFloat = 600  # how long a replica that is stopping gets to finish its requests
    stall_s: PositiveFloat = 60  # how long a target may have work and take no step
    stream_messages_per_second: PositiveFloat | None = None

    def room(self, places: int) -> int:
        """Return how many sequences an application takes, if its targets' batches hold `places`."""
        return max(places + self.max_queued_requests, 1)


class Slo(Section):
    """The `slo` section: the service-level objective that autoscaling aims for."""

    ttft_ms: PositiveFloat = 1000  # time to the first token
    tpot_ms: PositiveFloat = 25  # mean time per output token, after the first
    attainment: float = Field(default=0.95, gt=0, lt=1)  # the share of requests that should meet both

    def is_met(self, ttft: float, decoding: float, tokens: int) -> bool:
        """Return whether a reply of `tokens` tokens met both objectives.

        It took `ttft` seconds to its first token, and `decoding` seconds more to its last.
        """
        return self.meets_ttft(ttft) and self.meets_tpot(decoding, tokens)

    def meets_ttft(self, ttft: float) -> bool:
        return ttft <= self.ttft_ms / 1e3

    def meets_tpot(self, decoding: float, tokens: int) -> bool:
        return tokens < 2 or decoding <= (tokens - 1) * self.tpot_ms / 1e3


class Tracing(Section):
    """The `tracing` section: which requests are traced, and where their spans go."""

    directory: Path | None = Path("traces")  # None writes no files
    max_megabytes: PositiveFloat = 256
    otlp_endpoint: str | None = None
    sample_ratio: float = Field(default=1, ge=0, le=1)
    capture_text: bool = False
    otlp_protocol: OtlpProtocol = "http/protobuf"
    max_spans_per_second: NonNegativeFloat | None = 200  # of each replica's detail; None sets no limit
    max_spans_per_trace: Annotated[int, Field(ge=FEWEST_SPANS_PER_TRACE)] = 3000

    @classmethod
    def with_defaults(cls, data: dict[str, object]) -> dict[str, object]:
        left_out = [key for key in _KEYS_WITH_VARIABLES if data.get(key) == _LEFT_TO_VARIABLES]
        return {key: value for key, value in data.items() if key not in left_out}

    def is_given(self, key: str) -> bool:
        """Return whether the config names this key, which then wins over OpenTelemetry's variables."""
        return key in self.model_fields_set

    def as_written(self) -> dict[str, object]:
        """Return every key as JSON. Unlike `model_dump`, it says which are left to the variables."""
        left_out = [key for key in _KEYS_WITH_VARIABLES if not self.is_given(key)]
        return self.model_dump(mode="json") | dict.fromkeys(left_out, _LEFT_TO_VARIABLES)

    @field_validator("directory", "otlp_endpoint", mode="before")
    @classmethod
    def _read_off_as_none(cls, value: object) -> object:
        return None if value in _WAYS_TO_SAY_OFF else value

    @field_validator("max_spans_per_second", mode="before")
    @classmethod
    def _read_null(cls, value: object) -> object:
        return from_text(value)

    @field_validator("otlp_protocol", mode="before")
    @classmethod
    def _read_protocol(cls, value: object) -> object:
        name = str(value).strip().lower()
        return "http/protobuf" if name == "http" else name

    @field_validator("otlp_endpoint")
    @classmethod
    def _check_url(cls, url: str | None) -> str | None:
        if url is None:
            return None
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError(
                f"{url!r} is not an OTLP/HTTP address such as http://127.0.0.1:4318, "
                "nor one for gRPC such as http://127.0.0.1:4317"
            )
        return url
