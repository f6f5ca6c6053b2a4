"""schemathesis on the HTTP API, from the schemas of vLLM's own requests."""

import json
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

pytestmark = [pytest.mark.engine, pytest.mark.alone]

VALID = {
    "/v1/completions": {"prompt": "Aab", "max_tokens": 3},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Aab"}], "max_tokens": 3},
}
# These can name a URL or a file for the server to open, or ask for minutes of honest work.
LEFT_OUT = {
    "messages",
    "media_io_kwargs",
    "kv_transfer_params",
    "ec_transfer_params",
    "max_completion_tokens",
}
DUMP_SCHEMAS = """
import json
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
requests = (CompletionRequest, ChatCompletionRequest)
print(json.dumps([each.model_json_schema(ref_template="#/components/schemas/{model}") for each in requests]))
"""
SMALL = {"type": "integer", "minimum": -1, "maximum": 3}


@pytest.fixture(scope="module")
def api():
    import schemathesis

    # In a process of its own, since importing vLLM here would settle its platform for every later test.
    schemas = json.loads(subprocess.check_output([sys.executable, "-c", DUMP_SCHEMAS]).splitlines()[-1])
    paths, definitions = {}, {}
    for path, schema in zip(VALID, schemas, strict=True):
        definitions |= schema["$defs"]
        fields = {name: field for name, field in schema["properties"].items() if name not in LEFT_OUT}
        body = {
            "type": "object",
            "properties": fields | {"n": SMALL, "max_tokens": SMALL},
            "minProperties": 1,
            "maxProperties": 3,
        }
        content = {"application/json": {"schema": body | {"additionalProperties": False}}}
        paths[path] = {
            "post": {
                "requestBody": {"required": True, "content": content},
                "responses": {"default": {"description": ""}},
            }
        }
    document = {"openapi": "3.1.0", "info": {"title": "Foredraft", "version": "1"}, "paths": paths}
    return schemathesis.openapi.from_dict(document | {"components": {"schemas": definitions}})


@pytest.mark.parametrize("path", VALID)
def test_any_request_gets_a_reply_or_a_4xx_in_openais_shape_and_harms_no_engine(elastic, api, path):
    from schemathesis import GenerationMode

    cases = [api[path]["POST"].as_strategy(generation_mode=mode) for mode in GenerationMode]
    before, statuses = {target["id"] for target in elastic.running("targets")}, set()

    @settings(
        max_examples=40,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.one_of(cases))
    def check(case):
        body = VALID[path] | case.body if isinstance(case.body, dict) else case.body
        if (
            isinstance(body, dict)
            and not LEFT_OUT & case.body.keys()
            and body["max_tokens"] in (-1, 0, 1, 2, 3)
        ):
            response = elastic.http.post(path, content=json.dumps(body, default=repr))
            statuses.add(response.status_code)
            assert response.status_code < 500, (body, response.text)
            assert response.is_success or response.json()["error"]["message"]

    check()
    assert {200, 400} <= statuses
    assert {target["id"] for target in elastic.running("targets")} == before
    elastic.complete("A")
