"""Turn a user's file into text, and say which file it was when something is wrong with it."""

import csv
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_DOS_END_OF_FILE = "\x1a"


class FileError(ValueError):
    """A file cannot be used. The message says why, in words that a command can print as they are."""


@contextmanager
def reading(path: Path) -> Iterator[str]:
    """Give the file's text. A `FileError` or a CSV error inside the block gets the file's name."""
    try:
        yield _text(path.read_bytes())
    except OSError as error:
        raise FileError(f"{path}: {error.strerror}") from None
    except (FileError, csv.Error) as error:
        raise FileError(f"{path}: {error}") from None


def _text(data: bytes) -> str:
    """Decode a file as `json.loads` would: as UTF-8, unless its first bytes mark it as UTF-16 or UTF-32."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise FileError(f"line {line} is not {error.encoding.upper()}; save the file as UTF-8") from None
    if "\0" in text:
        raise FileError("is not a text file; save it as UTF-8")
    return text.removesuffix(_DOS_END_OF_FILE)
