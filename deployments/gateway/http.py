"""The gateway's HTTP side: the routes, the API key and the size limit."""

import hashlib
import hmac
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from typing import Any, Protocol

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from foredraft.deployments.messages import CHAT, COMPLETIONS, MODELS, Call, Head, error_body, too_large

API_KEY_VARIABLE = "FOREDRAFT_API_KEY"
_FORWARDED_HEADERS = ("traceparent", "tracestate", "x-request-id")

Endpoint = Callable[[Request], Awaitable[Response]]


class Backend(Protocol):
    def relay(self, call: Call) -> AsyncGenerator[Head | bytes]: ...
    async def status(self) -> dict[str, Any]: ...
    async def can_serve(self) -> bool: ...


def key_digest(key: str) -> bytes:
    """Only the digest of an API key is passed around the cluster."""
    return hashlib.sha256(key.strip().encode()).digest()


async def _read_body(request: Request, most_bytes: float) -> bytes:
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > most_bytes:
            raise HTTPException(413, str(too_large(most_bytes)))
    return bytes(body)


async def _respond(parts: AsyncGenerator[Head | bytes]) -> Response:
    head = await anext(parts)
    assert isinstance(head, Head)

    async def body() -> AsyncIterator[bytes]:
        async with aclosing(parts):
            async for part in parts:
                if isinstance(part, bytes):
                    yield part

    if head.is_event_stream:
        return StreamingResponse(body(), head.status, head.headers)
    return Response(b"".join([piece async for piece in body()]), head.status, head.headers)


async def _refuse(request: Request, error: Any) -> Response:
    return JSONResponse(error_body(error.status_code, error.detail), error.status_code, error.headers)


def build_http_app(backend: Backend, api_key_digest: bytes | None, most_body_bytes: float) -> Starlette:
    """Only these routes exist, so vLLM's administrative ones cannot be reached."""

    def guarded(endpoint: Endpoint) -> Endpoint:
        async def check(request: Request) -> Response:
            scheme, _, token = request.headers.get("authorization", "").partition(" ")
            if api_key_digest and not (
                scheme.lower() == "bearer" and hmac.compare_digest(key_digest(token), api_key_digest)
            ):
                raise HTTPException(401, "The API key is missing or wrong.", {"www-authenticate": "Bearer"})
            return await endpoint(request)

        return check

    def forward(path: str) -> Endpoint:
        async def endpoint(request: Request) -> Response:
            if path == MODELS:
                await health(request)
            headers = {name: request.headers[name] for name in _FORWARDED_HEADERS if name in request.headers}
            return await _respond(
                backend.relay(Call(path, await _read_body(request, most_body_bytes), headers))
            )

        return guarded(endpoint)

    async def health(request: Request) -> Response:
        if not await backend.can_serve():
            raise HTTPException(503, "No target can serve yet.", {"retry-after": "5"})
        return JSONResponse({"status": "ok"})

    async def status(request: Request) -> Response:
        return JSONResponse(await backend.status())

    routes = [
        Route(CHAT, forward(CHAT), methods=["POST"]),
        Route(COMPLETIONS, forward(COMPLETIONS), methods=["POST"]),
        Route(MODELS, forward(MODELS)),
        Route("/health", health),
        Route("/foredraft/status", guarded(status)),
    ]
    return Starlette(routes=routes, exception_handlers={HTTPException: _refuse})
