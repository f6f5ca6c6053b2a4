"""The one rule by which a deploy warns of a secret, and a sweep's report leaves it out."""

import pytest

from foredraft.cli.sweep.settings import without_secrets
from foredraft.cluster.config.secret_names import looks_like_secret


@pytest.mark.parametrize(
    "name",
    [
        "HF_TOKEN",
        "hf_token",
        "AWS_SECRET_ACCESS_KEY",
        "apikey",
        "OTEL_EXPORTER_OTLP_HEADERS",
        "otlp_endpoint",
    ],
)
def test_a_credential_is_recognised(name):
    assert looks_like_secret(name, "text")


@pytest.mark.parametrize(
    ("name", "value"),
    [("tokenizer", "org/name"), ("max_num_batched_tokens", 512), ("enable_request_id_headers", True)],
)
def test_an_ordinary_option_is_not(name, value):
    assert not looks_like_secret(name, value)


def test_a_report_keeps_everything_but_the_secrets():
    arguments = {"model": "org/name", "target": {"env": {"HF_TOKEN": "hf_123", "HF_HOME": "/models"}}}
    shown = {
        "model": "org/name",
        "target": {"env": {"HF_TOKEN": "<as in your config>", "HF_HOME": "/models"}},
    }
    assert without_secrets(arguments) == shown


def test_a_report_leaves_out_a_list_that_has_a_secret_in_it():
    arguments = {"stores": [{"password": "hush"}], "sizes": [{"most": 1}]}
    assert without_secrets(arguments) == {"stores": "<as in your config>", "sizes": [{"most": 1}]}
