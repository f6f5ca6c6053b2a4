"""Parse the layouts in which traces of arrivals are published. docs/inputs.md lists them.

A trace is cut into blocks of lines. A block is parsed a column at a time, which is fast. One that holds
anything unusual is parsed again a row at a time, which takes any spelling and names the line of an error.
"""

import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from operator import itemgetter
from typing import Annotated, Protocol, TextIO

import msgspec
import numpy as np

from foredraft.cli.inputs.files import DOS_END_OF_FILE, FileError
from foredraft.cli.inputs.tables import MissingColumnsError, Row, TableHeader, allow_cells_of, find_header
from foredraft.cluster.policies.acceptance import Floats

BLOCK_CHARACTERS = 2**19

_LINE = re.compile(r".*\n|.+")
_EPOCH = datetime(1970, 1, 1)
_MAX_SECONDS = 1e11  # Unix time passes this in the year 5138, and passed it in milliseconds in 1973
_PLAIN_SECONDS = re.compile(r"\+?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")  # never with a thousands mark
# Whole columns, with a line feed after each cell, that mean the same to Python as to `Row`.
_COLUMN_OF_COUNTS = re.compile(r"(?:\d{1,15}(?:\.0)?\n)*+", re.ASCII)
_COLUMN_OF_SECONDS = re.compile(r"(?:\d{1,11}(?:\.\d+)?(?:e-\d\d)?\n)*+", re.ASCII)
_COLUMN_OF_DATES = re.compile(r"(?:\d{4}-.*\n)*+", re.ASCII)

_UNCLEAR_UNIT = "its unit is unclear; rename that key to `seconds` or to `milliseconds`"

_Count = Annotated[int, msgspec.Meta(ge=0, le=10**15)]
_Time = Annotated[float, msgspec.Meta(ge=0, le=1e18)]


@dataclass(frozen=True)
class TraceBlock:
    """Some whole rows of a trace, as text."""

    text: str
    first_line: int  # in the file, from 1

    def lines(self) -> Iterator[str]:
        """Yield the lines one by one, at no cost for those that are not asked for."""
        return (match.group() for match in _LINE.finditer(self.text))


class TraceFormat(Protocol):
    """How one file spells its requests."""

    @property
    def marks_failures(self) -> bool:
        """Whether a request without output tokens is one that failed."""

    def blocks(self) -> Iterator[TraceBlock]:
        """Yield the file's rows from the top."""

    def parse(self, block: TraceBlock) -> Floats:
        """Return each request's seconds, prompt tokens and output tokens, as [requests, 3]."""

    def first_seconds(self, block: TraceBlock) -> float | None:
        """Return the time of the block's first request, if it has one, and parse no other."""


@dataclass(frozen=True)
class _Layout:
    """The columns of a CSV trace."""

    # The time, the prompt's tokens and the output's tokens, in that order, each with its other spellings.
    columns: Mapping[str, Sequence[str]]
    marks_failures: bool = False


_AZURE = _Layout(
    {
        "timestamp": ("time", "arrival", "seconds"),
        "ContextTokens": ("prompt_tokens", "input_tokens"),
        "GeneratedTokens": ("output_tokens", "completion_tokens"),
    }
)
_BURST_GPT = _Layout({"Timestamp": (), "Request tokens": (), "Response tokens": ()}, marks_failures=True)
_VIDUR = _Layout({"arrived_at": (), "num_prefill_tokens": (), "num_decode_tokens": ()})
_SPLITWISE = _Layout({"arrival_timestamp": (), "prompt_size": (), "token_size": ()})


def detect_format(stream: TextIO) -> TraceFormat:
    """Tell a trace's format from its first lines, or raise `FileError`."""
    top = next(_blocks(stream), TraceBlock("", 1))
    if re.match(r"\s*\[\s*\{", top.text):
        raise FileError("is a JSON array; write each request on a line of its own, as `jq -c '.[]'` does")
    if re.match(r"\s*\{", top.text):
        return _JsonLines(stream, top)

    allow_cells_of(len(top.text))
    lines = list(top.lines())
    misses = []
    for layout in (_AZURE, _BURST_GPT, _VIDUR, _SPLITWISE):
        try:
            header = find_header(lines, layout.columns, needed=list(layout.columns))
        except MissingColumnsError as error:
            misses.append(error)
        else:
            return _Table(stream, layout, header)
    if any(line.startswith("{") for line in lines):
        return _JsonLines(stream, top)  # which names the line above the JSON that is none
    raise min(misses, key=lambda error: len(error.columns))


