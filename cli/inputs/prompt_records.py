"""Find the prompt in one record of a JSON prompt file, as chat messages. docs/inputs.md lists the records."""

import json
from typing import TypeGuard

from pydantic import JsonValue

from foredraft.cli.inputs.files import FileError

_Object = dict[str, JsonValue]
Conversation = list[_Object]  # chat messages, which go to the server as they are

_RECORDED_KEYS = ("conversations", "conversation")  # ShareGPT's, and that of LMSYS and WildChat
_USER_ROLES = ("human", "user")
_GENERATING_ROUTES = ("/completions", "/responses")  # the first is also the end of /chat/completions
_TEXT_PARTS = ("input_text", "output_text", "text")
_QUOTED_CHARACTERS = 60  # of a bad value, in its error


def prompts_in(record: JsonValue, keep_replies: bool) -> list[Conversation]:
    """Return a record's prompts, or raise `FileError`. Only a recorded conversation may have none."""
    if not isinstance(record, dict):
        return [_conversation(record)]

    fields = {key.strip().lower(): value for key, value in record.items()}
    if fields.get("messages"):
        messages = _conversation(fields["messages"])
        return [messages if keep_replies else _without_reply(messages)]
    if fields.get("prompt"):
        return [_conversation(fields["prompt"])]
    turns = fields.get("turns")
    if turns:
        return [_conversation(turns[0] if isinstance(turns, list) else turns)]
    for key in _RECORDED_KEYS:
        if key in fields:
            return _opening_of(fields[key], system=fields.get("system"))
    body = fields.get("body")
    if isinstance(body, dict):
        return _batch_request(body, fields.get("url"))
    example = fields.get("input")
    if isinstance(example, dict) and "messages" in example:  # for fine-tuning on preferences
        return [_conversation(example["messages"])]
    raise FileError(
        "expected a non-empty `prompt`, `messages`, `turns`, `conversations`, `conversation` or `body`, "
        f"found {sorted(record)}"
    )


def is_conversation(value: object) -> TypeGuard[Conversation]:
    """Return whether a value is a list of chat messages."""
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(message, dict) and "role" in message for message in value)


def user_says(text: str) -> Conversation:
    """Return a prompt of one message."""
    return [{"role": "user", "content": text}]


def _conversation(prompt: JsonValue) -> Conversation:
    if _is_text(prompt):
        return user_says(prompt)
    if is_conversation(prompt):
        return prompt
    raise _unexpected("text, or messages that each have a `role`", prompt)


def _is_text(value: JsonValue) -> TypeGuard[str]:
    return isinstance(value, str) and bool(value.strip())


def _unexpected(expected: str, value: JsonValue) -> FileError:
    return FileError(f"expected {expected}, found {json.dumps(value)[:_QUOTED_CHARACTERS]}")


def _without_reply(messages: Conversation) -> Conversation:
    """Return what the reply of a fine-tuning example answers. Any other conversation is returned whole."""
    prompt = list(messages)
    while prompt and prompt[-1]["role"] == "assistant":
        prompt.pop()
    if len(prompt) == len(messages) or not any(message["role"] == "user" for message in prompt):
        return messages
    # `weight` says whether to train on a message, and is no part of a request.
    return [{key: value for key, value in message.items() if key != "weight"} for message in prompt]


def _opening_of(recorded: JsonValue, system: JsonValue) -> list[Conversation]:
    """Return the user's first text after the system's, or nothing if the user never wrote any.

    ShareGPT cuts long conversations into pieces, so one may begin with the assistant, under any name.
    """
    if recorded is None:
        return []
    if not isinstance(recorded, list):
        raise _unexpected("a conversation as a list of messages", recorded)
    for message in recorded:
        if not isinstance(message, dict):
            raise _unexpected("a message with `from` and `value`, or with `role` and `content`", message)
        role = str(message.get("from", message.get("role"))).strip().lower()
        text = message.get("value", message.get("content"))
        if role == "system":
            system = text
        elif role in _USER_ROLES and _is_text(text):
            return [_system_says(system) + user_says(_encodable(text))]
    return []


def _system_says(text: JsonValue) -> Conversation:
    return [{"role": "system", "content": _encodable(text)}] if _is_text(text) else []


def _encodable(text: str) -> str:
    """Replace each half of a surrogate pair, which scraped text may hold and no request can."""
    return text.encode(errors="replace").decode()


def _batch_request(body: _Object, url: JsonValue) -> list[Conversation]:
    """Return the prompts of a request in a file for OpenAI's Batch API."""
    if isinstance(url, str) and not url.rstrip("/").endswith(_GENERATING_ROUTES):
        raise _unexpected("a `url` of chat completions, completions or responses", url)
    if body.get("messages"):
        return [_conversation(body["messages"])]
    if body.get("input"):
        return [_system_says(body.get("instructions")) + _responses_input(body["input"])]
    prompt = body.get("prompt")
    if not prompt:
        raise _unexpected("a `body` with `messages`, `prompt` or `input`", list(body))
    texts = prompt if isinstance(prompt, list) else [prompt]
    if not all(map(_is_text, texts)):
        raise _unexpected("the body's `prompt` as text", prompt)
    return [_conversation(text) for text in texts]


def _responses_input(items: JsonValue) -> Conversation:
    """Return the Responses API's `input` as chat messages."""
    if not isinstance(items, list):
        return _conversation(items)
    messages: Conversation = []
    for item in items:
        match item:
            case {"role": str(role), "content": str() | list() as content}:
                messages.append({"role": role, "content": _chat_content(content)})
            case {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments}:
                function: _Object = {"name": name, "arguments": arguments}
                _add_call(messages, {"id": call_id, "type": "function", "function": function})
            case {"type": "function_call_output", "call_id": call_id, "output": output}:
                messages.append({"role": "tool", "tool_call_id": call_id, "content": _chat_content(output)})
            case {"type": "reasoning"}:
                pass  # only the model that wrote it can read it
            case _:
                raise _unexpected("a message, a function call or its output in `input`", item)
    if not messages:
        raise _unexpected("a message in `input`", items)
    return messages


def _add_call(messages: Conversation, call: _Object) -> None:
    """Add a call to the assistant's turn. The Responses API has an item for each, and a chat has a list."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": None})
    calls = messages[-1].setdefault("tool_calls", [])
    if isinstance(calls, list):
        calls.append(call)


def _chat_content(content: JsonValue) -> JsonValue:
    return [_chat_part(part) for part in content] if isinstance(content, list) else content


def _chat_part(part: JsonValue) -> JsonValue:
    match part:
        case {"type": kind, "text": str(text)} if kind in _TEXT_PARTS:
            return {"type": "text", "text": text}
        case {"type": "input_image", "image_url": str(url)}:
            return {"type": "image_url", "image_url": {"url": url}}
    raise _unexpected("text or an image's URL in a message", part)
