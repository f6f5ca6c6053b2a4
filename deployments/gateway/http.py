"""The gateway's HTTP side: the routes, the key and the size limit."""

import importlib.metadata
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from typing import Protocol

import msgspec
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from foredraft.cluster.config import Config
from foredraft.deployments.dialects import error_body
from foredraft.deployments.gateway.access import CrossOrigin, has_key
from foredraft.deployments.gateway.pacing import Entry, entry_of
from foredraft.deployments.messages import Call, Head, RefusalError, too_large
from foredraft.deployments.routes import RESPONSES, ROUTES, TRACES, dialect_of
from foredraft.telemetry.analysis.search import Search

_ID_HEADER = "x-request-id"  # Serve adds it to every reply
_LIST_HEADERS = ("baggage", "tracestate")
_NO_STORE = (
    "Responses are not stored, since the next request may reach another replica. "
    "Keep the response that you were sent, and pass the earlier turns in `input`."
)

Endpoint = Callable[[Request], Awaitable[Response]]


class Backend(Protocol):
    """What the routes need of the gateway."""

    api_key_digest: bytes | None

    @property
    def configs(self) -> Sequence[Config]: ...
    @property
    def most_body_bytes(self) -> float: ...
    def relay(self, call: Call, entry: Entry) -> AsyncGenerator[Head | bytes]: ...
    def refuse(
        self, call: Call, request: Mapping[str, object], refusal: RefusalError
    ) -> list[Head | bytes]: ...
    def search_traces(self, search: Search) -> AsyncGenerator[bytes]: ...
    async def require_a_ready_model(self) -> None: ...
    async def status(self) -> Mapping[str, object]: ...
    async def metrics(self) -> str: ...


def build_http_app(backend: Backend) -> Starlette:
    """Return the ASGI app. Only these routes exist, so vLLM's administrative ones cannot be reached."""
    versions = {
        "version": importlib.metadata.version("vllm"),
        "foredraft": importlib.metadata.version("foredraft"),
    }

    def guarded(endpoint: Endpoint) -> Endpoint:
        async def check_key(request: Request) -> Response:
            if backend.api_key_digest and not has_key(request.headers, backend.api_key_digest):
                raise HTTPException(401, "The API key is missing or wrong.", {"www-authenticate": "Bearer"})
            return await endpoint(request)

        return check_key

    async def forward(path: str, request: Request) -> Response:
        headers = _joined_headers(request)
        if ROUTES[path].http_method == "GET":
            body = msgspec.json.encode({"model": request.query_params.get("model")})
        else:
            try:
                body = await _read_body(request, backend.most_body_bytes)
            except RefusalError as refusal:
                return await _respond(_each(backend.refuse(Call(path, headers=headers), {}, refusal)))
        entry = entry_of(request.scope.get("server"))
        return await _respond(backend.relay(Call(path, body, headers), entry))

    async def stored_response(request: Request) -> Response:
        raise RefusalError(400, _NO_STORE)

    async def health(request: Request) -> Response:
        await backend.require_a_ready_model()
        return JSONResponse({"status": "ok"})

    async def version(request: Request) -> Response:
        return JSONResponse(versions)

    async def metrics(request: Request) -> Response:
        return Response(await backend.metrics(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def status(request: Request) -> Response:
        return JSONResponse(await backend.status())

    async def traces(request: Request) -> Response:
        body = await _read_body(request, backend.most_body_bytes)
        try:
            search = msgspec.json.decode(body or b"{}", type=Search)
        except (ValueError, RecursionError) as error:
            raise RefusalError(400, f"The body is no search of traces: {error}") from None
        return StreamingResponse(backend.search_traces(search), media_type="application/x-ndjson")

    routes = [
        Route(path, guarded(partial(forward, path)), methods=[route.http_method])
        for path, route in ROUTES.items()
    ]
    routes += [
        Route(RESPONSES + "/{rest:path}", guarded(stored_response), methods=["GET", "POST", "DELETE"]),
        Route("/health", health),
        Route("/ping", health, methods=["GET", "POST"]),
        Route("/version", guarded(version)),
        Route("/metrics", guarded(metrics)),
        Route("/foredraft/status", guarded(status)),
        Route(TRACES, guarded(traces), methods=["POST"]),
    ]
    return Starlette(
        routes=routes,
        middleware=[Middleware(CrossOrigin, lambda: backend.configs)],
        exception_handlers=dict.fromkeys([HTTPException, RefusalError, Exception], _answer_error),
    )


def _joined_headers(request: Request) -> dict[str, str]:
    """Return a request's headers. Those of its trace may each come in several lines, which are one list."""
    headers = dict(request.headers)
    for name in _LIST_HEADERS:
        if name in headers:
            headers[name] = ",".join(request.headers.getlist(name))
    return headers


async def _each(parts: Sequence[Head | bytes]) -> AsyncGenerator[Head | bytes]:
    for part in parts:
        yield part


async def _read_body(request: Request, most_bytes: float) -> bytes:
    """Return the request's body, refusing it as soon as it passes the limit."""
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > most_bytes:
            raise too_large(most_bytes)
    return bytes(body)


async def _respond(parts: AsyncGenerator[Head | bytes]) -> Response:
    """Turn the parts of a reply into an HTTP response, which streams if the reply does."""
    head = await anext(parts)
    assert isinstance(head, Head)
    headers = {name: value for name, value in head.headers.items() if name.lower() != _ID_HEADER}

    async def body() -> AsyncIterator[bytes]:
        async with aclosing(parts):
            async for part in parts:
                if isinstance(part, bytes):
                    yield part

    if head.is_event_stream:
        return StreamingResponse(body(), head.status, headers)
    pieces = [piece async for piece in body()]
    return Response(b"".join(pieces), head.status, headers)


async def _answer_error(request: Request, error: Exception) -> Response:
    """Answer an exception in the route's dialect. Starlette raises an unexpected one again, for the log."""
    path = request.scope["path"].removeprefix(request.scope.get("root_path", ""))
    dialect = dialect_of(path)
    if isinstance(error, RefusalError):
        return JSONResponse(
            error_body(dialect, error.status, str(error), error.param), error.status, error.headers
        )
    if isinstance(error, HTTPException):
        return JSONResponse(
            error_body(dialect, error.status_code, error.detail), error.status_code, error.headers
        )
    return JSONResponse(error_body(dialect, 500, f"The gateway failed with {type(error).__name__}."), 500)