def _blocks(stream: TextIO, skipped_lines: int = 0, has_quoted_cells: bool = False) -> Iterator[TraceBlock]:
    """Yield the stream's text from its start. With `has_quoted_cells`, no block ends inside quotes."""
    stream.seek(0)
    for _ in range(skipped_lines):
        stream.readline()
    first_line = skipped_lines + 1
    while True:
        text = stream.read(BLOCK_CHARACTERS) + stream.readline()
        if not text:
            return
        if has_quoted_cells and '"' in text and text.count('"') % 2:
            text += _through_closing_quote(stream)
        yield TraceBlock(text.removesuffix(DOS_END_OF_FILE), first_line)
        first_line += text.count("\n")


def _through_closing_quote(stream: TextIO) -> str:
    lines = []
    for line in iter(stream.readline, ""):
        lines.append(line)
        if line.count('"') % 2:
            break
    return "".join(lines)


class _Table:
    """A CSV file with a row for each request."""

    def __init__(self, stream: TextIO, layout: _Layout, header: TableHeader) -> None:
        self.marks_failures = layout.marks_failures
        self._stream = stream
        self._header = header
        self._columns = list(layout.columns)

    def blocks(self) -> Iterator[TraceBlock]:
        for block in _blocks(self._stream, skipped_lines=self._header.line, has_quoted_cells=True):
            allow_cells_of(len(block.text))
            yield block

    def parse(self, block: TraceBlock) -> Floats:
        try:
            return self._parse_columns(block)
        except ValueError:
            requests = [self._parse_row(row) for row in self._rows(block)]
            return np.array(requests, dtype=float).reshape(-1, 3)

    def first_seconds(self, block: TraceBlock) -> float | None:
        row = next(self._rows(block), None)
        return None if row is None else _seconds(row, self._columns[0])

    def _rows(self, block: TraceBlock) -> Iterator[Row]:
        return self._header.rows(block.lines(), block.first_line)

    def _parse_row(self, row: Row) -> tuple[float, int, int]:
        time, prompt_tokens, output_tokens = self._columns
        return _seconds(row, time), row.integer(prompt_tokens), row.integer(output_tokens)

    def _parse_columns(self, block: TraceBlock) -> Floats:
        """Parse a block as a program would have written it. Raises `ValueError` for any other."""
        names = self._header.names
        reader = csv.reader(block.text.split("\n"), delimiter=self._header.delimiter, skipinitialspace=True)
        rows = list(filter(None, reader))
        if set(map(len, rows)) != {len(names)}:
            raise ValueError("a row is not as wide as the header")
        times, prompts, outputs = (list(map(itemgetter(names.index(name)), rows)) for name in self._columns)
        return np.column_stack(
            [_column_of_seconds(times), _column_of_counts(prompts), _column_of_counts(outputs)]
        )


def _is_column(pattern: re.Pattern[str], cells: list[str]) -> bool:
    return pattern.fullmatch("\n".join(cells) + "\n") is not None


def _column_of_counts(cells: list[str]) -> Floats:
    if not _is_column(_COLUMN_OF_COUNTS, cells):
        raise ValueError("a count is not plain digits")
    return np.array(cells, dtype=float)


def _column_of_seconds(cells: list[str]) -> Floats:
    if _is_column(_COLUMN_OF_SECONDS, cells):
        return np.array(cells, dtype=float)
    if not _is_column(_COLUMN_OF_DATES, cells):
        raise ValueError("a time is neither plain digits nor a date")
    return np.array(list(map(_unix_time, cells)))


def _unix_time(text: str) -> float:
    """Return the seconds of an ISO 8601 time, which is in UTC unless it says otherwise."""
    when = datetime.fromisoformat(text)
    if when.tzinfo is None:
        return (when - _EPOCH).total_seconds()
    return when.timestamp()


