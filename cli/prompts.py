"""Read prompt files: JSON Lines, a JSON array, CSV or plain text."""

import codecs
import csv
import io
import json
from collections.abc import Iterator, Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

Conversation = list[dict[str, Any]]
_KEYS = ("messages", "prompt", "turns")


class PromptFileError(ValueError):
    pass


def built_in_prompts() -> list[Conversation]:
    return list(_from_json(files(__package__).joinpath("prompts.jsonl").read_text("utf-8")))


def read_prompts(path: Path) -> list[Conversation]:
    try:
        text = _decode(path.read_bytes())
        suffix = path.suffix.lower()
        if suffix in (".jsonl", ".ndjson", ".json") or (suffix != ".txt" and text.lstrip().startswith("{")):
            prompts = list(_from_json(text))
        elif suffix in (".csv", ".tsv"):
            prompts = list(_from_csv(text))
        else:
            prompts = [
                _conversation(line.strip()) for line in io.StringIO(text, newline=None) if line.strip()
            ]
    except OSError as error:
        raise PromptFileError(f"{path}: {error.strerror}") from None
    except (PromptFileError, csv.Error) as error:
        raise PromptFileError(f"{path}: {error}") from None
    if not prompts:
        raise PromptFileError(f"{path}: holds no prompts")
    return prompts


def _decode(data: bytes) -> str:
    try:
        text = data.decode(
            "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
        )
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise PromptFileError(f"line {line} is not UTF-8; save the file as UTF-8") from None
    if "\0" in text:
        raise PromptFileError("is not a text file; save it as UTF-8")
    return text.removesuffix("\x1a")


def _conversation(entry: Any) -> Conversation:
    if isinstance(entry, Mapping):
        fields = {str(key).strip().lower(): value for key, value in entry.items()}
        key = next((key for key in _KEYS if fields.get(key)), None)
        if key is None:
            raise PromptFileError(
                f"expected a non-empty `prompt`, `messages` or `turns`, found {sorted(entry)}"
            )
        entry = fields[key][0] if key == "turns" and isinstance(fields[key], list) else fields[key]
    if isinstance(entry, str) and entry.strip():
        return [{"role": "user", "content": entry}]
    if (
        isinstance(entry, list)
        and entry
        and all(isinstance(message, dict) and "role" in message for message in entry)
    ):
        return entry
    raise PromptFileError(
        f"expected text, or messages that each have a `role`, found {json.dumps(entry)[:60]}"
    )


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
            raise PromptFileError(f"line {error.lineno} is not JSON: {error.msg}") from None
        except PromptFileError as error:
            line = text.count("\n", 0, start) + 1
            raise PromptFileError(f"line {line}: {error}") from None


def _find_header(text: str) -> tuple[int, str, list[str]]:
    """The header's line number, its delimiter and its names. Title rows may come before it."""
    for number, line in enumerate(io.StringIO(text, newline="")):
        options = [(next(csv.reader([line], delimiter=mark), []), mark) for mark in ",;\t|"]
        for cells, mark in sorted(options, key=lambda option: -len(option[0])):
            if "prompt" in (names := [cell.strip().lower() for cell in cells]):
                return number, mark, names
    raise PromptFileError("has no column named `prompt`")


def _from_csv(text: str) -> Iterator[Conversation]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    skipped, mark, names = _find_header(text)
    lines = io.StringIO(text, newline="").readlines()[skipped + 1 :]
    reader = csv.reader(lines, delimiter=mark, skipinitialspace=True)
    column = names.index("prompt")
    for row in reader:
        if any(cell.strip() for cell in row[len(names) :]):
            raise PromptFileError(
                f"line {skipped + 1 + reader.line_num} has more cells than the header; quote its prompt"
            )
        prompt = row[column].replace("\r\n", "\n").strip() if column < len(row) else ""
        if prompt and [cell.strip().lower() for cell in row] != names:
            yield _conversation(prompt)
