"""What OpenTelemetry's standard variables say in this process, where the config has not said otherwise.

The SDK's exporters read the others themselves: headers, certificates and compression. As the specification
asks, a value that means nothing is logged and ignored.
"""

import logging
import os
from dataclasses import dataclass
from urllib.parse import urlsplit

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio, Sampler

from foredraft.cluster.config.serving import OtlpProtocol, Tracing

TRACES_PATH = "/v1/traces"
_GRPC_PORT = 4317
_DEFAULT_ENDPOINTS = {"grpc": f"http://localhost:{_GRPC_PORT}", "http/protobuf": "http://localhost:4318"}
_DEFAULT_SERVICE = "foredraft"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Collector:
    """Where spans are sent, and how."""

    url: str  # whole, so over HTTP it has its path
    protocol: OtlpProtocol


def is_disabled() -> bool:
    """Return whether OTEL_SDK_DISABLED turns all tracing off."""
    return _variable("OTEL_SDK_DISABLED").lower() == "true"


def has_timeout() -> bool:
    """Return whether a variable says how long an export may take."""
    return bool(_exporter_variable("TIMEOUT"))


def sampler_of(config: Tracing) -> Sampler:
    """Return the sampler of `sample_ratio` if that is given, and else that of OTEL_TRACES_SAMPLER."""
    if config.is_given("sample_ratio"):
        return ParentBasedTraceIdRatio(config.sample_ratio)
    try:
        return TracerProvider(shutdown_on_exit=False).sampler
    except ValueError as error:  # the SDK reads other variables there too
        logger.warning(
            "OpenTelemetry's variables cannot be read, so no sampler is taken from them: %s", error
        )
        return ParentBasedTraceIdRatio(config.sample_ratio)


def collector_of(config: Tracing) -> Collector | None:
    """Return the collector that the config names, or else the one that the variables do."""
    protocol = _protocol_of(config)
    if config.is_given("otlp_endpoint"):
        return None if config.otlp_endpoint is None else collector_at(config.otlp_endpoint, protocol)

    exporters = [name.strip() for name in _variable("OTEL_TRACES_EXPORTER").lower().split(",") if name]
    if exporters and "otlp" not in exporters:
        return None
    whole_url = _variable("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
    if whole_url:
        return Collector(whole_url, protocol)
    endpoint = _variable("OTEL_EXPORTER_OTLP_ENDPOINT")
    if not endpoint and not exporters:
        return None
    return collector_at(endpoint or _DEFAULT_ENDPOINTS[protocol], protocol)


def collector_at(endpoint: str, protocol: OtlpProtocol) -> Collector:
    """Return the collector at an address, which over HTTP may end in `/v1/traces` or leave it out."""
    if protocol == "grpc":
        return Collector(endpoint, protocol)
    return Collector(endpoint.rstrip("/").removesuffix(TRACES_PATH) + TRACES_PATH, protocol)


def resource_variables() -> dict[str, str]:
    """Return the SDK's attributes of a resource, with OTEL_SERVICE_NAME and OTEL_RESOURCE_ATTRIBUTES."""
    attributes = {key: str(value) for key, value in Resource.create().attributes.items()}
    if attributes["service.name"].startswith("unknown_service"):  # the SDK's placeholder
        attributes["service.name"] = _DEFAULT_SERVICE
    return attributes


def _protocol_of(config: Tracing) -> OtlpProtocol:
    if config.is_given("otlp_protocol") or _means_http(config.otlp_endpoint):
        return config.otlp_protocol
    name = _exporter_variable("PROTOCOL").lower()
    if name == "grpc":
        return "grpc"
    if name not in ("", "http/protobuf"):
        logger.warning("OTEL_EXPORTER_OTLP_PROTOCOL: %r is not supported, so http/protobuf is used.", name)
    return "http/protobuf"


def _means_http(endpoint: str | None) -> bool:
    """Return whether a config's address is for HTTP whatever the variables say: any is, but on port 4317."""
    return endpoint is not None and not urlsplit(endpoint).netloc.endswith(f":{_GRPC_PORT}")


def _exporter_variable(name: str) -> str:
    return _variable(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or _variable(f"OTEL_EXPORTER_OTLP_{name}")


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()
