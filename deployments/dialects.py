"""How each API writes an error, and how its streams end.

| Dialect | A stream ends with | Its error event |
| --- | --- | --- |
| OpenAI | `data: [DONE]` | `data: {"error": ...}`, and then `[DONE]` |
| Responses | `event: response.completed` or `response.incomplete` | `event: error` |
| Anthropic | `event: message_stop` | `event: error` |
"""

from dataclasses import dataclass

import msgspec

from foredraft.deployments.events import DONE_EVENT, EventReader, encode_event
from foredraft.deployments.routes import Dialect

_NAMED_ERROR = b"event: error\n"
_UNNAMED_ERROR = b'data: {"error"'
# How the last event of a whole stream begins.
_LAST_EVENTS = {
    Dialect.OPENAI: (DONE_EVENT,),
    Dialect.RESPONSES: (b"event: response.completed\n", b"event: response.incomplete\n", _NAMED_ERROR),
    Dialect.ANTHROPIC: (b"event: message_stop\n", _NAMED_ERROR),
}
_EVENT_END = b"\n\n"

_ANTHROPIC_KINDS = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_ANTHROPIC_STATUSES = {kind: status for status, kind in _ANTHROPIC_KINDS.items()}


@dataclass(frozen=True, slots=True)
class ApiError:
    """An error that a target has written, in any dialect."""

    status: int
    message: str
    param: str | None  # the request's field that is at fault
    json: bytes  # as it was written


class _Details(msgspec.Struct):
    message: str
    type: str = ""
    param: str | None = None
    code: int | None = None  # OpenAI's shape has the status here, and Anthropic's has only `type`


class _ErrorBody(msgspec.Struct):
    error: _Details


class _Numbered(msgspec.Struct):
    sequence_number: int = -1


def error_body(dialect: Dialect, status: int, message: str, param: str | None = None) -> dict[str, object]:
    """Return the JSON of an error reply. Anthropic's shape has no place for `param`."""
    if dialect is Dialect.ANTHROPIC:
        general_status = 400 if status < 500 else 500
        kind = _ANTHROPIC_KINDS.get(status, _ANTHROPIC_KINDS[general_status])
        return {"type": "error", "error": {"type": kind, "message": message}}
    return {"error": {"message": message, "type": _openai_kind(status), "param": param, "code": status}}


def error_events(dialect: Dialect, status: int, message: str, param: str | None, sent_last: bytes) -> bytes:
    """Return the events that end a stream in an error. `sent_last` is the latest piece of that stream."""
    body = error_body(dialect, status, message, param)
    if dialect is Dialect.OPENAI:
        return encode_event(body) + DONE_EVENT
    if dialect is Dialect.RESPONSES:
        # These are the fields of the API's event. OpenAI's SDK raises only if `error` is there too.
        body |= {
            "type": "error",
            "code": _openai_kind(status),
            "message": message,
            "param": param,
            "sequence_number": _last_sequence_number(sent_last) + 1,
        }
    return _NAMED_ERROR + encode_event(body)


def read_error(body: bytes) -> ApiError | None:
    """Return the error that a JSON body holds in any dialect, or None if it holds none."""
    try:
        details = msgspec.json.decode(body, type=_ErrorBody).error
    except msgspec.DecodeError:
        return None
    status = details.code or _ANTHROPIC_STATUSES.get(details.type, 500)
    return ApiError(status, details.message, details.param, body)


def leading_error(piece: bytes) -> ApiError | None:
    """Return the error with whose event a piece of a stream begins, or None if it begins otherwise."""
    if not piece.startswith((_UNNAMED_ERROR, _NAMED_ERROR)):
        return None
    events = EventReader().feed(piece)
    return read_error(events[0].encode()) if events else None


def ends_stream(dialect: Dialect, piece: bytes) -> bool:
    """Return whether a piece of a stream, which holds whole events, is the last of a whole stream."""
    if not piece.endswith(_EVENT_END):
        return False
    _, _, last_event = piece.removesuffix(_EVENT_END).rpartition(_EVENT_END)
    return (last_event + _EVENT_END).startswith(_LAST_EVENTS[dialect])


def _openai_kind(status: int) -> str:
    if status == 429:
        return "rate_limit_error"
    return "invalid_request_error" if status < 500 else "server_error"


def _last_sequence_number(piece: bytes) -> int:
    """Return the number of the last event in a piece of a Responses stream, or -1 if it has no event."""
    events = EventReader().feed(piece)
    if not events:
        return -1
    return msgspec.json.decode(events[-1], type=_Numbered).sequence_number
