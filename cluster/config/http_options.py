"""What becomes of each option of `vllm serve` that concerns HTTP. docs/from-vllm.md tells operators.

vLLM's app runs in each target, behind Serve's HTTP server and the gateway. So an option of that app takes
effect, and one of vLLM's own server, or of a route that the gateway does not pass on, cannot. `pools.py`
refuses `host`, `port` and `api_key`.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from foredraft.cluster.config.application import Config
from foredraft.cluster.config.section import from_text

CORS_OPTIONS = ("allowed_origins", "allowed_methods", "allowed_headers", "allow_credentials")
# These take effect in each target, just as they do under `vllm serve`.
TARGET_OPTIONS = (
    "anthropic_disabled_thinking_effort",
    "chat_template",
    "chat_template_content_format",
    "cohere_format",
    "default_chat_template_kwargs",
    "enable_auto_tool_choice",
    "enable_force_include_usage",
    "enable_log_deltas",
    "enable_log_outputs",
    "enable_per_request_metrics",
    "enable_prompt_tokens_details",
    "enable_request_id_headers",
    "enable_tokenizer_info_endpoint",
    "exclude_tools_when_tool_choice_none",
    "fingerprint_mode",
    "fingerprint_value",
    "log_error_stack",
    "lora_modules",
    "max_log_len",
    "max_tokenize_tokens",
    "middleware",
    "reasoning_effort_map",
    "response_role",
    "return_tokens_as_token_ids",
    "sse_keep_alive_interval",
    "tool_call_parser",
    "tool_parser_plugin",
    "tool_server",
    "tool_strict_level",
    "trust_request_chat_template",
    "trust_request_mm_kwargs",
)
_NAME_OPTIONS = ("served_model_name", "lora_modules")  # `model_names.py` reads them for the gateway
_LOG_LEVEL_OPTIONS = ("log_level", "logging_config")
_LOG_LEVEL_VARIABLES = ("VLLM_LOGGING_LEVEL", "VLLM_LOGGING_CONFIG_PATH")


@dataclass(frozen=True)
class Cors:
    """What browsers may do from other origins. The defaults are vLLM's, which allow no origin."""

    origins: tuple[str, ...] = ()
    methods: tuple[str, ...] = ("*",)
    headers: tuple[str, ...] = ("*",)
    allow_credentials: bool = False


@dataclass(frozen=True)
class _Unmet:
    """Why an option cannot take effect, and what to use instead."""

    cause: str
    instead: str
    met_value: object = False  # a value that asks for what happens anyway, and so gets no warning


def _of_the_server(instead: str, met_value: object = False) -> _Unmet:
    return _Unmet("Ray Serve's HTTP server takes the place of vLLM's", instead, met_value)


def _of_closed_routes(routes: str, instead: str, met_value: object = False) -> _Unmet:
    return _Unmet(f"the gateway does not serve {routes}", instead, met_value)


_IN_A_PROXY = "set it in a reverse proxy in front of Serve"
_NO_ACCESS_LOG = "set `logging_config.enable_access_log` to false in Serve's config"
_SEND_TOKEN_IDS = "send token ids as the `prompt` of /v1/completions, with `return_token_ids`"
_BALANCED = _Unmet("the gateway balances the load over whole replicas", "set `target.min_replicas`")
_ONLY_HTTP = _Unmet("the gateway speaks only HTTP", "use that, or `foredraft.Client`")
_SCALE_OUT = _of_closed_routes("/inference/v1/generate or the routes that render", _SEND_TOKEN_IDS)

