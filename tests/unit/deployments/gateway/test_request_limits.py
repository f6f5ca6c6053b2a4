"""The limits on a request's size and shape, which the gateway checks before any target sees it."""

import json

import pytest

from foredraft.cluster.config import Limits
from foredraft.deployments.gateway.request_limits import check_headers, check_request, check_stateless
from foredraft.deployments.json_size import holds_more_than
from foredraft.deployments.messages import Call, RefusalError
from foredraft.deployments.routes import CHAT, COMPLETIONS, RESPONSES

LIMITS = Limits(max_messages=3, max_values=200)


def nested(levels):
    value = 1
    for level in range(levels):
        value = [value] if level % 2 else {"a": value}
    return value


@pytest.mark.parametrize(
    ("field", "at_the_limit", "past_it", "limit"),
    [
        ("messages", [{}] * 3, [{}] * 4, "3"),
        ("messages", [{"content": ["a"] * 6}] * 2, [{"content": ["a"] * 6}, {"content": ["a"] * 7}], "12"),
        ("input", [{}] * 3, [{}] * 4, "3"),
        (
            "input",
            [{"content": ["a"] * 6}] * 2,
            [{"content": ["a"] * 6}, {"output": [{"annotations": [1] * 6}]}],
            "12",
        ),
        ("system", [{}] * 12, [{}] * 13, "12"),
        ("logit_bias", dict.fromkeys(range(199)), dict.fromkeys(range(200)), "200"),
        ("kv_transfer_params", nested(127), nested(128), "128"),
        ("model", "a" * 1024, "a" * 1025, "1024"),
        ("request_id", "a" * 1024, "a" * 1025, "1024"),
    ],
    ids=["messages", "parts", "items", "their parts", "system", "entries", "levels", "model", "request_id"],
)
def test_a_refusal_names_the_field_and_its_limit(field, at_the_limit, past_it, limit):
    check_request({field: at_the_limit}, LIMITS)
    with pytest.raises(RefusalError, match=f"`{field}` .* {limit}") as caught:
        check_request({field: past_it}, LIMITS)
    assert (caught.value.status, caught.value.param) == (400, field)


def test_tools_have_a_limit_of_their_own():
    check_request({"tools": [{}] * 2048}, Limits())
    with pytest.raises(RefusalError, match="`tools` has 2049 tools"):
        check_request({"tools": [{}] * 2049}, Limits())


def test_tools_in_namespaces_and_in_the_input_count_too():
    tools = {"tools": [{"type": "namespace", "tools": [{}] * 1023}]}
    check_request(tools | {"input": [{"type": "additional_tools", "tools": [{}] * 1024}]}, Limits())
    with pytest.raises(RefusalError, match="`tools` has 2049 tools"):
        check_request(tools | {"input": [{"type": "additional_tools", "tools": [{}] * 1025}]}, Limits())


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("previous_response_id", "resp_1"),
        ("conversation", {"id": "conv_1"}),
        ("background", True),
        ("input", [{"type": "item_reference", "id": "msg_1"}]),
        ("input", [{"id": "msg_1"}]),
    ],
)
def test_a_response_that_needs_a_stored_one_is_refused(field, value):
    check_stateless(CHAT, {field: value})  # where vLLM ignores the field
    with pytest.raises(RefusalError, match=f"`{field}` .*needs a stored response") as caught:
        check_stateless(RESPONSES, {field: value})
    assert (caught.value.status, caught.value.param) == (400, field)


def test_a_response_may_ask_to_be_stored_and_repeat_earlier_items():
    earlier = {"type": "message", "id": "msg_1", "role": "assistant", "content": "Hi"}
    request = {"store": True, "background": False, "previous_response_id": None, "input": [earlier]}
    check_stateless(RESPONSES, request)


def test_values_count_over_all_fields_but_those_of_token_ids():
    check_request({"prompt": [1] * 1000, "tokens": [1] * 1000, "stop": ["a"] * 150}, LIMITS)
    with pytest.raises(RefusalError, match="`bad_words`"):
        check_request({"stop": ["a"] * 150, "bad_words": ["a"] * 150}, LIMITS)


@pytest.mark.parametrize("header", ["x-request-id", "x-session-id"])
def test_a_header_that_replaces_a_field_has_its_limit(header):
    check_headers({header: "a" * 1024})
    with pytest.raises(RefusalError, match=f"`{header}` has 1025 characters; the limit is 1024"):
        check_headers({header: "a" * 1025})


MEGABYTE = "a" * 10**6


@pytest.mark.parametrize(
    ("field", "value", "fitting", "too_many"),
    [
        ("stop", [MEGABYTE], {"n": 255}, {"n": 257}),
        ("vllm_xargs", {"a": MEGABYTE}, {"n": 5, "prompt": ["a"] * 51}, {"n": 5, "prompt": ["a"] * 52}),
        ("kv_transfer_params", {"a": [[]] * 100_000}, {"n": 38}, {"n": 39}),  # 67 bytes each
        ("prompt_embeds", [MEGABYTE] * 4, {"n": 63}, {"n": 65}),
    ],
    ids=["choices", "prompts", "small values", "embeddings"],
)
def test_options_count_once_for_each_sequence_that_gets_a_copy(field, value, fitting, too_many):
    check_request({field: value} | fitting, Limits())
    with pytest.raises(RefusalError, match=f"`{field}` is too large for .* the limit is 256") as caught:
        check_request({field: value} | too_many, Limits())
    assert (caught.value.status, caught.value.param) == (400, field)


def test_the_limit_on_sequences_counts_the_choices_of_every_prompt():
    check_request({"prompt": ["a", "b"], "n": 5}, Limits(max_sequences=10))
    with pytest.raises(RefusalError, match="asks for 12 sequences; the limit is 10") as caught:
        check_request({"prompt": ["a", "b"], "n": 6}, Limits(max_sequences=10))
    assert (caught.value.status, caught.value.param) == (400, "n")


def test_a_long_prompt_may_have_many_choices():
    check_request({"prompt": MEGABYTE, "n": 1024}, Limits())
    check_request({"messages": [{"content": MEGABYTE}], "n": 1024}, Limits())


@pytest.mark.parametrize("text", ["plain", "[{,}]" * 9, '",[', "\\", '\\",[\\\\', 'é"{'])
def test_punctuation_inside_a_string_is_not_counted(text):
    body = json.dumps({text: [text, {}, [], 1]}).encode()
    # Two strings and four collections, of which the longest has four items.
    assert not holds_more_than(body, most_objects=6, most_items=4)
    assert holds_more_than(body, most_objects=5, most_items=4)
    assert holds_more_than(body, most_objects=6, most_items=3)


@pytest.mark.parametrize(("item", "count"), [(b"[],", 10**6), (b'"",', 10**6), (b"1,", 4 * 10**6)])
def test_a_body_of_millions_of_values_is_refused_without_being_decoded(item, count):
    unfinished = b'{"prompt": [' + item * count  # decoding it would give another error
    with pytest.raises(RefusalError, match="too many JSON values"):
        Call(COMPLETIONS, unfinished).fields(most_bytes=32e6)
