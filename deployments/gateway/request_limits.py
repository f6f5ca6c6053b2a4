"""The limits on a request's shape that the gateway checks, so that no target spends time on it.

What depends on the model or on vLLM is checked in the Target replica, by `engine/launch/screening.py`.
"""

from collections.abc import Mapping

from foredraft.cluster.config import Limits
from foredraft.deployments.messages import RefusalError

_PARTS_PER_MESSAGE = 4  # over a chat of the most messages; one message may have all of the parts
_MOST_TOOLS = 2048
# vLLM takes a schema of 64 levels. At a few hundred, its engine could not pickle a request for its workers.
_MOST_LEVELS = 128
# vLLM repeats these in errors, in each step's messages and in each event of a stream.
_NAME_FIELDS = ("model", "request_id", "session_id")
_MOST_NAME_CHARACTERS = 1024
_MOST_QUOTED_CHARACTERS = 64  # of a field's name, which the client chooses


def check_request(request: Mapping[str, object], limits: Limits) -> None:
    """Raise `RefusalError` if the request's JSON fields are past a limit."""
    _check_messages(request.get("messages"), limits.max_messages)
    tools = request.get("tools")
    if isinstance(tools, list) and len(tools) > _MOST_TOOLS:
        raise _refusal("tools", f"has {len(tools)} tools; the limit is {_MOST_TOOLS}.")
    for field in _NAME_FIELDS:
        name = request.get(field)
        if isinstance(name, str) and len(name) > _MOST_NAME_CHARACTERS:
            raise _refusal(field, f"has {len(name)} characters; the limit is {_MOST_NAME_CHARACTERS}.")
    _check_values(request, limits.max_values)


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


def _check_values(request: Mapping[str, object], most: int) -> None:
    """Refuse too many JSON values, or too deep ones. A prompt's token ids are cheap, and do not count."""
    values = 0
    for field, value in request.items():
        values += 1 if field == "prompt" else _count_values(field, value, most - values)
        if values > most:
            raise _refusal(field, f"takes the request past the limit of {most} JSON values; send fewer.")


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
