"""The limits on a request's shape that the gateway checks, so that no target spends time on it.

What depends on the model or on vLLM is checked in the Target replica, by `engine/launch/screening.py`.
"""

from collections.abc import Mapping

import msgspec

from foredraft.cluster.config import Limits
from foredraft.deployments.gateway.admission import count_choices, count_sequences
from foredraft.deployments.messages import BYTES_PER_MEGABYTE, RefusalError
from foredraft.deployments.routes import RESPONSES

_CONVERSATION_FIELDS = ("messages", "input", "previous_input_messages")
_PARTS_PER_MESSAGE = 4  # over a chat of the most messages; one message may have all of the parts
_UNCOUNTED_LISTS = ("tools", "bytes")  # the one has a limit of its own, and the other spells a token
_MOST_TOOLS = 2048
# vLLM takes a schema of 64 levels. At a few hundred, its engine could not pickle a request for its workers.
_MOST_LEVELS = 128
# vLLM repeats these in errors, in each step's messages and in each event of a stream.
_NAME_FIELDS = ("model", "request_id", "session_id")
_MOST_NAME_CHARACTERS = 1024
_MOST_QUOTED_CHARACTERS = 64  # of a field's name, which the client chooses
_NAME_HEADERS = ("x-request-id", "x-session-id")  # vLLM reads them in place of those fields
_TOKEN_FIELDS = ("prompt", "tokens")  # their token ids are cheap

# An engine and each of its ranks hold a copy of the request's options for every sequence.
_MOST_COPIED_MEGABYTES = 256
_BYTES_PER_VALUE = 64  # about what a decoded value takes, beside its text
# The engine gets the tokens of these, which its context limits.
_INPUT_FIELDS = ("prompt", "system", "instructions", *_CONVERSATION_FIELDS)

_NO_STATE = "needs a stored response, and none is stored, since any replica may get the next request."
_SEND_IT_ALL = "Send the whole conversation in `input`."
# The fields of the Responses API that need a replica to remember something, each with what to do instead.
_STATE_FIELDS = {
    "previous_response_id": _SEND_IT_ALL,
    "conversation": _SEND_IT_ALL,
    "background": "Wait for the reply, or set `stream`.",
}


def check_request(request: Mapping[str, object], limits: Limits) -> None:
    """Raise `RefusalError` if the request's JSON fields are past a limit."""
    for field in _CONVERSATION_FIELDS:
        _check_messages(field, request.get(field), limits.max_messages)
    _check_parts("system", len(_as_list(request.get("system"))), limits.max_messages)
    _check_tools(request)
    for field in _NAME_FIELDS:
        _check_name(field, request.get(field))
    values_by_field = _count_values_by_field(request, limits.max_values)
    sequences = count_sequences(request)
    _check_sequences(sequences, limits.max_sequences)
    if sequences > 1:
        _check_copies(request, values_by_field, sequences)


def check_headers(headers: Mapping[str, str]) -> None:
    """Raise `RefusalError` if a header that would reach the engine is past a limit."""
    for header in _NAME_HEADERS:
        _check_name(header, headers.get(header))


def check_stateless(path: str, request: Mapping[str, object]) -> None:
    """Raise `RefusalError` if a request needs what one replica would have to remember.

    `store: true` passes, since it is the API's default. vLLM then stores nothing.
    """
    if path != RESPONSES:
        return
    for field, instead in _STATE_FIELDS.items():
        if request.get(field):
            raise _refusal(field, f"{_NO_STATE} {instead}")
    if any(_is_reference(item) for item in _as_list(request.get("input"))):
        raise _refusal("input", f"has an `item_reference`, which {_NO_STATE} Send the item itself.")


def _is_reference(item: object) -> bool:
    """Return whether an item of `input` only names an earlier one. Such an item may leave out its type."""
    if not isinstance(item, dict):
        return False
    return item.get("type") == "item_reference" or item.keys() == {"id"}


def _check_name(field: str, name: object) -> None:
    if isinstance(name, str) and len(name) > _MOST_NAME_CHARACTERS:
        raise _refusal(field, f"has {len(name)} characters; the limit is {_MOST_NAME_CHARACTERS}.")


