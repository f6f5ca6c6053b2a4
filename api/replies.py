"""Translate between the Python client and the OpenAI API, which is what the gateway relays.

`make_call` turns a method's arguments into a request, and `Reply` turns the answer into results or errors.
"""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, TypeVar

import msgspec
from opentelemetry.propagate import inject

from foredraft.choices import ReplyChoice
from foredraft.deployments.events import DONE_DATA, EventReader
from foredraft.deployments.messages import Call, Head
from foredraft.errors import ForedraftError, OverloadedError, RequestError, TimedOutError, UnavailableError
from foredraft.results import Acceptance, Chunk, Generation
from foredraft.telemetry.tags import BAGGAGE_HEADER, baggage_with

Messages = Sequence[Mapping[str, object]]
Prompt = str | Sequence[int]
Shape = TypeVar("Shape")

_QUOTED_CHARACTERS = 300  # of an answer that is not the gateway's
_DEFAULT_RETRY_SECONDS = 1.0
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[ -~]*")


def make_call(
    path: str, content: Mapping[str, object], options: Mapping[str, object], stream: bool = False
) -> Call:
    """Return the request for `content`, which holds the prompt or the messages, with the caller's options.

    Each option is a field of the request, but for `extra_body` and `extra_headers`, which are merged in last,
    and `tags`, which go in the `baggage` header.
    Raises `RequestError` for what the client could not send, or could not return.
    """
    given = dict(options)
    extra_body = _take_mapping(given, "extra_body")
    extra_headers = _take_mapping(given, "extra_headers")
    tags = _take_mapping(given, "tags")
    if "stream" in given or extra_body.get("stream", stream) != stream:
        raise RequestError("`stream` is not an option: call the stream() method")

    # Without a `max_tokens` of None, a completion would stop at OpenAI's default of 16 tokens.
    fields = {"max_tokens": None, **given, **content, "return_token_ids": True, "stream": stream}
    if stream:
        fields["stream_options"] = {"include_usage": True}
    fields.update(extra_body)
    if fields.get("n", 1) != 1 or not _is_one_prompt(fields.get("prompt", "")):
        raise RequestError(
            "the client returns one sequence a call: pass one text or list of token ids, and n=1"
        )
    try:
        body = json.dumps(fields, allow_nan=False).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"the request cannot be written as JSON: {error}") from None
    return Call(path, body, _headers(extra_headers, tags))


def is_header_value(value: object) -> bool:
    return isinstance(value, str) and _HEADER_VALUE.fullmatch(value) is not None


def _take_mapping(options: dict[str, object], name: str) -> Mapping[str, object]:
    value = options.pop(name, None)
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise RequestError(f"{name}: got a {type(value).__name__}; pass a dictionary")
    return value


def _headers(extra_headers: Mapping[str, object], tags: Mapping[str, object]) -> dict[str, str]:
    headers: dict[str, str] = {}
    inject(headers)  # continue the caller's own trace, if it has one
    for name, value in extra_headers.items():
        if not isinstance(name, str) or not _HEADER_NAME.fullmatch(name) or not is_header_value(value):
            raise RequestError(f"extra_headers: HTTP cannot carry {name!r}; use strings of printable ASCII")
        headers[name.lower()] = str(value).strip()
    if tags:
        try:
            headers[BAGGAGE_HEADER] = baggage_with(tags, headers.get(BAGGAGE_HEADER, ""))
        except ValueError as error:
            raise RequestError(f"tags: {error}") from None
    return headers


def _is_one_prompt(prompt: object) -> bool:
    if isinstance(prompt, str):
        return True
    return isinstance(prompt, Sequence) and all(isinstance(token, int) for token in prompt)


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int


class _WholeReply(msgspec.Struct):
    choices: Annotated[list[ReplyChoice], msgspec.Meta(min_length=1, max_length=1)]
    usage: _Usage


class _Event(msgspec.Struct):
    choices: list[ReplyChoice]  # empty in the usage event, which is the last


class _Model(msgspec.Struct):
    id: str


class _ModelList(msgspec.Struct):
    data: list[_Model]


