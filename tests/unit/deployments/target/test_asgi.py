"""Calling an ASGI app in this process. Small apps stand in for vLLM's."""

import asyncio
from contextvars import Context

import pytest

from foredraft.deployments.messages import Call, Head
from foredraft.deployments.routes import COMPLETIONS
from foredraft.deployments.target.asgi import call_app

STREAM = Head(200, {"content-type": "text/event-stream"})


async def start_stream(send, first_body):
    headers = [(b"content-type", b"text/event-stream")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": first_body, "more_body": True})


def pieces_of(app, pause_seconds=0):
    async def collect():
        pieces = call_app(app, Call(COMPLETIONS, b"{}"), Context(), asyncio.Queue(), lambda: pause_seconds)
        return [piece async for piece in pieces]

    return asyncio.run(asyncio.wait_for(collect(), 10))


def test_a_pause_gathers_events_but_delays_neither_the_first_nor_the_end():
    async def app(scope, receive, send):
        await start_stream(send, b"1")
        for body in (b"2", b"3"):
            await asyncio.sleep(0.01)
            await send({"type": "http.response.body", "body": body, "more_body": True})

    assert pieces_of(app, pause_seconds=60) == [STREAM, b"1", b"23"]


def test_a_stream_that_opens_with_an_error_becomes_a_reply_with_that_status():
    async def app(scope, receive, send):
        await start_stream(send, b'data: {"error": {"code": 400}}\n\n')
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    assert pieces_of(app) == [Head(400, {"content-type": "application/json"}), b'{"error": {"code": 400}}']


def test_an_app_that_fails_before_its_reply_ends_raises():
    async def app(scope, receive, send):
        await start_stream(send, b"1")
        raise RuntimeError("midway")

    with pytest.raises(RuntimeError, match="midway"):
        pieces_of(app)
