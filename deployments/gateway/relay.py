"""Carry one request to its end: the whole reply or a clear error, whatever becomes of its target.

A request whose target is lost is sent again. If the client has seen nothing yet, the new reply simply takes
the place of the old. If the stream of a chat or a completion has begun, `continuation.py` joins the new
stream to it. Any other stream that has begun ends in its dialect's error event.
"""

import logging
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from dataclasses import replace

import msgspec

from foredraft.deployments.dialects import ends_stream, error_body, error_events, read_error
from foredraft.deployments.gateway.continuation import DivergedError, Transcript, can_continue
from foredraft.deployments.gateway.losses import MOST_ATTEMPTS
from foredraft.deployments.messages import Body, Call, Head, Part, RefusalError
from foredraft.deployments.routes import Dialect, dialect_of

# Sends a call to some target and yields its reply. It raises if that target is lost.
Send = Callable[[Call], AsyncGenerator[Part]]

_TOO_MANY_LOSSES = "Its target failed several times before it finished the reply."
_DIVERGED = "The target failed, and the next one could not continue the same text."
_CANNOT_CONTINUE = (
    "The target failed, and only a stream of one plain text, from a chat completion or a completion, can "
    "continue elsewhere. Send the request again."
)
_TRACE_HEADER = "x-trace-id"
_DATA_FIELD = b"data:"  # every event has it, and no comment does

logger = logging.getLogger("ray.serve")


async def deliver(
    call: Call,
    request: Mapping[str, object],
    send: Send,
    trace_id: str,
    on_failure: Callable[[RefusalError], None] = lambda failure: None,
) -> AsyncGenerator[Head | bytes]:
    """Yield the reply to a call: one `Head`, then the body. `request` holds the call's JSON fields.

    `on_failure` is told of the error with which the gateway itself ends the reply, if it does.
    """
    dialect = dialect_of(call.path)
    reply = _ClientReply(dialect, dialect is Dialect.OPENAI and can_continue(request), trace_id)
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

        if reply.has_ended:
            return
        if reply.transcript.finished:
            yield reply.transcript.ending(request)
            return
        if reply.has_events:
            if not reply.can_continue:
                failure = RefusalError(503, _CANNOT_CONTINUE)
                break
            reply.transcript.restart()

    on_failure(failure)
    for part in reply.error_parts(failure):
        yield part


def refuse(dialect: Dialect, refusal: RefusalError, trace_id: str) -> list[Head | bytes]:
    """Return the whole reply that gives a refusal."""
    body = error_body(dialect, refusal.status, str(refusal), refusal.param)
    headers = {"content-type": "application/json", **refusal.headers, _TRACE_HEADER: trace_id}
    return [Head(refusal.status, headers), msgspec.json.encode(body)]


class _ClientReply:
    """The reply as the client sees it, over all the targets that are tried."""

    def __init__(self, dialect: Dialect, can_continue: bool, trace_id: str) -> None:
        self.can_continue = can_continue
        self.has_begun = False  # the client has been sent the head of a stream
        self.has_events = False  # and more of it than the comments that keep an idle stream alive
        self.transcript = Transcript()
        self._dialect = dialect
        self._last_sent = b""  # the latest piece of the stream
        self._trace_id = trace_id

    @property
    def has_ended(self) -> bool:
        """Whether the client has been sent the last event of a stream."""
        return ends_stream(self._dialect, self._last_sent)

    async def forward(self, parts: AsyncGenerator[Part]) -> AsyncGenerator[Head | bytes]:
        """Yield what the client should get of one target's reply. Raises unless that reply is whole."""
        head = Head(0, {})
        unstreamed: list[bytes] = []
        async with aclosing(parts):
            async for part in parts:
                if isinstance(part, Head):
                    head = Head(part.status, part.headers | {_TRACE_HEADER: self._trace_id})
                elif isinstance(part, Body) and not head.is_event_stream:
                    unstreamed.append(part.data)
                elif isinstance(part, Body):
                    data = self._take_events(part)
                    # The head is held until here, so that an earlier failure gets a status of its own.
                    if not self.has_begun:
                        self.has_begun = True
                        yield head
                    if data:
                        self._last_sent = data
                        yield data

        if head.is_event_stream:
            if not self.has_ended:
                raise ConnectionError("the stream stopped short")
            return
        body = b"".join(unstreamed)
        if self.has_begun:  # a later target has answered a stream with a plain error
            error = read_error(body)
            cause = f"status {head.status}" if error is None else error.message
            raise RefusalError(503, f"The target failed, and the next one refused to continue: {cause}")
        yield head
        yield body

    def error_parts(self, failure: RefusalError) -> list[Head | bytes]:
        """Return the end of a failed reply: an `error` event in a stream that has begun, else a status."""
        if self.has_begun:
            return [error_events(self._dialect, failure.status, str(failure), failure.param, self._last_sent)]
        return refuse(self._dialect, failure, self._trace_id)

    def _take_events(self, piece: Body) -> bytes:
        """Note a piece of a stream, and return the bytes of it that are new to the client."""
        if not self.has_events:
            self.has_events = _DATA_FIELD in piece.data
        if not self.can_continue:
            return piece.data
        data = self.transcript.forward(piece.data)
        self.transcript.tokens += piece.tokens
        self.transcript.prompt_tokens = piece.prompt_tokens
        return data
