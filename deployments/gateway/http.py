"""The gateway's HTTP side: the routes, the API key and the size limit."""

import hashlib
import hmac
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import aclosing
from typing import Protocol

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from foredraft.deployments.messages import Call, Head, error_body, too_large
from foredraft.deployments.routes import CHAT, COMPLETIONS, MODELS

API_KEY_VARIABLE = "FOREDRAFT_API_KEY"
_FORWARDED_HEADERS = ("traceparent", "tracestate", "x-request-id")

Endpoint = Callable[[Request], Awaitable[Response]]


class Backend(Protocol):
    """What the routes need of the gateway."""

    @property
    def most_body_bytes(self) -> float: ...
    def relay(self, call: Call) -> AsyncGenerator[Head | bytes]: ...
    async def status(self) -> Mapping[str, object]: ...
    async def can_serve(self) -> bool: ...


def key_digest(key: str) -> bytes:
    """Return the digest of an API key. Only the digest is passed around the cluster."""
    return hashlib.sha256(key.strip().encode()).digest()


def build_http_app(backend: Backend, api_key_digest: bytes | None) -> Starlette:
    """Return the ASGI app. Only these routes exist, so vLLM's administrative ones cannot be reached."""

    def guarded(endpoint: Endpoint) -> Endpoint:
        async def check_key(request: Request) -> Response:
            if api_key_digest and not _has_key(request, api_key_digest):
                raise HTTPException(401, "The API key is missing or wrong.", {"www-authenticate": "Bearer"})
            return await endpoint(request)

        return check_key

    async def require_a_target() -> None:
        if not await backend.can_serve():
            raise HTTPException(503, "No target can serve yet.", {"retry-after": "5"})

    async def forward(path: str, request: Request) -> Response:
        headers = {name: request.headers[name] for name in _FORWARDED_HEADERS if name in request.headers}
        body = await _read_body(request, backend.most_body_bytes)
        return await _respond(backend.relay(Call(path, body, headers)))

    async def chat(request: Request) -> Response:
        return await forward(CHAT, request)

    async def completions(request: Request) -> Response:
        return await forward(COMPLETIONS, request)

    async def models(request: Request) -> Response:
        await require_a_target()
        return await forward(MODELS, request)

    async def health(request: Request) -> Response:
        await require_a_target()
        return JSONResponse({"status": "ok"})

    async def status(request: Request) -> Response:
        return JSONResponse(await backend.status())

    routes = [
        Route(CHAT, guarded(chat), methods=["POST"]),
        Route(COMPLETIONS, guarded(completions), methods=["POST"]),
        Route(MODELS, guarded(models)),
        Route("/health", health),
        Route("/foredraft/status", guarded(status)),
    ]
    handlers = {HTTPException: _openai_error, Exception: _unexpected_error}
    return Starlette(routes=routes, exception_handlers=handlers)


def _has_key(request: Request, api_key_digest: bytes) -> bool:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(key_digest(token), api_key_digest)


async def _read_body(request: Request, most_bytes: float) -> bytes:
    """Return the request's body, refusing it as soon as it passes the limit."""
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > most_bytes:
            raise HTTPException(413, str(too_large(most_bytes)))
    return bytes(body)


async def _respond(parts: AsyncGenerator[Head | bytes]) -> Response:
    """Turn the parts of a reply into an HTTP response, which streams if the reply does."""
    head = await anext(parts)
    assert isinstance(head, Head)

    async def body() -> AsyncIterator[bytes]:
        async with aclosing(parts):
            async for part in parts:
                if isinstance(part, bytes):
                    yield part

    if head.is_event_stream:
        return StreamingResponse(body(), head.status, head.headers)
    pieces = [piece async for piece in body()]
    return Response(b"".join(pieces), head.status, head.headers)


async def _openai_error(request: Request, error: Exception) -> Response:
    """Answer an `HTTPException`, ours or Starlette's own, in OpenAI's error shape."""
    assert isinstance(error, HTTPException)
    return JSONResponse(error_body(error.status_code, error.detail), error.status_code, error.headers)


async def _unexpected_error(request: Request, error: Exception) -> Response:
    """Answer any other exception in the same shape. Starlette then raises it again, and Serve logs it."""
    return JSONResponse(error_body(500, f"The gateway failed with {type(error).__name__}."), 500)
