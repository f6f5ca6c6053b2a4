"""The limits on a request's shape that the gateway checks, so that no target spends time on it.

What depends on the model or on vLLM is checked in the Target replica, by `engine/launch/screening.py`.
"""

from collections.abc import Mapping

import msgspec

from foredraft.cluster.config import Limits
from foredraft.deployments.gateway.admission import count_choices, count_sequences
from foredraft.deployments.messages import BYTES_PER_MEGABYTE, RefusalError

_PARTS_PER_MESSAGE = 4  # over a chat of the most messages; one message may have all of the parts
_MOST_TOOLS = 2048
# vLLM takes a schema of 64 levels. At a few hundred, its engine could not pickle a request for its workers.
_MOST_LEVELS = 128
# vLLM repeats these in errors, in each step's messages and in each event of a stream.
_NAME_FIELDS = ("model", "request_id", "session_id")
_MOST_NAME_CHARACTERS = 1024
_MOST_QUOTED_CHARACTERS = 64  # of a field's name, which the client chooses
_ID_HEADER = "x-request-id"  # vLLM prefers it to `request_id`

# An engine and each of its ranks hold a copy of the request's options for every sequence.
_MOST_COPIED_MEGABYTES = 256
_BYTES_PER_VALUE = 64  # about what a decoded value takes, beside its text
_INPUT_FIELDS = ("prompt", "messages")  # the engine gets their tokens, which its context limits


def check_request(request: Mapping[str, object], limits: Limits) -> None:
    """Raise `RefusalError` if the request's JSON fields are past a limit."""
    _check_messages(request.get("messages"), limits.max_messages)
    tools = request.get("tools")
    if isinstance(tools, list) and len(tools) > _MOST_TOOLS:
        raise _refusal("tools", f"has {len(tools)} tools; the limit is {_MOST_TOOLS}.")
    for field in _NAME_FIELDS:
        _check_name(field, request.get(field))
    values_by_field = _count_values_by_field(request, limits.max_values)
    _check_copies(request, values_by_field, limits.max_sequences)


def check_headers(headers: Mapping[str, str]) -> None:
    """Raise `RefusalError` if a header that would reach the engine is past a limit."""
    _check_name(_ID_HEADER, headers.get(_ID_HEADER))


def _check_name(field: str, name: object) -> None:
    if isinstance(name, str) and len(name) > _MOST_NAME_CHARACTERS:
        raise _refusal(field, f"has {len(name)} characters; the limit is {_MOST_NAME_CHARACTERS}.")


def _check_messages(messages: object, most: int) -> None:
    if not isinstance(messages, list):
        return
    if len(messages) > most:
        raise _refusal("messages", f"has {len(messages)} messages; the limit is {most}.")
    contents = [message.get("content") for message in messages if isinstance(message, dict)]
    parts = sum(len(content) for content in contents if isinstance(content, list))
    most_parts = _PARTS_PER_MESSAGE * most
    if parts > most_parts:
        raise _refusal("messages", f"has {parts} content parts in all; the limit is {most_parts}.")


def _count_values_by_field(request: Mapping[str, object], most: int) -> dict[str, int]:
    """Refuse too many JSON values, or too deep ones. A prompt's token ids are cheap, and do not count."""
    counts = {}
    total = 0
    for field, value in request.items():
        counts[field] = 1 if field == "prompt" else _count_values(field, value, most - total)
        total += counts[field]
        if total > most:
            raise _refusal(field, f"takes the request past the limit of {most} JSON values; send fewer.")
    return counts


def _check_copies(
    request: Mapping[str, object], values_by_field: Mapping[str, int], most_sequences: int
) -> None:
    """Refuse options that fit in one request, but not once for each of its sequences."""
    sequences = count_sequences(request)
    if not 1 < sequences <= most_sequences:  # `Admission` refuses more, and says so
        return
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
