"""Turn a user's file into text, and say which file it was when something is wrong with it."""

import csv
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TextIO, cast

DOS_END_OF_FILE = "\x1a"

_GZIP_START = b"\x1f\x8b"
_NOT_TEXT = "is not a text file; save it as UTF-8"
_START_BYTES = 4096  # by which a file's kind is told
# What the download of a published data set may turn out to be, by its first bytes.
_UNREADABLE = {
    b"version https://git-lfs.github.com/": "is a Git LFS pointer, and not the data; run `git lfs pull`",
    b"PAR1\x15": "is a Parquet file; convert it to JSON Lines or CSV",
    b"PK\x03\x04": "is a ZIP archive or a workbook; unpack it, or save it as CSV",
}


class FileError(ValueError):
    """A file cannot be used. The message says why, in words that a command can print as they are."""


@contextmanager
def reading(path: Path) -> Iterator[str]:
    """Give the file's text. A `FileError` or a CSV error inside the block gets the file's name."""
    with _opening(path) as (file, encoding):
        yield _text(file.read(), encoding)


@contextmanager
def streaming(path: Path) -> Iterator[TextIO]:
    """Give a file that may be too large to hold, as a stream that can be rewound. Errors are as in `reading`.

    Every line ends in a line feed. Bytes that are not text become U+FFFD, so this suits a file of numbers.
    """
    with _opening(path) as (file, encoding), io.TextIOWrapper(file, encoding, errors="replace") as stream:
        if "\0" in stream.read(_START_BYTES):
            raise FileError(_NOT_TEXT)
        stream.seek(0)
        yield stream


@contextmanager
def _opening(path: Path) -> Iterator[tuple[IO[bytes], str]]:
    """Give the file's bytes, unpacked if it is gzip, and the encoding that `json.loads` would take."""
    try:
        with path.open("rb") as opened:
            file: IO[bytes] = opened if opened.seekable() else io.BytesIO(opened.read())
            if _start_of(file).startswith(_GZIP_START):
                file = cast(IO[bytes], gzip.GzipFile(fileobj=file))
            start = _start_of(file)
            for mark, problem in _UNREADABLE.items():
                if start.startswith(mark):
                    raise FileError(problem)
            yield file, json.detect_encoding(start)
    except (gzip.BadGzipFile, zlib.error, EOFError):
        raise FileError(f"{path}: is a gzip file that is damaged or cut short") from None
    except OSError as error:
        raise FileError(f"{path}: {error.strerror}") from None
    except (FileError, csv.Error) as error:
        raise FileError(f"{path}: {error}") from None


def _start_of(file: IO[bytes]) -> bytes:
    start = file.read(_START_BYTES)
    file.seek(0)
    return start


def _text(data: bytes, encoding: str) -> str:
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise FileError(f"line {line} is not {error.encoding.upper()}; save the file as UTF-8") from None
    if "\0" in text:
        raise FileError(_NOT_TEXT)
    return text.removesuffix(DOS_END_OF_FILE)
