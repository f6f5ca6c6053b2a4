"""Translate between the client's arguments and results and the OpenAI API, which the gateway relays."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from opentelemetry.propagate import inject

from foredraft.deployments.messages import Call, Head
from foredraft.errors import OverloadedError, RequestError, UnavailableError
from foredraft.results import Acceptance, Chunk, Generation

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Sequence[int]


def make_call(path: str, content: dict[str, Any], options: dict[str, Any], stream: bool = False) -> Call:
    prompt = content.get("prompt", "")
    is_ids = isinstance(prompt, Sequence) and all(isinstance(token, int) for token in prompt)
    if options.get("n", 1) != 1 or not (isinstance(prompt, str) or is_ids):
        raise RequestError(
            "the client returns one sequence a call: pass one text or list of token ids, and n=1"
        )
    if "stream" in options:
        raise RequestError("`stream` is not an option: call the stream() method")
    body = {"max_tokens": None, **options, **content, "return_token_ids": True, "stream": stream}
    if stream:
        body["stream_options"] = {"include_usage": True}
    headers: dict[str, str] = {}
    inject(headers)  # continue the caller's own trace, if it has one
    try:
        return Call(path, json.dumps(body, allow_nan=False).encode(), headers)
    except (TypeError, ValueError) as error:
        raise RequestError(f"the request cannot be written as JSON: {error}") from None


def _text(choice: dict[str, Any]) -> str:
    return choice.get("text") or (choice.get("message") or choice.get("delta") or {}).get("content") or ""


class Reply:
    """Fed the parts of one reply, in order."""

    def __init__(self) -> None:
        self._head = Head(0, {})
        self._unread = b""
        self._last: Chunk | None = None
        self._done = False

    @property
    def _trace_id(self) -> str:
        return self._head.headers.get("x-trace-id", "")

    def feed(self, part: Head | bytes) -> Iterable[Chunk]:
        if isinstance(part, Head):
            self._head = part
            return ()
        self._unread += part
        if not self._head.is_event_stream:
            return ()
        *events, self._unread = self._unread.split(b"\n\n")
        return self._chunks(event.removeprefix(b"data: ") for event in events if event.startswith(b"data: "))

    def end_stream(self) -> None:
        if not self._head.is_event_stream:
            self._parse(self._unread)
        if not self._done:
            raise UnavailableError("the stream ended before the reply did", 503, self._trace_id)

    def generation(self) -> Generation:
        reply = self._parse(self._unread)
        (choice,), usage = reply["choices"], reply["usage"]
        return Generation(
            text=_text(choice),
            token_ids=choice["token_ids"] or [],
            finish_reason=choice["finish_reason"],
            prompt_tokens=usage["prompt_tokens"],
            completion_tokens=usage["completion_tokens"],
            acceptance=Acceptance.from_reply(reply),
            trace_id=self._trace_id,
            raw=reply,
        )

    def _chunks(self, events: Iterable[bytes]) -> Iterator[Chunk]:
        for data in events:
            if data == b"[DONE]":
                continue
            event = self._parse(data)
            for choice in event["choices"]:
                chunk = Chunk(
                    _text(choice),
                    choice.get("token_ids") or [],
                    self._trace_id,
                    choice.get("finish_reason"),
                    raw=event,
                )
                if chunk.finish_reason:
                    self._last = chunk  # its acceptance comes in the next event
                elif chunk.text or chunk.token_ids:
                    yield chunk
            if not event["choices"] and self._last:
                self._done = True
                yield replace(self._last, acceptance=Acceptance.from_reply(event))

    def _parse(self, data: bytes) -> dict[str, Any]:
        reply: dict[str, Any] = json.loads(data)
        if error := reply.get("error"):
            status = error["code"] if isinstance(error.get("code"), int) else self._head.status
            if status == 429:
                raise OverloadedError(
                    error["message"], self._trace_id, float(self._head.headers.get("retry-after", 1))
                )
            raise (RequestError if 400 <= status < 500 else UnavailableError)(
                error["message"], status, self._trace_id
            )
        return reply
