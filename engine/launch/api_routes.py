"""vLLM's routes for the Responses API and for Anthropic's, made to fail as its route for chats does.

vLLM's own differ in two ways. Anthropic's two catch every exception, so a request that the chat route refuses
gets a 500 there. A Responses stream begins before the engine has been asked, and any error breaks it off.

These routes call the same handlers. They write errors in the shape of OpenAI's chats, and the replica gives
each its route's own.

Relies on the first route that matches a path getting its requests, and on the first events of a Responses
stream being those of `_OPENING_EVENTS`. `tests/engines/test_requests.py` fails if either changes.
"""

import logging
from collections.abc import AsyncGenerator, AsyncIterable
from contextlib import suppress

from fastapi import FastAPI
from pydantic import BaseModel, ValidationError
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from vllm.entrypoints.anthropic.protocol import AnthropicCountTokensRequest, AnthropicMessagesRequest
from vllm.entrypoints.anthropic.serving import AnthropicServingMessages
from vllm.entrypoints.openai.responses.api_router import create_responses
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response
from vllm.entrypoints.serve.utils.api_utils import with_cancellation

_OPENING_EVENTS = ("event: response.created\n", "event: response.in_progress\n")
_EVENT_STREAM = "text/event-stream"

logger = logging.getLogger(__name__)


def replace_routes(app: FastAPI) -> None:
    """Put this module's routes before those of vLLM's app."""
    vllms_routes = list(app.router.routes)
    app.router.routes.clear()
    app.add_api_route("/v1/responses", _create_response, methods=["POST"])
    app.add_api_route("/v1/messages", _create_message, methods=["POST"])
    app.add_api_route("/v1/messages/count_tokens", _count_tokens, methods=["POST"])
    app.router.routes.extend(vllms_routes)


@with_cancellation
async def _create_message(request: AnthropicMessagesRequest, raw_request: Request) -> Response:
    handler: AnthropicServingMessages = raw_request.app.state.anthropic_serving_messages
    reply = await handler.create_messages(request, raw_request)
    if isinstance(reply, BaseModel):
        return _whole(reply)
    return StreamingResponse(reply, media_type=_EVENT_STREAM)


@with_cancellation
async def _count_tokens(request: AnthropicCountTokensRequest, raw_request: Request) -> Response:
    handler: AnthropicServingMessages = raw_request.app.state.anthropic_serving_messages
    return _whole(await handler.count_tokens(request, raw_request))


def _whole(reply: BaseModel) -> Response:
    status = reply.error.code if isinstance(reply, ErrorResponse) else 200
    return JSONResponse(reply.model_dump(exclude_none=True), status)


async def _create_response(raw_request: Request) -> Response:
    # The screen has validated it. Doing that again would hold the event loop for 0.2 ms an item.
    request: ResponsesRequest = raw_request.state.validated
    reply: Response = await create_responses(request=request, raw_request=raw_request)
    if not isinstance(reply, StreamingResponse):
        return reply
    events = _telling_of_errors(reply.body_iterator)
    return StreamingResponse(events, media_type=_EVENT_STREAM, background=reply.background)


async def _telling_of_errors(events: AsyncIterable[str | bytes | memoryview]) -> AsyncGenerator[str]:
    """Yield the events of a Responses stream, and then an error event if they raise.

    Its opening events are held until the engine has answered. An earlier error is then the stream's first
    event, and a target that is lost by then has sent nothing.
    """
    held = ""
    try:
        async for event in events:
            assert isinstance(event, str)
            held += event
            if not event.startswith(_OPENING_EVENTS):
                yield held
                held = ""
    except Exception as error:
        reply = _error_reply(error)
        if reply.error.code >= 500:
            logger.exception("A stream of the Responses API failed")
        yield f"data: {reply.model_dump_json()}\n\n"


def _error_reply(error: Exception) -> ErrorResponse:
    """Return the error that has ended a Responses stream.

    vLLM tries to read an error of the engine as an event of that API, and raises because it is none.
    """
    if isinstance(error, ValidationError):
        with suppress(ValidationError):
            return ErrorResponse.model_validate(error.errors()[0]["input"])
    return create_error_response(error)
