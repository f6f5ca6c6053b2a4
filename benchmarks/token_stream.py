"""A stand-in for a GPU's engine, which a target loads as vLLM's `middleware`. It needs no Foredraft.

It answers every chat with one token a round, which is the most events that an engine could make of them.
All streams get theirs at the same moment, as from one batch. A token's text is the time at which it was made.
"""

import asyncio
import json
import time

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

_EVENT = (
    b'data: {"id":"chatcmpl-0000000000000000","object":"chat.completion.chunk","created":0,'
    b'"model":"stand-in","choices":[{"index":0,"delta":{"content":"@%.4f"},"logprobs":null,'
    b'"finish_reason":null}]}\n\n'
)


class TokenStream:
    """ASGI middleware. A chat request gives its `round_seconds`, and its `max_tokens`."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] != "/v1/chat/completions":
            await self._app(scope, receive, send)
            return
        request = json.loads(await Request(scope, receive).body())
        round_seconds = request["round_seconds"]
        headers = [(b"content-type", b"text/event-stream")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        first_round = time.monotonic() // round_seconds + 1
        for index in range(request["max_tokens"]):
            due = (first_round + index) * round_seconds
            await asyncio.sleep(due - time.monotonic())
            await send({"type": "http.response.body", "body": _EVENT % due, "more_body": True})
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})
