"""Each dialect's errors, as its official SDK reads them. The SDKs are handed bytes, and reach no server."""

import json

import anthropic
import httpx2
import openai
import pytest
from openai.types.responses import ResponseErrorEvent

from foredraft.deployments.dialects import ends_stream, error_body, error_events, read_error
from foredraft.deployments.routes import Dialect

EVENT = b'event: response.queued\ndata: {"type": "response.queued", "sequence_number": 4}\n\n'


def answering(status, content):
    """The arguments of an SDK's client whose every request gets this reply."""
    transport = httpx2.MockTransport(lambda request: httpx2.Response(status, content=content))
    client = httpx2.Client(transport=transport)
    return {"base_url": "http://127.0.0.1", "api_key": "unused", "max_retries": 0, "http_client": client}


def test_openais_sdk_raises_on_the_error_event_of_a_response():
    events = error_events(Dialect.RESPONSES, 503, "Lost.", None, sent_last=EVENT)
    client = openai.OpenAI(**answering(200, EVENT + events))
    with pytest.raises(openai.APIError, match="Lost"):
        list(client.responses.create(model="a", input="Hi", stream=True))

    event = ResponseErrorEvent.model_validate_json(events.partition(b"data: ")[2])
    assert (event.sequence_number, event.code, event.message) == (5, "server_error", "Lost.")


def test_anthropics_sdk_raises_on_the_error_event_of_a_message():
    client = anthropic.Anthropic(**answering(200, error_events(Dialect.ANTHROPIC, 503, "Lost.", None, b"")))
    with pytest.raises(anthropic.APIStatusError, match="Lost"):
        list(client.messages.create(model="a", messages=[], max_tokens=1, stream=True))


@pytest.mark.parametrize(
    ("status", "kind"),
    [
        (401, "authentication_error"),
        (405, "invalid_request_error"),
        (429, "rate_limit_error"),
        (502, "api_error"),
    ],
)
def test_an_anthropic_error_has_a_type_that_its_sdk_knows(status, kind):
    body = error_body(Dialect.ANTHROPIC, status, "No.", param="model")
    error = anthropic.types.ErrorResponse.model_validate(body).error
    assert (error.type, error.message) == (kind, "No.")


@pytest.mark.parametrize("dialect", Dialect)
def test_an_errors_status_can_be_read_from_its_body(dialect):
    error = read_error(json.dumps(error_body(dialect, 404, "No.")).encode())
    assert (error.status, error.message) == (404, "No.")


@pytest.mark.parametrize("body", [b"Forbidden", b'{"detail": "Not Found"}', b'{"error": "no"}', b"\x1f\x8b"])
def test_what_a_middleware_may_answer_is_no_error_of_a_dialect(body):
    assert read_error(body) is None


def test_a_text_that_quotes_the_last_event_does_not_end_its_stream():
    text = json.dumps({"text": "\n\nevent: message_stop\n"}).encode()
    assert not ends_stream(Dialect.ANTHROPIC, b"event: content_block_delta\ndata: " + text + b"\n\n")