def _seconds(row: Row, column: str) -> float:
    """Return the row's time in seconds. It is a number, or a date and time that begins with the year."""
    text = row.text(column)
    if _PLAIN_SECONDS.fullmatch(text):
        decimal = text.replace(",", ".")
        if re.search(r"\.\d{3}$", decimal):
            decimal += "0"  # these three digits are milliseconds, and a fourth keeps them from being a group
        seconds = row.parse(column, decimal)
        if seconds >= _MAX_SECONDS:
            raise row.error(f"{column} is {text!r}, which must be in a smaller unit; write seconds")
        return seconds

    with_dashes = re.sub(r"^(\d{4})[/.](\d\d)[/.]", r"\1-\2-", text)
    try:
        return _unix_time(with_dashes)
    except ValueError:
        raise row.error(
            f"{column} is {text!r}; write seconds, or a time like 2023-11-16 18:15:46.68"
        ) from None


class _Record(msgspec.Struct, gc=False):
    """A line of a JSON trace. Its other keys are skipped unparsed."""

    input_length: _Count
    output_length: _Count
    timestamp: _Time | None = None
    seconds: _Time | None = None
    milliseconds: _Time | None = None


@dataclass(frozen=True)
class _Clock:
    """How a JSON trace tells the time."""

    key: str
    ticks_a_second: int
    is_whole: bool = False  # a fraction would show that the unit was taken for another


_SECONDS = _Clock("seconds", 1)
_MILLISECONDS = _Clock("milliseconds", 1000)
_BAILIAN = _Clock("timestamp", 1)
_MOONCAKE = _Clock("timestamp", 1000, is_whole=True)


class _JsonLines:
    """A file with a JSON object on each line."""

    marks_failures = False

    def __init__(self, stream: TextIO, top: TraceBlock) -> None:
        self._stream = stream
        self._decoder = msgspec.json.Decoder(_Record, strict=False)
        line, text = next(_filled_lines(top))
        self._decode(line, text)
        keys = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        self._clock = _clock_of(set(keys))

    def blocks(self) -> Iterator[TraceBlock]:
        return _blocks(self._stream)

    def parse(self, block: TraceBlock) -> Floats:
        try:
            requests = list(map(self._request, self._decoder.decode_lines(block.text)))
        except (msgspec.DecodeError, FileError):
            requests = [self._parse_line(line, text) for line, text in _filled_lines(block)]
        return np.array(requests, dtype=float).reshape(-1, 3)

    def first_seconds(self, block: TraceBlock) -> float | None:
        first = next(_filled_lines(block), None)
        return None if first is None else self._parse_line(*first)[0]

    def _parse_line(self, line: int, text: str) -> tuple[float, int, int]:
        record = self._decode(line, text)
        try:
            return self._request(record)
        except FileError as error:
            raise FileError(f"line {line}: {error}") from None

    def _decode(self, line: int, text: str) -> _Record:
        try:
            return self._decoder.decode(text)
        except msgspec.ValidationError as error:
            raise FileError(f"line {line}: {error}") from None
        except msgspec.DecodeError as error:
            raise FileError(f"line {line} is not one whole JSON object: {error}") from None

    def _request(self, record: _Record) -> tuple[float, int, int]:
        ticks: float | None = getattr(record, self._clock.key)
        if ticks is None:
            raise FileError(f"expected a number under `{self._clock.key}`")
        if self._clock.is_whole and not ticks.is_integer():
            raise FileError(f"`timestamp` is {ticks}, where Mooncake's is whole, so {_UNCLEAR_UNIT}")
        return ticks / self._clock.ticks_a_second, record.input_length, record.output_length


def _clock_of(keys: set[str]) -> _Clock:
    """Tell from the first request's keys how the file counts time, or raise if they leave it open."""
    for clock in (_SECONDS, _MILLISECONDS):
        if clock.key in keys:
            return clock
    if "timestamp" not in keys:
        raise FileError("its first request has no `timestamp`, `seconds` or `milliseconds`")
    if keys >= {"chat_id", "parent_chat_id"}:
        return _BAILIAN
    if "hash_ids" in keys and keys.isdisjoint({"chat_id", "parent_chat_id", "turn", "type"}):
        return _MOONCAKE
    raise FileError(
        f"has `timestamp`, but its other keys are not Mooncake's or Bailian's, so {_UNCLEAR_UNIT}"
    )


def _filled_lines(block: TraceBlock) -> Iterator[tuple[int, str]]:
    """Yield the lines that are not blank, each after its number."""
    return ((line, text) for line, text in enumerate(block.lines(), block.first_line) if text.strip())
