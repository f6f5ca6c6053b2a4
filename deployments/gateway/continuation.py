"""Go on with a stream whose target was lost.

The next target is given the same request and the tokens so far, which it takes as its own output. So it says
the whole reply again, with penalties, stops and split characters exactly as they were, and what the client
already has is cut from that here.
"""

import contextlib
from collections.abc import Mapping
from typing import Any

import msgspec

from foredraft.deployments.messages import count_prompts

DONE = b"data: [DONE]\n\n"
_NEED_STATE = ("tools", "functions", "structured_outputs", "echo", "use_beam_search", "prompt_embeds")


class DivergedError(Exception):
    """The new target's text does not begin with what was sent."""


def can_continue(request: Mapping[str, Any]) -> bool:
    """Whether the stream is one sequence of plain text."""
    several, form = count_prompts(request.get("prompt")) > 1, request.get("response_format") or {}
    scored = any(
        request.get(key) is not None and request[key] is not False for key in ("logprobs", "prompt_logprobs")
    )
    plain = isinstance(form, dict) and form.get("type", "text") == "text"
    return (
        plain
        and request.get("n") in (None, 1)
        and not (several or scored or any(map(request.get, _NEED_STATE)))
    )


def event(content: object) -> bytes:
    return b"data: " + msgspec.json.encode(content) + b"\n\n"


def _growing(choice: dict[str, Any]) -> list[tuple[dict[str, Any], str]]:
    """Where a chunk adds to the reply."""
    delta = choice.get("delta") or {}
    places = ((choice, "text"), (choice, "token_ids"), (delta, "content"), (delta, "reasoning"))
    return [(holder, key) for holder, key in places if holder.get(key)]


class Transcript:
    """What a client has been sent of one stream."""

    def __init__(self) -> None:
        self.tokens = list[int]()  # generated, which may be more than have been sent as text
        self.prompt_tokens = 0
        self.finished = self.done = self._has_usage = False
        self._identity: dict[str, Any] = {}
        self._sent: dict[str, list[Any]] = {}  # characters or token ids
        self._repeated: dict[str, int] | None = None  # how much of those the present target has said again

    def restart(self) -> None:
        self._repeated = dict.fromkeys(self._sent, 0)

    def forward(self, data: bytes) -> bytes:
        """What to send of these whole events."""
        kept = []
        for line in data.split(b"\n\n")[:-1]:
            if line + b"\n\n" == DONE:
                self.done = True
            elif line.startswith(b"data: "):
                chunk = msgspec.json.decode(line[6:])
                if self._repeated is not None and "choices" in chunk:
                    if not self._cut(chunk):
                        continue
                    line = event(chunk | self._identity)[:-2]
                self._note(chunk)
            kept.append(line + b"\n\n")
        return b"".join(kept)

    def ending(self, request: Mapping[str, Any]) -> bytes:
        """The events that follow the last token, for a target that was lost just then."""
        usage = b""
        with contextlib.suppress(KeyError, TypeError):
            if request["stream_options"]["include_usage"] and not self._has_usage:
                counts = {"prompt_tokens": self.prompt_tokens, "completion_tokens": len(self.tokens)}
                usage = event(
                    self._identity | {"choices": [], "usage": counts | {"total_tokens": sum(counts.values())}}
                )
        return usage + DONE

    def _note(self, chunk: dict[str, Any]) -> None:
        self._identity = self._identity or {
            key: chunk[key] for key in ("id", "object", "created", "model") if key in chunk
        }
        self._has_usage = bool(chunk.get("usage")) and not chunk.get("choices")
        for choice in chunk.get("choices", ()):
            self.finished |= bool(choice.get("finish_reason"))
            for holder, key in _growing(choice):
                self._sent.setdefault(key, []).extend(holder[key])
                if self._repeated is not None:
                    self._repeated[key] = len(self._sent[key])

    def _cut(self, chunk: dict[str, Any]) -> bool:
        """Whether anything new is left of it."""
        assert self._repeated is not None
        chunk.pop("prompt_token_ids", None)
        for choice in chunk["choices"]:
            choice.pop("prompt_token_ids", None)
            (choice.get("delta") or {}).pop("role", None)
            for holder, key in _growing(choice):
                at = self._repeated.get(key, 0)
                known = self._sent.get(key, [])[at : at + len(holder[key])]
                if list(holder[key][: len(known)]) != known:
                    raise DivergedError
                holder[key], self._repeated[key] = holder[key][len(known) :], at + len(known)
            if choice.get("finish_reason") and any(
                self._repeated.get(key, 0) < len(sent) for key, sent in self._sent.items()
            ):
                raise DivergedError
        return not chunk["choices"] or any(
            _growing(choice) or choice.get("finish_reason") for choice in chunk["choices"]
        )
