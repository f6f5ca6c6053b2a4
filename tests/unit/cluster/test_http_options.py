"""Warnings about options of `vllm serve`. `test_engine_options.py` compares the lists with vLLM's own."""

import re

import pytest

from foredraft.cluster.config import Limits, TargetPool, parse_config
from foredraft.cluster.config.http_options import (
    PARTLY_MET_OPTIONS,
    UNMET_OPTIONS,
    is_read_by_the_gateway,
    option_warnings,
)
from tests.support.source import ROOT


def warnings_of(**target):
    return option_warnings(parse_config({"target": target}))


@pytest.mark.parametrize(
    ("engine_args", "start", "instead"),
    [
        ({"--ssl-keyfile": "key.pem"}, "ssl_keyfile", "`http_options.ssl_keyfile`"),
        ({"config": "options.yaml"}, "config", "a target reads that file"),
        ({"api_server_count": "4"}, "api_server_count", "`target.min_replicas`"),
        ({"profiler_config.profiler": "torch"}, "profiler_config", "`foredraft trace`"),
        ({"no_cohere_is_reasoning_model": True}, "cohere_is_reasoning_model", "/v1/chat/completions"),
        ({"enable_log_requests": True}, "enable_log_requests", "`target.engine_args.log_level`"),
    ],
)
def test_a_warning_names_the_option_and_what_to_use_instead(engine_args, start, instead):
    (warning,) = warnings_of(engine_args=engine_args)
    assert warning.startswith(f"target.engine_args.{start}: ")
    assert instead in warning


def test_a_value_that_asks_for_what_happens_anyway_gets_no_warning():
    engine_args = {
        "ssl_keyfile": None,
        "ssl_cert_reqs": 0,
        "enable_ssl_refresh": False,
        "api_server_count": 1,
        "disable_fastapi_docs": True,
        "allowed_origins": ["*"],
        "enable_log_requests": True,
        "log_level": "INFO",
    }
    assert warnings_of(engine_args=engine_args, env={"VLLM_ENABLE_RESPONSES_API_STORE": False}) == []


def test_a_variable_gets_a_warning_that_leaves_out_its_value():
    key, store = warnings_of(env={"VLLM_API_KEY": "hunter2", "VLLM_ENABLE_RESPONSES_API_STORE": 1})
    assert "FOREDRAFT_API_KEY" in key
    assert "hunter2" not in key
    assert store.startswith("target.env.VLLM_ENABLE_RESPONSES_API_STORE: ")


def test_a_drafter_takes_no_option_of_http():
    drafter = {"engine_args": {"allowed_origins": ["*"], "max_num_seqs": 4}}
    (warning,) = option_warnings(parse_config({"placement": "disaggregated", "drafter": drafter}))
    assert warning.startswith("drafter.engine_args.allowed_origins: ")


def test_the_gateway_reads_what_it_applies_lists_or_warns_of():
    for key in ("allowed_origins", "no_allow_credentials", "served_model_name", "profiler_config.profiler"):
        assert is_read_by_the_gateway(key)
    for key in ("max_num_seqs", "middleware"):
        assert not is_read_by_the_gateway(key)


def test_the_page_lists_every_option_that_gets_a_warning():
    page = (ROOT / "docs/from-vllm.md").read_text()
    assert [option for option in [*UNMET_OPTIONS, *PARTLY_MET_OPTIONS] if f"`{option}`" not in page] == []


@pytest.mark.engine
def test_every_key_that_a_warning_recommends_exists():
    from ray.serve.schema import HTTPOptionsSchema, LoggingConfig

    sections = {
        "http_options": HTTPOptionsSchema,
        "logging_config": LoggingConfig,
        "limits": Limits,
        "target": TargetPool,
    }
    warnings = warnings_of(
        engine_args=dict.fromkeys(UNMET_OPTIONS, "x"), env={"VLLM_HTTP_TIMEOUT_KEEP_ALIVE": 9}
    )
    recommended = re.findall(r"`(\w+)\.([a-z]\w+)`", " ".join(warnings))
    assert {section for section, _ in recommended} == sections.keys()
    assert [key for section, key in recommended if key not in sections[section].model_fields] == []
