"""schemathesis on the HTTP API, from the schemas of vLLM's own requests."""

import json
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.elastic.app import EASY_TOPIC

pytestmark = [pytest.mark.engine, pytest.mark.alone]

# Each generated request is one of these, with up to three fields added or replaced.
VALID_BODIES = {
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
SMALL_INTEGERS = (-1, 0, 1, 2, 3)
SMALL_INTEGER_SCHEMA = {"type": "integer", "minimum": min(SMALL_INTEGERS), "maximum": max(SMALL_INTEGERS)}
DUMP_SCHEMAS = """
import json
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
requests = (CompletionRequest, ChatCompletionRequest)
print(json.dumps([each.model_json_schema(ref_template="#/components/schemas/{model}") for each in requests]))
"""


def request_schemas():
    """vLLM's JSON schema for each path of `VALID_BODIES`."""
    # In a process of its own, since importing vLLM here would settle its platform for every later test.
    output = subprocess.check_output([sys.executable, "-c", DUMP_SCHEMAS])
    return dict(zip(VALID_BODIES, json.loads(output.splitlines()[-1]), strict=True))


def post_operation(schema):
    """An OpenAPI operation whose body has one to three of the schema's fields."""
    fields = {name: field for name, field in schema["properties"].items() if name not in LEFT_OUT}
    body = {
        "type": "object",
        "properties": fields | {"n": SMALL_INTEGER_SCHEMA, "max_tokens": SMALL_INTEGER_SCHEMA},
        "minProperties": 1,
        "maxProperties": 3,
        "additionalProperties": False,
    }
    return {
        "requestBody": {"required": True, "content": {"application/json": {"schema": body}}},
        "responses": {"default": {"description": ""}},
    }


@pytest.fixture(scope="module")
def api():
    import schemathesis

    paths = {}
    definitions = {}
    for path, schema in request_schemas().items():
        paths[path] = {"post": post_operation(schema)}
        definitions |= schema["$defs"]
    document = {
        "openapi": "3.1.0",
        "info": {"title": "Foredraft", "version": "1"},
        "paths": paths,
        "components": {"schemas": definitions},
    }
    return schemathesis.openapi.from_dict(document)


def running_targets(elastic):
    return {target["id"] for target in elastic.running("targets")}


@pytest.mark.usefixtures("one_pair")
@pytest.mark.parametrize("path", VALID_BODIES)
def test_any_request_gets_a_reply_or_a_4xx_in_openais_shape_and_harms_no_engine(elastic, api, path):
    from schemathesis import GenerationMode

    cases = [api[path]["POST"].as_strategy(generation_mode=mode) for mode in GenerationMode]
    targets_before = running_targets(elastic)
    statuses = set()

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
        # Cases that break the schema on purpose can bring back what it leaves out.
        if not isinstance(case.body, dict) or LEFT_OUT & case.body.keys():
            return
        body = VALID_BODIES[path] | case.body
        if body["max_tokens"] not in SMALL_INTEGERS:
            return
        response = elastic.http.post(path, content=json.dumps(body, default=repr))
        statuses.add(response.status_code)
        assert response.status_code < 500, (body, response.text)
        assert response.is_success or response.json()["error"]["message"]

    check()
    assert {200, 400} <= statuses
    assert running_targets(elastic) == targets_before
    elastic.complete(EASY_TOPIC)


LINKS = {f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(15_000)}
OVERFLOWING_SCHEMA = {"$defs": LINKS | {f"d{len(LINKS)}": {"type": "null"}}, "$ref": "#/$defs/d0"}
HARMFUL = [
    ("/v1/completions", {"allowed_token_ids": [1] * 1025}, "`allowed_token_ids` has 1025 tokens"),
    ("/v1/completions", {"top_k": 2**70}, "`top_k` has an integer"),
    ("/v1/completions", {"vllm_xargs": {"kv_transfer_params": "x"}}, "`vllm_xargs` cannot hold"),
    ("/v1/completions", {"structured_outputs": {"json": OVERFLOWING_SCHEMA}}, "too complex"),
    # A replica's fork passes this grammar, and vLLM then finds what is wrong with it.
    ("/v1/completions", {"structured_outputs": {"regex": "("}}, "Grammar error"),
    ("/v1/chat/completions", {"messages": [{"content": "a"}] * 100_000}, "`messages` has 100000 messages"),
    ("/v1/chat/completions", {"messages": [{"content": "a"}] * 4096}, "11 validation errors"),
]


@pytest.mark.usefixtures("one_pair")
def test_a_harmful_request_gets_a_400_even_as_a_stream_and_the_same_target_serves_on(elastic):
    targets_before = running_targets(elastic)
    for path, change, message in HARMFUL:
        for stream in (False, True):
            response = elastic.http.post(path, json=VALID_BODIES[path] | change | {"stream": stream})
            assert response.status_code == 400
            assert message in response.json()["error"]["message"]
    elastic.complete(EASY_TOPIC)
    assert running_targets(elastic) == targets_before
