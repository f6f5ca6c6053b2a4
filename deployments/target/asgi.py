"""Call an ASGI app in this process, and stream its reply."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextvars import Context
from typing import Any

import msgspec
from starlette.types import ASGIApp, Message

from foredraft.cluster.config import Limits
from foredraft.deployments.messages import MODELS, Call, Head, Prefilled

Piece = Head | Prefilled | bytes
_GPU_MESSAGES, _CPU_MESSAGES = 600, 8  # a second
_LONGEST_PAUSE = 0.5


def pause_for(streams: float, limits: Limits, on_cpu: bool) -> float:
    """How long a stream gathers events between messages, each of which costs Ray a millisecond or two.

    Many streams would swamp the gateway, and on a CPU even one takes its time from the model.
    """
    if on_cpu and not limits.stream_messages_per_second:
        return min(streams / _CPU_MESSAGES, _LONGEST_PAUSE)
    return min((streams - 1) / (limits.stream_messages_per_second or _GPU_MESSAGES), _LONGEST_PAUSE)


def _scope(call: Call) -> dict[str, Any]:
    headers = {**call.headers, "content-type": "application/json", "content-length": str(len(call.body))}
    return {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.3"},
        "http_version": "1.1",
        "method": "GET" if call.path == MODELS else "POST",
        "scheme": "http",
        "path": call.path,
        "root_path": "",
        "query_string": b"",
        "headers": [
            (name.encode("latin-1"), value.encode("latin-1", "replace")) for name, value in headers.items()
        ],
    }


def _opening(head: Head, body: bytes) -> tuple[Head, bytes]:
    """vLLM checks much of a request only once its stream has begun. Give such an error its own status."""
    if head.is_event_stream and body.startswith(b'data: {"error"'):
        body = body.partition(b"\n\n")[0].removeprefix(b"data: ")
        head = Head(msgspec.json.decode(body)["error"]["code"], {"content-type": "application/json"})
    return head, body


async def call_app(
    app: ASGIApp,
    call: Call,
    context: Context,
    parts: "asyncio.Queue[Piece | None]",
    pause: Callable[[], float],
) -> AsyncGenerator[Piece]:
    """Run the app in `context`. Closing the generator tells the app that its client has left.

    The reply passes through `parts`, to which the caller may add its own. Its first bytes and its end never
    wait for the `pause`.
    """
    requests = [{"type": "http.request", "body": call.body, "more_body": False}]
    left = asyncio.Event()
    held: list[Head] = []
    answered = False

    async def receive() -> Message:
        if requests:
            return requests.pop()
        await left.wait()
        return {"type": "http.disconnect"}

    async def send(message: Message) -> None:
        nonlocal answered
        if message["type"] == "http.response.start":
            headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in message["headers"]}
            held.append(Head(message["status"], headers))
        elif not answered:
            answered, body = not message.get("more_body"), message.get("body", b"")
            if held:
                head, body = _opening(given := held.pop(), body)
                answered |= head is not given
                parts.put_nowait(head)
            parts.put_nowait(body)

    async def run() -> None:
        try:
            await app(_scope(call), receive, send)
        except Exception:
            if not (answered or left.is_set()):  # Starlette raises again after sending its error reply
                raise
        finally:
            parts.put_nowait(None)

    task = asyncio.create_task(run(), context=context)
    try:
        waiting: list[Piece | None] = []
        while None not in waiting:
            # Each item costs a message between processes, so send all the bytes that are waiting as one.
            waiting = [await parts.get(), *(parts.get_nowait() for _ in range(parts.qsize()))]
            for part in waiting:
                if part is not None and not isinstance(part, bytes):
                    yield part
            if body := b"".join(piece for piece in waiting if isinstance(piece, bytes)):
                yield body
                if seconds := pause():
                    await asyncio.wait([task], timeout=seconds)
        await task
    finally:
        left.set()
