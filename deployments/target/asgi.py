"""Call an ASGI app in this process, with no socket, and stream its reply.

The app runs as a task of its own and puts its reply in a queue. `call_app` empties the queue, and yields all
the bytes that have gathered there as one piece, since each piece costs a message between processes.

The app writes nearly every error in the shape of OpenAI's chats. Here each gets its route's own dialect.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextvars import Context

import msgspec
from starlette.types import ASGIApp, Message, Scope

from foredraft.deployments.dialects import error_body, error_events, leading_error, read_error
from foredraft.deployments.messages import Call, Head, Prefilled
from foredraft.deployments.routes import Dialect, dialect_of

Piece = Head | Prefilled | bytes
PieceQueue = asyncio.Queue[Piece | None]  # None follows the last piece


async def call_app(
    app: ASGIApp, call: Call, context: Context, queue: PieceQueue, pause: Callable[[], float]
) -> AsyncGenerator[Piece]:
    """Run the app on a call in `context`, and yield its reply.

    The reply passes through `queue`, to which the caller may add pieces of its own. After each piece of the
    body, more gathers for `pause()` seconds. The first bytes and the end never wait for that. Closing the
    generator tells the app that its client has left.
    """
    exchange = _Exchange(call, queue)
    task = asyncio.create_task(exchange.run(app), context=context)
    try:
        has_ended = False
        while not has_ended:
            body: list[bytes] = []
            for piece in await _take_all(queue):
                if isinstance(piece, bytes):
                    body.append(piece)
                elif piece is None:
                    has_ended = True
                else:
                    yield piece
            data = b"".join(body)
            if data:
                yield data
                seconds = pause()
                if seconds:
                    await asyncio.wait([task], timeout=seconds)
        await task
    finally:
        exchange.disconnect()


async def _take_all(queue: PieceQueue) -> list[Piece | None]:
    """Wait for a piece, and return it with all the others that are in the queue."""
    pieces = [await queue.get()]
    for _ in range(queue.qsize()):
        pieces.append(queue.get_nowait())
    return pieces


class _Exchange:
    """The server's side of ASGI for one request."""

    def __init__(self, call: Call, queue: PieceQueue) -> None:
        self._call = call
        self._queue = queue
        self._dialect = dialect_of(call.path)
        self._is_request_read = False
        self._held_head: Head | None = None  # until the first bytes show whether the stream is an error
        self._last_body = b""
        self._is_answered = False
        self._client_left = asyncio.Event()

    async def run(self, app: ASGIApp) -> None:
        try:
            await app(_scope(self._call), self._receive, self._send)
        except Exception:
            # Starlette raises again after it has sent its error reply.
            if not self._is_answered and not self._client_left.is_set():
                raise
        finally:
            self._queue.put_nowait(None)

    def disconnect(self) -> None:
        self._client_left.set()

    async def _receive(self) -> Message:
        if not self._is_request_read:
            self._is_request_read = True
            return {"type": "http.request", "body": self._call.body, "more_body": False}
        await self._client_left.wait()
        return {"type": "http.disconnect"}

    async def _send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in message["headers"]}
            self._held_head = Head(message["status"], headers)
            return
        if self._is_answered:
            return
        self._is_answered = not message.get("more_body")
        body: bytes = message.get("body", b"")
        if not body and not self._is_answered:
            return
        if self._held_head is None:
            self._continue_reply(body)
        else:
            self._begin_reply(self._held_head, body)
            self._held_head = None
        self._last_body = body

    def _begin_reply(self, head: Head, body: bytes) -> None:
        """Queue the head and the first bytes.

        vLLM checks much of a request only once its stream has begun. A stream that opens with an error is
        therefore turned into a plain reply, which has the error's own status.
        """
        error = None
        if head.is_event_stream:
            error = leading_error(body)
        elif head.status >= 400:
            error = read_error(body)
        if error is not None:
            status = error.status if head.is_event_stream else head.status
            head = _json_head(status, head)
            body = error.json
            if self._dialect is Dialect.ANTHROPIC:
                body = msgspec.json.encode(error_body(self._dialect, status, error.message))
            self._is_answered = True
        self._queue.put_nowait(head)
        self._queue.put_nowait(body)

    def _continue_reply(self, body: bytes) -> None:
        """Queue more bytes. vLLM has no error event of the Responses API, so that of a chat stands for it."""
        error = leading_error(body) if self._dialect is Dialect.RESPONSES else None
        if error is not None:
            body = error_events(self._dialect, error.status, error.message, error.param, self._last_body)
        self._queue.put_nowait(body)


def _json_head(status: int, replaced: Head) -> Head:
    """Return the head of a JSON reply that takes another's place. It keeps what middleware has added."""
    headers = replaced.headers | {"content-type": "application/json"}
    headers.pop("content-length", None)
    return Head(status, headers)


def _scope(call: Call) -> Scope:
    """Return ASGI's description of the HTTP request that a call stands for."""
    headers = call.headers | {"content-type": "application/json", "content-length": str(len(call.body))}
    encoded = [(name.encode("latin-1"), text.encode("latin-1", "replace")) for name, text in headers.items()]
    return {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.3"},
        "http_version": "1.1",
        "method": call.http_method,
        "scheme": "http",
        "path": call.path,
        "root_path": "",
        "query_string": b"",
        "headers": encoded,
    }