class Reply:
    """The reader of one reply. Feed it the parts in order, and then ask for the result or `end_stream`."""

    def __init__(self) -> None:
        self._head = Head(0, {})
        self._body = bytearray()  # of a reply that is no stream
        self._reader = EventReader()
        self._last_chunk: Chunk | None = None  # held back, since its acceptance comes in the next event
        self._is_complete = False

    @property
    def trace_id(self) -> str:
        """Empty until the reply's head has come."""
        return self._head.headers.get("x-trace-id", "")

    def feed(self, part: Head | bytes) -> Iterable[Chunk]:
        """Take the next part, and return the chunks of a stream that it completes."""
        if isinstance(part, Head):
            self._head = part
            return ()
        if not self._head.is_event_stream:
            self._body += part
            return ()
        return self._chunks(self._reader.feed(part))

    def end_stream(self) -> None:
        """Raise if a stream was refused, or has ended early."""
        if not self._head.is_event_stream:
            self.json()
        if not self._is_complete:
            raise UnavailableError("the stream ended before the reply did", 503, self.trace_id)

    def json(self) -> dict[str, Any]:
        """Return the JSON of a reply that is no stream, or raise its error."""
        return self._parse(self._body.decode(errors="replace"))

    def model_ids(self) -> list[str]:
        """Return the names in a list of models, or raise its error."""
        return [model.id for model in self._convert(self.json(), _ModelList).data]

    def generation(self) -> Generation:
        """Return the whole of a reply that is no stream, or raise its error."""
        raw = self.json()
        reply = self._convert(raw, _WholeReply)
        (choice,) = reply.choices
        return Generation(
            text=choice.content(),
            token_ids=choice.token_ids or [],
            finish_reason=choice.finish_reason or "",
            prompt_tokens=reply.usage.prompt_tokens,
            completion_tokens=reply.usage.completion_tokens,
            acceptance=Acceptance.from_reply(raw),
            trace_id=self.trace_id,
            raw=raw,
            tool_calls=choice.tool_calls(),
            reasoning=choice.reasoning(),
            logprobs=choice.token_logprobs(),
        )

    def _chunks(self, events: list[str]) -> Iterator[Chunk]:
        for data in events:
            if data == DONE_DATA:
                yield from self._finish(acceptance=None)  # if `extra_body` has turned the usage event off
                continue
            raw = self._parse(data)
            choices = self._convert(raw, _Event).choices
            for choice in choices:
                chunk = self._chunk(choice, raw)
                if chunk.finish_reason:
                    self._last_chunk = chunk
                elif chunk.text or chunk.token_ids or chunk.tool_calls or chunk.reasoning or chunk.logprobs:
                    yield chunk
            if not choices:
                yield from self._finish(Acceptance.from_reply(raw))

    def _chunk(self, choice: ReplyChoice, raw: dict[str, Any]) -> Chunk:
        return Chunk(
            text=choice.content(),
            token_ids=choice.token_ids or [],
            trace_id=self.trace_id,
            finish_reason=choice.finish_reason,
            raw=raw,
            tool_calls=choice.tool_call_deltas(),
            reasoning=choice.reasoning(),
            logprobs=choice.token_logprobs(),
        )

    def _finish(self, acceptance: Acceptance | None) -> Iterator[Chunk]:
        """Yield the chunk that was held back, once."""
        if self._last_chunk is not None and not self._is_complete:
            self._is_complete = True
            yield replace(self._last_chunk, acceptance=acceptance)

    def _parse(self, text: str) -> dict[str, Any]:
        """Return the JSON of a reply or an event, or raise the error that it holds."""
        try:
            raw = json.loads(text)
        except ValueError:
            raise self._foreign_error(text) from None
        if not isinstance(raw, dict):
            raise self._foreign_error(text)
        error = raw.get("error")
        if isinstance(error, dict) and "message" in error:
            # A stream's head says 200 whatever follows, so the error's own code comes first.
            code = error.get("code")
            raise self._error(str(error["message"]), code if isinstance(code, int) else self._head.status)
        if error or self._head.status >= 300:
            raise self._foreign_error(text)
        return raw

    def _convert(self, raw: dict[str, Any], shape: type[Shape]) -> Shape:
        try:
            return msgspec.convert(raw, shape)
        except msgspec.ValidationError as error:
            raise UnavailableError(
                f"the reply is not in OpenAI's shape: {error}", 502, self.trace_id
            ) from None

    def _foreign_error(self, text: str) -> ForedraftError:
        """Return the error for an answer that the gateway did not write, such as one of Serve's proxy."""
        status = self._head.status
        quoted = " ".join(text.split())[:_QUOTED_CHARACTERS]
        answer = f"the server answered {status} {quoted!r}"
        if status == 404:
            return UnavailableError(
                f"no application is at this URL; check its route prefix: {answer}", status
            )
        if status in (408, 504):
            return TimedOutError(f"a proxy gave up waiting for the gateway: {answer}", status)
        if status >= 500:
            return UnavailableError(f"the gateway did not answer: {answer}", status)
        if status >= 400:
            return self._error(answer, status)
        if "location" in self._head.headers:
            return UnavailableError(
                f"the server redirects to {self._head.headers['location']}; use that URL", status
            )
        return UnavailableError(f"the reply is not Foredraft's: {answer}", 502)

    def _error(self, message: str, status: int) -> ForedraftError:
        trace_id = self.trace_id or None
        if status == 429:
            return OverloadedError(message, trace_id, self._retry_seconds())
        if 400 <= status < 500:
            return RequestError(message, status, trace_id)
        return UnavailableError(message, status, trace_id)

    def _retry_seconds(self) -> float:
        try:
            seconds = float(self._head.headers["retry-after"])
        except (KeyError, ValueError):  # a proxy may give a date
            return _DEFAULT_RETRY_SECONDS
        return seconds if 0 <= seconds < math.inf else _DEFAULT_RETRY_SECONDS