UNMET_OPTIONS = {
    "ssl_keyfile": _of_the_server("set `http_options.ssl_keyfile` in Serve's config"),
    "ssl_certfile": _of_the_server("set `http_options.ssl_certfile` in Serve's config"),
    "ssl_ca_certs": _of_the_server(
        "set `http_options.ssl_ca_certs` in Serve's config, though Serve asks no client for a certificate"
    ),
    "ssl_cert_reqs": _of_the_server("check clients' certificates in a reverse proxy in front of Serve"),
    "ssl_ciphers": _of_the_server(_IN_A_PROXY),
    "enable_ssl_refresh": _of_the_server(
        "restart Serve for a new certificate, or end TLS in a reverse proxy"
    ),
    "root_path": _of_the_server("set `http_options.root_path`, or the application's `route_prefix`"),
    "uds": _of_the_server("set `http_options.host` to 127.0.0.1 to keep other machines out"),
    "h11_max_header_count": _of_the_server(_IN_A_PROXY),
    "h11_max_incomplete_event_size": _of_the_server(
        "set `limits.max_body_megabytes` for bodies, and limit headers in a reverse proxy"
    ),
    "uvicorn_log_level": _of_the_server("set `logging_config.log_level` in Serve's config"),
    "disable_uvicorn_access_log": _of_the_server(_NO_ACCESS_LOG),
    "disable_access_log_for_endpoints": _of_the_server(f"{_NO_ACCESS_LOG}, which holds for every route"),
    "shutdown_timeout": _Unmet("Serve stops a replica", "set `limits.drain_s`"),
    "api_server_count": _Unmet("each target runs one app", "raise `target.min_replicas`", met_value=1),
    "headless": _BALANCED,
    "headless_client_handshake_address": _BALANCED,
    "data_parallel_multi_port_external_lb": _BALANCED,
    "data_parallel_supervisor_port": _BALANCED,
    "dp_supervisor_probe_interval_s": _BALANCED,
    "dp_supervisor_probe_timeout_s": _BALANCED,
    "dp_supervisor_probe_failure_threshold": _BALANCED,
    "grpc": _ONLY_HTTP,
    "grpc_port": _ONLY_HTTP,
    "aggregate_engine_logging": _Unmet("a target logs no periodic statistics", "read /metrics"),
    "enable_server_load_tracking": _of_closed_routes("/load", "read /foredraft/status or /metrics"),
    "enable_offline_docs": _of_closed_routes("/docs", "see docs/api.md"),
    "enable_scale_out": _SCALE_OUT,
    "mm_tensor_refs_config": _SCALE_OUT,
    "cohere_is_reasoning_model": _of_closed_routes(
        "/cohere/v2/chat", "use /v1/chat/completions", met_value=True
    ),
    "enable_flash_late_interaction": _of_closed_routes(
        "/score or /rerank", "run `vllm serve` for a scoring model", met_value=True
    ),
    "enable_sleep_mode": _of_closed_routes("/sleep or /wake_up", "set `target.min_replicas` to 0"),
    "enable_elastic_ep": _of_closed_routes("/scale_elastic_ep", "raise `target.max_replicas`"),
    "profiler_config": _of_closed_routes("/start_profile", "use `foredraft trace`, or profile `vllm serve`"),
    "disable_fastapi_docs": _of_closed_routes("/docs", "see docs/api.md", met_value=True),
}

# These reach vLLM, but do only part of what they do under `vllm serve`.
PARTLY_MET_OPTIONS = {
    "config": (
        "a target reads that file, but the gateway, the placement and these warnings do not; "
        "move its options into `target.engine_args`"
    ),
    "tokens_only": (
        "it leaves a target without its tokenizer, but the gateway does not serve /inference/v1/generate; "
        f"remove it, and {_SEND_TOKEN_IDS}"
    ),
}

API_KEY_VARIABLE = "FOREDRAFT_API_KEY"
VLLM_KEY_VARIABLE = "VLLM_API_KEY"
_VARIABLE_WARNINGS = {
    VLLM_KEY_VARIABLE: f"it guards nothing, since only the gateway asks for a key; set {API_KEY_VARIABLE}",
    "VLLM_ENABLE_RESPONSES_API_STORE": (
        "each target would keep every response in memory, and no request could reach them; remove it, and "
        "send the whole conversation in `input`"
    ),
    "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": (
        "it has no effect, since Ray Serve's HTTP server takes the place of vLLM's; "
        "set `http_options.keep_alive_timeout_s` in Serve's config"
    ),
}


