"""Read prompt files: JSON Lines, a JSON array, CSV or plain text, each of which may be in gzip.

`prompt_records` finds the prompt in a JSON value. A CSV file needs a `prompt` column. Plain text has one
prompt a line.
"""

import io
import json
import re
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path

from pydantic import JsonValue

from foredraft.cli.inputs.files import FileError, reading
from foredraft.cli.inputs.prompt_records import Conversation as Conversation
from foredraft.cli.inputs.prompt_records import is_conversation, prompts_in, user_says
from foredraft.cli.inputs.tables import read_rows
from foredraft.cli.output.terminal import err, printable

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv")
_START_OF_JSON = re.compile(r'\s*(\{|\[\s*\{\s*")')  # an object, or an array of them
_START_OF_VALUE = re.compile(r"[^ \t\n\r]")  # anything but JSON's white space


def built_in_prompts() -> list[Conversation]:
    """Return the prompts that commands use when they are given none."""
    text = resources.files(__package__).joinpath("prompts.jsonl").read_text("utf-8")
    return [prompt for prompt in _from_json(text) if prompt]


def read_prompts(path: Path, keep_replies: bool = False) -> list[Conversation]:
    """Read a file in the format that its suffix names. Unless that is `.txt`, it may also look like JSON.

    The assistant's reply at the end of `messages` is dropped, unless `keep_replies` says that the server is
    to continue it. Recorded conversations without a prompt are left out, and counted on standard error.
    """
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    with reading(path) as text:
        looks_like_json = suffix != ".txt" and _START_OF_JSON.match(text)
        found: Sequence[Conversation | None]
        if suffix in _JSON_SUFFIXES or looks_like_json:
            found = list(_from_json(text, keep_replies))
        elif suffix in _TABLE_SUFFIXES:
            found = _from_table(text)
        else:
            found = _from_lines(text)
        prompts = [prompt for prompt in found if prompt]
        if not prompts:
            cause = ": no conversation has text from `human` or `user`" if found else ""
            raise FileError(f"holds no prompts{cause}")

    left_out = len(found) - len(prompts)
    if left_out:
        note = (
            f"{path}: left out {left_out:,} of {len(found):,} conversations, for having no text from a user"
        )
        err.print(printable(note), soft_wrap=True)
    return prompts


def _from_table(text: str) -> list[Conversation]:
    rows = read_rows(text, columns={"prompt": ()}, needed=["prompt"])
    return [user_says(row.text("prompt")) for row in rows]


def _from_lines(text: str) -> list[Conversation]:
    # Not `splitlines`, which also breaks at characters that a prompt may hold, such as U+2028.
    lines = io.StringIO(text, newline=None)
    return [user_says(line.strip()) for line in lines if line.strip()]


def _from_json(text: str, keep_replies: bool = False) -> Iterator[Conversation | None]:
    """Yield each prompt, and None for each recorded conversation that has none."""
    for offset, value in _json_values(text):
        entries = [value]
        if isinstance(value, list) and not is_conversation(value):
            entries = value  # an array holds several prompts, unless it is the messages of one
        for number, entry in enumerate(entries, 1):
            try:
                prompts = prompts_in(entry, keep_replies)
            except FileError as error:
                line = text.count("\n", 0, offset) + 1
                place = f"line {line}" if len(entries) == 1 else f"entry {number} of the array at line {line}"
                raise FileError(f"{place}: {error}") from None
            if not prompts:
                yield None
            yield from prompts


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
