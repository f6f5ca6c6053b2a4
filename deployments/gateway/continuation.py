"""Go on with a stream whose target was lost.

The next target is given the same request and the tokens so far, which it takes as its own output. So it says
the whole reply again, with penalties, stops and split characters exactly as they were. A `Transcript` notes
what the client has been sent, and cuts that from the new target's stream.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from foredraft.deployments.events import DONE_DATA, DONE_EVENT, EventReader, encode_event
from foredraft.deployments.messages import count_prompts

# A request with any of these has state that its tokens alone would not bring back.
_STATEFUL_FIELDS = ("tools", "functions", "structured_outputs", "echo", "use_beam_search", "prompt_embeds")
_LOGPROB_FIELDS = ("logprobs", "prompt_logprobs")
# Every chunk of one reply has the same values of these.
_IDENTITY_FIELDS = ("id", "object", "created", "model")
_DELTA_FIELDS = ("content", "reasoning")


class DivergedError(Exception):
    """The new target's text does not begin with what was sent."""


def can_continue(request: Mapping[str, object]) -> bool:
    """Return whether another target could go on with this request's stream: one sequence of plain text."""
    if request.get("n") not in (None, 1) or count_prompts(request.get("prompt")) > 1:
        return False
    if any(request.get(name) for name in _STATEFUL_FIELDS):
        return False
    for name in _LOGPROB_FIELDS:
        value = request.get(name)
        if value is not None and value is not False:  # 0 asks for the chosen token's logprob
            return False
    response_format = request.get("response_format") or {}
    return isinstance(response_format, dict) and response_format.get("type", "text") == "text"


class _Delta(msgspec.Struct):
    content: str | None = None
    reasoning: str | None = None


class _Choice(msgspec.Struct):
    text: str | None = None  # of a completion
    delta: _Delta | None = None  # of a chat
    token_ids: list[int] | None = None
    finish_reason: str | None = None

    def additions(self) -> dict[str, Sequence[str | int]]:
        """Return the characters or token ids that this choice adds to the reply, by the field's name."""
        added: dict[str, Sequence[str | int]] = {}
        if self.text:
            added["text"] = self.text
        if self.token_ids:
            added["token_ids"] = self.token_ids
        if self.delta is not None:
            if self.delta.content:
                added["content"] = self.delta.content
            if self.delta.reasoning:
                added["reasoning"] = self.delta.reasoning
        return added


class _Chunk(msgspec.Struct):
    """What a transcript needs of one event. An error event has no choices."""

    choices: list[_Choice] | None = None
    usage: dict[str, object] | None = None


_CHUNK = msgspec.json.Decoder(_Chunk)


class Transcript:
    """What a client has been sent of one stream."""

    def __init__(self) -> None:
        self.tokens: list[int] = []  # generated, which may be more than have been sent as text
        self.prompt_tokens = 0
        self.finished = False  # the finish reason has been sent
        self._sent_usage = False
        self._sent_done = False
        self._identity: dict[str, object] = {}
        self._sent: dict[str, list[str | int]] = {}  # characters or token ids, by the field's name
        self._reader = EventReader()
        self._is_restarted = False
        self._repeated: dict[str, int] = {}  # how much of each field the present target has said again

    def restart(self) -> None:
        """Expect the reply from its start again, from another target."""
        self._reader = EventReader()
        self._is_restarted = True
        self._repeated = {}

    def forward(self, data: bytes) -> bytes:
        """Take whole events from the target, and return what the client should be sent of them.

        Raises `DivergedError` if a later target contradicts what the client has.
        """
        events = self._reader.feed(data)
        if self._is_restarted and events:
            return b"".join([self._forward_again(event) for event in events])
        for event in events:
            self._note(event)
        return data

    def ending(self, request: Mapping[str, object]) -> bytes:
        """Return the events that are still owed after the finish reason, for a target lost just then."""
        if self._sent_done:
            return b""
        options = request.get("stream_options")
        wants_usage = isinstance(options, dict) and bool(options.get("include_usage"))
        if self._sent_usage or not wants_usage:
            return DONE_EVENT
        usage = {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": len(self.tokens),
            "total_tokens": self.prompt_tokens + len(self.tokens),
        }
        return encode_event(self._identity | {"choices": [], "usage": usage}) + DONE_EVENT

    def _note(self, event: str) -> None:
        """Record the data of an event that the client is being sent."""
        if event == DONE_DATA:
            self._sent_done = True
            return
        if not self._identity:
            fields = msgspec.json.decode(event)
            self._identity = {name: fields[name] for name in _IDENTITY_FIELDS if name in fields}
        chunk = _CHUNK.decode(event)
        self._sent_usage = bool(chunk.usage) and not chunk.choices
        for choice in chunk.choices or ():
            if choice.finish_reason:
                self.finished = True
            for name, added in choice.additions().items():
                sent = self._sent.setdefault(name, [])
                sent.extend(added)
                self._repeated[name] = len(sent)

    def _forward_again(self, event: str) -> bytes:
        """Return a later target's event without what the client already has, which may leave nothing."""
        new_part = event if event == DONE_DATA else self._cut_chunk(event)
        if new_part is None:
            return b""
        self._note(new_part)
        return f"data: {new_part}\n\n".encode()

    def _cut_chunk(self, event: str) -> str | None:
        """Return the new part of a chunk under the first target's identity, or None if nothing is new."""
        choices = _CHUNK.decode(event).choices
        if choices is None:
            return event
        # The edits are made in the whole JSON, so that the fields which `_Chunk` lacks are kept.
        fields = msgspec.json.decode(event)
        fields.pop("prompt_token_ids", None)
        has_news = not choices  # the usage event
        for choice, choice_fields in zip(choices, fields["choices"], strict=True):
            if self._cut_choice(choice, choice_fields):
                has_news = True
        if not has_news:
            return None
        return msgspec.json.encode(fields | self._identity).decode()

    def _cut_choice(self, choice: _Choice, fields: dict[str, Any]) -> bool:
        """Remove from a choice's JSON what the client has, and return whether anything new is left."""
        delta = fields.get("delta") or {}
        fields.pop("prompt_token_ids", None)
        delta.pop("role", None)
        has_news = False
        for name, added in choice.additions().items():
            new = self._skip_repeated(name, added)
            holder = delta if name in _DELTA_FIELDS else fields
            holder[name] = new
            if new:
                has_news = True
        if not choice.finish_reason:
            return has_news
        if not self._has_caught_up():
            raise DivergedError
        return True

    def _skip_repeated(self, name: str, added: Sequence[str | int]) -> Sequence[str | int]:
        """Return what is new of an addition to a field, having checked the rest against what was sent."""
        start = self._repeated.get(name, 0)
        known = self._sent.get(name, [])[start : start + len(added)]
        if list(added[: len(known)]) != known:
            raise DivergedError
        self._repeated[name] = start + len(known)
        return added[len(known) :]

    def _has_caught_up(self) -> bool:
        return all(self._repeated.get(name, 0) >= len(sent) for name, sent in self._sent.items())
