"""Read prompt files: JSON Lines, a JSON array, CSV or plain text."""

import io
import json
from collections.abc import Iterator, Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

from foredraft.cli.inputs.tables import FileError, read_rows, reading

Conversation = list[dict[str, Any]]
_KEYS = ("messages", "prompt", "turns")


def built_in_prompts() -> list[Conversation]:
    return list(_from_json(files(__package__).joinpath("prompts.jsonl").read_text("utf-8")))


def read_prompts(path: Path) -> list[Conversation]:
    with reading(path) as text:
        suffix = path.suffix.lower()
        if suffix in (".jsonl", ".ndjson", ".json") or (suffix != ".txt" and text.lstrip().startswith("{")):
            prompts = list(_from_json(text))
        elif suffix in (".csv", ".tsv"):
            prompts = [_conversation(row["prompt"]) for row in read_rows(text, {"prompt": ()}, ["prompt"])]
        else:
            prompts = [
                _conversation(line.strip()) for line in io.StringIO(text, newline=None) if line.strip()
            ]
        if not prompts:
            raise FileError("holds no prompts")
    return prompts


def _conversation(entry: Any) -> Conversation:
    if isinstance(entry, Mapping):
        fields = {str(key).strip().lower(): value for key, value in entry.items()}
        key = next((key for key in _KEYS if fields.get(key)), None)
        if key is None:
            raise FileError(f"expected a non-empty `prompt`, `messages` or `turns`, found {sorted(entry)}")
        entry = fields[key][0] if key == "turns" and isinstance(fields[key], list) else fields[key]
    if isinstance(entry, str) and entry.strip():
        return [{"role": "user", "content": entry}]
    if (
        isinstance(entry, list)
        and entry
        and all(isinstance(message, dict) and "role" in message for message in entry)
    ):
        return entry
    raise FileError(f"expected text, or messages that each have a `role`, found {json.dumps(entry)[:60]}")


def _from_json(text: str) -> Iterator[Conversation]:
    """One value after another, however they are spread over lines. An array holds several prompts."""
    decoder, position = json.JSONDecoder(), 0
    while (position := json.decoder.WHITESPACE.match(text, position).end()) < len(text):  # type: ignore[attr-defined]
        start = position
        try:
            value, position = decoder.raw_decode(text, start)
            is_messages = isinstance(value, list) and all(
                isinstance(item, dict) and "role" in item for item in value
            )
            yield from map(
                _conversation, value if isinstance(value, list) and not (value and is_messages) else [value]
            )
        except json.JSONDecodeError as error:
            raise FileError(f"line {error.lineno} is not JSON: {error.msg}") from None
        except FileError as error:
            line = text.count("\n", 0, start) + 1
            raise FileError(f"line {line}: {error}") from None