def _check_messages(field: str, messages: object, most: int) -> None:
    if not isinstance(messages, list):
        return
    if len(messages) > most:
        raise _refusal(field, f"has {len(messages)} messages; the limit is {most}.")
    parts = _count_listed(messages) if field == "input" else len(_inner_items(messages, "content"))
    _check_parts(field, parts, most)


def _count_listed(items: list[object]) -> int:
    """Count what the items of a response's `input` have in lists, at any depth.

    These are parts, summaries, annotations and so on. vLLM builds an error for each one that is wrong.
    """
    count = 0
    holders = [item for item in items if isinstance(item, dict)]
    while holders:
        for key, value in holders.pop().items():
            if isinstance(value, list) and key not in _UNCOUNTED_LISTS:
                count += len(value)
                holders += [inner for inner in value if isinstance(inner, dict)]
    return count


def _check_parts(field: str, parts: int, most_messages: int) -> None:
    most = _PARTS_PER_MESSAGE * most_messages
    if parts > most:
        raise _refusal(field, f"has {parts} content parts in all; the limit is {most}.")


def _check_tools(request: Mapping[str, object]) -> None:
    """Refuse too many tools. The Responses API also has them in items of `input`, and in namespaces."""
    tools = _as_list(request.get("tools")) + _inner_items(_as_list(request.get("input")), "tools")
    count = len(tools) + len(_inner_items(tools, "tools"))
    if count > _MOST_TOOLS:
        raise _refusal("tools", f"has {count} tools; the limit is {_MOST_TOOLS}.")


def _as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else []


def _inner_items(holders: list[object], key: str) -> list[object]:
    """Return the items of all the lists that these JSON objects have under one key."""
    items: list[object] = []
    for holder in holders:
        if isinstance(holder, dict):
            items += _as_list(holder.get(key))
    return items


def _count_values_by_field(request: Mapping[str, object], most: int) -> dict[str, int]:
    """Refuse too many JSON values, or too deep ones. Token ids do not count."""
    counts = {}
    total = 0
    for field, value in request.items():
        counts[field] = 1 if field in _TOKEN_FIELDS else _count_values(field, value, most - total)
        total += counts[field]
        if total > most:
            raise _refusal(field, f"takes the request past the limit of {most} JSON values; send fewer.")
    return counts


def _check_sequences(sequences: int, most: int) -> None:
    if sequences > most:
        message = f"The request asks for {sequences} sequences; the limit is {most}."
        raise RefusalError(400, f"{message} Lower `n`, or send fewer prompts.", param="n")


def _check_copies(request: Mapping[str, object], values_by_field: Mapping[str, int], sequences: int) -> None:
    """Refuse options that fit in one request, but not once for each of its sequences."""
    copied_bytes = {}
    for field, value in request.items():
        if field in _INPUT_FIELDS:
            continue
        size = len(msgspec.json.encode(value)) + _BYTES_PER_VALUE * values_by_field[field]
        # Each embedding is one prompt's, so only that prompt's choices have it.
        copies = count_choices(request.get("n")) if field == "prompt_embeds" else sequences
        copied_bytes[field] = size * max(copies, 1)

    megabytes = sum(copied_bytes.values()) / BYTES_PER_MEGABYTE
    if megabytes > _MOST_COPIED_MEGABYTES:
        largest = max(copied_bytes, key=copied_bytes.__getitem__)
        raise _refusal(
            largest,
            f"is too large for {sequences} sequences: their copies of the options would take "
            f"{megabytes:.0f} MB, and the limit is {_MOST_COPIED_MEGABYTES}. Shorten it, or lower `n`.",
        )


def _count_values(field: str, value: object, most: int) -> int:
    """Count a value and those inside it, a level at a time, and stop once they are more than `most`."""
    count = 1
    level = [value]
    for _ in range(_MOST_LEVELS):
        below: list[object] = []
        for item in level:
            if not isinstance(item, list | dict):
                continue
            count += len(item)
            if count > most:
                return count
            below.extend(item.values() if isinstance(item, dict) else item)
        if not below:
            return count
        level = below
    raise _refusal(field, f"is nested too deeply; the limit is {_MOST_LEVELS} levels.")


def _refusal(field: str, problem: str) -> RefusalError:
    name = field[:_MOST_QUOTED_CHARACTERS]
    return RefusalError(400, f"`{name}` {problem}", param=name)