def option_warnings(config: Config) -> list[str]:
    """Return a sentence for each option or variable that cannot take effect, with what to use instead."""
    given = _asked_for(config.target.engine_args)
    warnings = []
    for option, value in given.items():
        unmet = UNMET_OPTIONS.get(option)
        if unmet is not None and value != unmet.met_value:
            warnings.append(
                f"target.engine_args.{option}: it cannot take effect, since {unmet.cause}; {unmet.instead}"
            )
        if option in PARTLY_MET_OPTIONS and value:
            warnings.append(f"target.engine_args.{option}: {PARTLY_MET_OPTIONS[option]}")
    if given.get("enable_log_requests") and not _sets_a_log_level(config):
        warnings.append(
            "target.engine_args.enable_log_requests: vLLM logs requests at the level INFO, and a target "
            "logs only warnings by default; set `target.engine_args.log_level` to INFO"
        )
    for variable, warning in _VARIABLE_WARNINGS.items():
        if config.target.env.get(variable, "") not in ("", "0"):
            warnings.append(f"target.env.{variable}: {warning}")
    for option in _asked_for(config.drafter.engine_args):
        if option in (*CORS_OPTIONS, *TARGET_OPTIONS, *UNMET_OPTIONS, *PARTLY_MET_OPTIONS):
            warnings.append(
                f"drafter.engine_args.{option}: it cannot take effect, since a drafter serves no HTTP; "
                "remove it, or move it to `target.engine_args`"
            )
    return warnings


def key_warnings(environment: Mapping[str, str]) -> list[str]:
    """Return a sentence if this environment has a key for `vllm serve`, and none for the gateway."""
    if environment.get(VLLM_KEY_VARIABLE) and not environment.get(API_KEY_VARIABLE):
        return [f"{VLLM_KEY_VARIABLE}: {_VARIABLE_WARNINGS[VLLM_KEY_VARIABLE]}"]
    return []


def cors_of(config: Config) -> Cors:
    """Return what the config allows browsers. A value that cannot be read is left for vLLM's parser."""
    given = _asked_for(config.target.engine_args)
    default = Cors()
    return Cors(
        origins=_texts(given.get("allowed_origins"), default.origins),
        methods=_texts(given.get("allowed_methods"), default.methods),
        headers=_texts(given.get("allowed_headers"), default.headers),
        allow_credentials=bool(given.get("allow_credentials")),
    )


def is_read_by_the_gateway(key: str) -> bool:
    """Return whether a key of `target.engine_args` decides its CORS, its models' names or its warnings."""
    return _option_of(key) in (
        *CORS_OPTIONS,
        *_NAME_OPTIONS,
        *UNMET_OPTIONS,
        *PARTLY_MET_OPTIONS,
        "enable_log_requests",
        *_LOG_LEVEL_OPTIONS,
    )


def is_unmet(key: str) -> bool:
    """Return whether a key of `engine_args` cannot take effect. vLLM is not given it, and might refuse it."""
    return _option_of(key) in UNMET_OPTIONS


def _option_of(key: str) -> str:
    option, _, _ = key.removeprefix("no_").partition(".")
    return option


def _asked_for(engine_args: Mapping[str, object]) -> dict[str, object]:
    """Return the value of each option that has one. `no_x: true` is `x: false`, and `x.y` stands for `x`."""
    given: dict[str, object] = {}
    for key, value in engine_args.items():
        option, _, _ = key.partition(".")
        if option.startswith("no_") and value:
            given[option.removeprefix("no_")] = False
        elif value is not None:
            given[option] = value
    return given


def _sets_a_log_level(config: Config) -> bool:
    given = _asked_for(config.target.engine_args)
    has_option = any(option in given for option in _LOG_LEVEL_OPTIONS)
    return has_option or any(variable in config.target.env for variable in _LOG_LEVEL_VARIABLES)


def _texts(given: object, default: tuple[str, ...]) -> tuple[str, ...]:
    """Read a list, or the JSON of one. vLLM also takes the JSON of a single text."""
    value = from_text(given)
    if isinstance(value, list):
        return tuple(str(item) for item in value)
    return (value,) if isinstance(value, str) else default
