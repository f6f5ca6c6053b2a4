"""Translate between the Python client and the OpenAI API, which is what the gateway relays.

`make_call` turns a method's arguments into a request, and `Reply` turns the answer into results or errors.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec
from opentelemetry.propagate import inject

from foredraft.deployments.events import DONE_DATA, EventReader
from foredraft.deployments.messages import Call, Head
from foredraft.errors import ForedraftError, OverloadedError, RequestError, UnavailableError
from foredraft.results import Acceptance, Chunk, Generation

Messages = Sequence[Mapping[str, object]]
Prompt = str | Sequence[int]


def make_call(
    path: str, content: Mapping[str, object], options: Mapping[str, object], stream: bool = False
) -> Call:
    """Return the request for `content`, which holds the prompt or the messages, with the caller's options.

    Raises `RequestError` for what the client could not send, or could not return.
    """
    if options.get("n", 1) != 1 or not _is_one_prompt(content.get("prompt", "")):
        raise RequestError(
            "the client returns one sequence a call: pass one text or list of token ids, and n=1"
        )
    if "stream" in options:
        raise RequestError("`stream` is not an option: call the stream() method")

    # Without a `max_tokens` of None, a completion would stop at OpenAI's default of 16 tokens.
    fields = {"max_tokens": None, **options, **content, "return_token_ids": True, "stream": stream}
    if stream:
        fields["stream_options"] = {"include_usage": True}
    try:
        body = json.dumps(fields, allow_nan=False).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"the request cannot be written as JSON: {error}") from None

    headers: dict[str, str] = {}
    inject(headers)  # continue the caller's own trace, if it has one
    return Call(path, body, headers)


def _is_one_prompt(prompt: object) -> bool:
    if isinstance(prompt, str):
        return True
    return isinstance(prompt, Sequence) and all(isinstance(token, int) for token in prompt)


class _Message(msgspec.Struct):
    content: str | None = None


class _Choice(msgspec.Struct):
    text: str | None = None  # of a completion
    message: _Message | None = None  # of a whole chat reply
    delta: _Message | None = None  # of a streamed chat reply
    token_ids: list[int] | None = None
    finish_reason: str | None = None

    def content(self) -> str:
        message = self.message or self.delta or _Message()
        return self.text or message.content or ""


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int


class _WholeReply(msgspec.Struct):
    choices: list[_Choice]
    usage: _Usage


class _Event(msgspec.Struct):
    choices: list[_Choice]  # empty in the usage event, which is the last


class Reply:
    """The reader of one reply. Feed it the parts in order, and then call `generation` or `end_stream`."""

    def __init__(self) -> None:
        self._head = Head(0, {})
        self._body = b""  # of a reply that is no stream
        self._reader = EventReader()
        self._last_chunk: Chunk | None = None  # held back, since its acceptance comes in the next event
        self._is_complete = False

    @property
    def _trace_id(self) -> str:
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
            self._parse(self._body)
        if not self._is_complete:
            raise UnavailableError("the stream ended before the reply did", 503, self._trace_id)

    def generation(self) -> Generation:
        """Return the whole of a reply that is no stream, or raise its error."""
        raw = self._parse(self._body)
        reply = msgspec.convert(raw, _WholeReply)
        (choice,) = reply.choices
        return Generation(
            text=choice.content(),
            token_ids=choice.token_ids or [],
            finish_reason=choice.finish_reason or "",
            prompt_tokens=reply.usage.prompt_tokens,
            completion_tokens=reply.usage.completion_tokens,
            acceptance=Acceptance.from_reply(raw),
            trace_id=self._trace_id,
            raw=raw,
        )

    def _chunks(self, events: list[str]) -> Iterator[Chunk]:
        for data in events:
            if data == DONE_DATA:
                continue
            raw = self._parse(data)
            choices = msgspec.convert(raw, _Event).choices
            for choice in choices:
                chunk = Chunk(
                    text=choice.content(),
                    token_ids=choice.token_ids or [],
                    trace_id=self._trace_id,
                    finish_reason=choice.finish_reason,
                    raw=raw,
                )
                if chunk.finish_reason:
                    self._last_chunk = chunk
                elif chunk.text or chunk.token_ids:
                    yield chunk
            if not choices and self._last_chunk is not None:
                self._is_complete = True
                yield replace(self._last_chunk, acceptance=Acceptance.from_reply(raw))

    def _parse(self, data: bytes | str) -> dict[str, Any]:
        """Return the JSON of a reply or an event, or raise the error that it holds."""
        raw: dict[str, Any] = json.loads(data)
        error = raw.get("error")
        if error:
            raise self._error(error["message"], error.get("code"))
        return raw

    def _error(self, message: str, code: object) -> ForedraftError:
        # A stream's head says 200 whatever follows, so the error's own code comes first.
        status = code if isinstance(code, int) else self._head.status
        if status == 429:
            retry_after = float(self._head.headers.get("retry-after", 1))
            return OverloadedError(message, self._trace_id, retry_after)
        if 400 <= status < 500:
            return RequestError(message, status, self._trace_id)
        return UnavailableError(message, status, self._trace_id)
