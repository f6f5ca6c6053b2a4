"""Carry one request to its end: the whole reply or a clear error, whatever becomes of its target.

A request whose target is lost is sent again. If the client has seen nothing yet, the new reply simply takes
the place of the old. If a stream has begun, `continuation.py` joins the new stream to it.
"""

import logging
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from dataclasses import replace

import msgspec

from foredraft.deployments.events import DONE_EVENT, encode_event
from foredraft.deployments.gateway.continuation import DivergedError, Transcript, can_continue
from foredraft.deployments.gateway.losses import MOST_ATTEMPTS
from foredraft.deployments.messages import Body, Call, Head, Part, RefusalError, error_body

# Sends a call to some target and yields its reply. It raises if that target is lost.
Send = Callable[[Call], AsyncGenerator[Part]]

_TOO_MANY_LOSSES = "Its target failed several times before it finished the reply."
_DIVERGED = "The target failed, and the next one could not continue the same text."
_CANNOT_CONTINUE = "The target failed, and only a stream of one plain text can continue elsewhere."

logger = logging.getLogger("ray.serve")


async def deliver(
    call: Call, request: Mapping[str, object], send: Send, trace_id: str
) -> AsyncGenerator[Head | bytes]:
    """Yield the reply to a call: one `Head`, then the body. `request` holds the call's JSON fields."""
    reply = _ClientReply(can_continue(request), trace_id)
    failure = RefusalError(503, _TOO_MANY_LOSSES)
    for losses in range(MOST_ATTEMPTS):
        attempt = replace(call, resume=tuple(reply.transcript.tokens), attempt=losses)
        try:
            async with aclosing(reply.forward(send(attempt))) as parts:
                async for part in parts:
                    yield part
            return
        except RefusalError as refusal:
            failure = refusal
            break
        except DivergedError:
            failure = RefusalError(503, _DIVERGED)
            break
        except Exception as error:
            logger.warning("Trace %s lost its target: %s", trace_id, type(error).__name__)

        if reply.transcript.finished:
            yield reply.transcript.ending(request)
            return
        if reply.has_begun:
            if not reply.can_continue:
                failure = RefusalError(503, _CANNOT_CONTINUE)
                break
            reply.transcript.restart()

    for part in reply.error_parts(failure):
        yield part


class _ClientReply:
    """The reply as the client sees it, over all the targets that are tried."""

    def __init__(self, can_continue: bool, trace_id: str) -> None:
        self.can_continue = can_continue
        self.has_begun = False  # the client has been sent the head of a stream
        self.transcript = Transcript()
        self._trace_header = {"x-trace-id": trace_id}

    async def forward(self, parts: AsyncGenerator[Part]) -> AsyncGenerator[Head | bytes]:
        """Yield what the client should get of one target's reply. Raises unless that reply is whole."""
        head = Head(0, {})
        unstreamed: list[bytes] = []
        last_sent = b""
        async with aclosing(parts):
            async for part in parts:
                if isinstance(part, Head):
                    head = Head(part.status, part.headers | self._trace_header)
                elif isinstance(part, Body) and not head.is_event_stream:
                    unstreamed.append(part.data)
                elif isinstance(part, Body):
                    last_sent = self._take_events(part)
                    # The head is held until here, so that an earlier failure gets a status of its own.
                    if not self.has_begun:
                        self.has_begun = True
                        yield head
                    if last_sent:
                        yield last_sent

        if head.is_event_stream:
            if not last_sent.endswith(DONE_EVENT):
                raise ConnectionError("the stream stopped short")
            return
        body = b"".join(unstreamed)
        if self.has_begun:  # a later target has answered a stream with a plain error
            cause = msgspec.json.decode(body)["error"]["message"]
            raise RefusalError(503, f"The target failed, and the next one refused to continue: {cause}")
        yield head
        yield body

    def error_parts(self, failure: RefusalError) -> list[Head | bytes]:
        """Return the end of a failed reply: an `error` event in a stream that has begun, else a status."""
        body = error_body(failure.status, str(failure), failure.param)
        if self.has_begun:
            return [encode_event(body) + DONE_EVENT]
        headers = {"content-type": "application/json", **failure.headers, **self._trace_header}
        return [Head(failure.status, headers), msgspec.json.encode(body)]

    def _take_events(self, piece: Body) -> bytes:
        """Note a piece of a stream, and return the bytes of it that are new to the client."""
        data = self.transcript.forward(piece.data) if self.can_continue else piece.data
        self.transcript.tokens += piece.tokens
        self.transcript.prompt_tokens = piece.prompt_tokens
        return data
