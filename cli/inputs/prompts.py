"""Read prompt files: JSON Lines, a JSON array, CSV or plain text.

In JSON, a prompt is a string, a list of chat messages, or an object that has one of those under `messages`,
`prompt` or `turns`. A CSV file needs a `prompt` column. Plain text has one prompt a line.
"""

import io
import json
import re
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import TypeGuard

from pydantic import JsonValue

from foredraft.cli.inputs.files import FileError, reading
from foredraft.cli.inputs.tables import read_rows

Conversation = list[dict[str, JsonValue]]  # chat messages, which go to the server as they are

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv")
_PROMPT_KEYS = ("messages", "prompt", "turns")  # the first that an object fills is its prompt
_START_OF_VALUE = re.compile(r"[^ \t\n\r]")  # anything but JSON's white space
_QUOTED_CHARACTERS = 60  # of a bad value, in its error


def built_in_prompts() -> list[Conversation]:
    """Return the prompts that commands use when they are given none."""
    text = resources.files(__package__).joinpath("prompts.jsonl").read_text("utf-8")
    return list(_from_json(text))


def read_prompts(path: Path) -> list[Conversation]:
    """Read a file in the format that its suffix names. Unless it is `.txt`, a first `{` also means JSON."""
    suffix = path.suffix.lower()
    with reading(path) as text:
        looks_like_json = suffix != ".txt" and text.lstrip().startswith("{")
        if suffix in _JSON_SUFFIXES or looks_like_json:
            prompts = list(_from_json(text))
        elif suffix in _TABLE_SUFFIXES:
            prompts = _from_table(text)
        else:
            prompts = _from_lines(text)
        if not prompts:
            raise FileError("holds no prompts")
    return prompts


def _from_table(text: str) -> list[Conversation]:
    rows = read_rows(text, columns={"prompt": ()}, needed=["prompt"])
    return [_user_says(row.text("prompt")) for row in rows]


def _from_lines(text: str) -> list[Conversation]:
    # Not `splitlines`, which also breaks at characters that a prompt may hold, such as U+2028.
    lines = io.StringIO(text, newline=None)
    return [_user_says(line.strip()) for line in lines if line.strip()]


def _from_json(text: str) -> Iterator[Conversation]:
    for offset, value in _json_values(text):
        entries = [value]
        if isinstance(value, list) and not _is_conversation(value):
            entries = value  # an array holds several prompts, unless it is the messages of one
        try:
            yield from map(_conversation, entries)
        except FileError as error:
            line = text.count("\n", 0, offset) + 1
            raise FileError(f"line {line}: {error}") from None


def _json_values(text: str) -> Iterator[tuple[int, JsonValue]]:
    """Yield one JSON value after another, each with its offset, however they are spread over lines."""
    decoder = json.JSONDecoder()
    start = _START_OF_VALUE.search(text)
    while start is not None:
        try:
            value, end = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            raise FileError(f"line {error.lineno} is not JSON: {error.msg}") from None
        yield start.start(), value
        start = _START_OF_VALUE.search(text, end)


def _conversation(entry: JsonValue) -> Conversation:
    prompt = _prompt_in(entry) if isinstance(entry, dict) else entry
    if isinstance(prompt, str) and prompt.strip():
        return _user_says(prompt)
    if _is_conversation(prompt):
        return prompt
    found = json.dumps(prompt)[:_QUOTED_CHARACTERS]
    raise FileError(f"expected text, or messages that each have a `role`, found {found}")


def _prompt_in(entry: dict[str, JsonValue]) -> JsonValue:
    """Return the value under the object's prompt key, in any case. Of several `turns`, it is the first."""
    fields = {key.strip().lower(): value for key, value in entry.items()}
    for key in _PROMPT_KEYS:
        value = fields.get(key)
        if not value:
            continue
        if key == "turns" and isinstance(value, list):
            return value[0]
        return value
    raise FileError(f"expected a non-empty `prompt`, `messages` or `turns`, found {sorted(entry)}")


def _is_conversation(value: object) -> TypeGuard[Conversation]:
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(message, dict) and "role" in message for message in value)


def _user_says(text: str) -> Conversation:
    return [{"role": "user", "content": text}]
