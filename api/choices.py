"""The JSON of one choice of an OpenAI reply, and how each part of it becomes a field of a result.

A completion, a chat and a streamed chat each keep their output in another place. This reads all three.
"""

import msgspec

from foredraft.results import TokenLogprob, ToolCall, ToolCallDelta, TopLogprob


class _Function(msgspec.Struct):
    name: str | None = None
    arguments: str | None = None


class _ToolCall(msgspec.Struct):
    index: int = 0  # only in a stream
    id: str | None = None
    function: _Function | None = None

    def as_delta(self) -> ToolCallDelta:
        function = self.function or _Function()
        return ToolCallDelta(self.index, self.id, function.name, function.arguments or "")


class _Message(msgspec.Struct):
    content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_ToolCall] | None = None


class _ChatLogprob(msgspec.Struct):
    token: str
    logprob: float
    byte_values: list[int] | None = msgspec.field(default=None, name="bytes")
    top_logprobs: "list[_ChatLogprob]" = []

    @property
    def utf8(self) -> bytes | None:
        return None if self.byte_values is None else bytes(self.byte_values)


class _Logprobs(msgspec.Struct):
    content: list[_ChatLogprob] | None = None  # of a chat
    # A completion has these three, with an entry for each token.
    tokens: list[str] = []
    token_logprobs: list[float | None] = []
    top_logprobs: list[dict[str, float] | None] = []


class ReplyChoice(msgspec.Struct):
    """One sequence of a whole reply, or its share of an event."""

    text: str | None = None  # of a completion
    message: _Message | None = None  # of a whole chat reply
    delta: _Message | None = None  # of a streamed chat reply
    token_ids: list[int] | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None

    def content(self) -> str:
        return self.text or self._chat_output().content or ""

    def reasoning(self) -> str:
        return self._chat_output().reasoning or ""

    def tool_call_deltas(self) -> list[ToolCallDelta]:
        return [call.as_delta() for call in self._chat_output().tool_calls or ()]

    def tool_calls(self) -> list[ToolCall]:
        return [ToolCall(call.id or "", call.name or "", call.arguments) for call in self.tool_call_deltas()]

    def token_logprobs(self) -> list[TokenLogprob]:
        if self.logprobs is None:
            return []
        if self.logprobs.content is not None:
            return [_from_chat(entry) for entry in self.logprobs.content]
        return _from_completion(self.logprobs)

    def _chat_output(self) -> _Message:
        return self.message or self.delta or _Message()


def _from_chat(entry: _ChatLogprob) -> TokenLogprob:
    top = [TopLogprob(other.token, other.logprob, other.utf8) for other in entry.top_logprobs]
    return TokenLogprob(entry.token, entry.logprob, _likeliest_first(top), entry.utf8)


def _from_completion(logprobs: _Logprobs) -> list[TokenLogprob]:
    entries = []
    tops = logprobs.top_logprobs or [None] * len(logprobs.tokens)
    for token, logprob, others in zip(logprobs.tokens, logprobs.token_logprobs, tops, strict=False):
        top = [TopLogprob(other, value) for other, value in (others or {}).items()]
        entries.append(TokenLogprob(token, logprob, _likeliest_first(top)))
    return entries


def _likeliest_first(top: list[TopLogprob]) -> list[TopLogprob]:
    """vLLM lists the chosen token first, however unlikely it was."""
    return sorted(top, key=lambda entry: entry.logprob, reverse=True)
