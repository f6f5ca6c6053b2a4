"""Calling an ASGI app in this process. Small apps stand in for vLLM's."""

import asyncio
import json
from contextvars import Context

import pytest
from starlette.responses import JSONResponse, PlainTextResponse

from foredraft.deployments.events import encode_event
from foredraft.deployments.messages import Call, Head
from foredraft.deployments.routes import COMPLETIONS, MESSAGES, RESPONSES
from foredraft.deployments.target.asgi import call_app
from tests.support.serving import read_named_events

STREAM = Head(200, {"content-type": "text/event-stream"})
CHAT_ERROR = {"error": {"message": "No.", "type": "BadRequestError", "param": None, "code": 400}}
ANTHROPIC_ERROR = {"type": "error", "error": {"type": "not_found_error", "message": "No."}}


async def start_stream(send, first_body):
    headers = [(b"content-type", b"text/event-stream")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": first_body, "more_body": True})


def pieces_of(app, pause_seconds=0, path=COMPLETIONS):
    async def collect():
        pieces = call_app(app, Call(path, b"{}"), Context(), asyncio.Queue(), lambda: pause_seconds)
        return [piece async for piece in pieces]

    return asyncio.run(asyncio.wait_for(collect(), 10))


def test_a_pause_gathers_events_but_delays_neither_the_first_nor_the_end():
    async def app(scope, receive, send):
        await start_stream(send, b"1")
        for body in (b"2", b"3"):
            await asyncio.sleep(0.01)
            await send({"type": "http.response.body", "body": body, "more_body": True})

    assert pieces_of(app, pause_seconds=60) == [STREAM, b"1", b"23"]


@pytest.mark.parametrize(
    ("path", "name", "error", "status"),
    [
        (COMPLETIONS, b"", CHAT_ERROR, 400),
        (RESPONSES, b"", CHAT_ERROR, 400),
        (MESSAGES, b"event: error\n", ANTHROPIC_ERROR, 404),
    ],
)
def test_a_stream_that_opens_with_an_error_becomes_a_reply_with_that_status(path, name, error, status):
    async def app(scope, receive, send):
        await start_stream(send, name + encode_event(error))
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    head, body = pieces_of(app, path=path)
    assert head == Head(status, {"content-type": "application/json"})
    assert json.loads(body) == error


def test_an_error_on_an_anthropic_route_gets_anthropics_shape_and_keeps_its_status_and_headers():
    head, body = pieces_of(JSONResponse(CHAT_ERROR, 404, {"x-mine": "1"}), path=MESSAGES)
    assert head == Head(404, {"content-type": "application/json", "x-mine": "1"})
    assert json.loads(body) == ANTHROPIC_ERROR


def test_a_middlewares_own_refusal_is_passed_on_as_it_is():
    head, body = pieces_of(PlainTextResponse("Not today", 403), path=MESSAGES)
    assert (head.status, body) == (403, b"Not today")


def test_an_error_in_the_middle_of_a_response_becomes_its_next_event():
    async def app(scope, receive, send):
        await start_stream(send, b"event: a\n" + encode_event({"type": "a", "sequence_number": 7}))
        await send({"type": "http.response.body", "body": encode_event(CHAT_ERROR)})

    _, *body = pieces_of(app, path=RESPONSES)
    error = read_named_events(b"".join(body))[-1]
    assert (error["type"], error["sequence_number"], error["message"]) == ("error", 8, "No.")


def test_an_app_that_fails_before_its_reply_ends_raises():
    async def app(scope, receive, send):
        await start_stream(send, b"1")
        raise RuntimeError("midway")

    with pytest.raises(RuntimeError, match="midway"):
        pieces_of(app)
