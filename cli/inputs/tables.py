"""Read CSV files as people and spreadsheets save them.

The header may follow a title, and may be repeated. Cells may be separated by commas, semicolons, tabs or
bars. Case, spaces and punctuation in a column's name do not matter, and unknown columns are ignored.
"""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from foredraft.cli.inputs.files import FileError
from foredraft.cli.inputs.numbers import NumberError, parse_number

_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 100  # how far down the header is looked for


@dataclass(frozen=True, slots=True)
class Row:
    """One row of a table. Its errors name its line."""

    cells: dict[str, str]  # by column, without the empty ones
    line: int
    decimal_comma: bool  # the delimiter is not a comma, so a comma in a number may be its decimal mark

    def text(self, column: str) -> str:
        """Return a cell, which is empty if the file has no such column."""
        return self.cells.get(column, "")

    def number(self, column: str) -> float:
        """Return a cell as a number from 0 up."""
        return self.parse(column, self.text(column))

    def integer(self, column: str) -> int:
        """Return a cell as a whole number from 0 up."""
        return int(self.parse(column, self.text(column), whole=True))

    def parse(self, column: str, text: str, whole: bool = False) -> float:
        """Return the number in `text`, which is all or part of the cell in `column`."""
        try:
            return parse_number(text, whole=whole, decimal_comma=self.decimal_comma)
        except NumberError as error:
            raise self.error(f"{column} {error}") from None

    def error(self, message: str) -> FileError:
        """Return an error about this row, for the caller to raise."""
        return FileError(f"line {self.line}: {message}")


@dataclass(frozen=True)
class _Header:
    line: int  # from 1
    delimiter: str
    names: list[str]  # of the column in each place, or empty where it is unknown


class _ColumnNames:
    """Tells which column a header's cell stands for."""

    def __init__(self, columns: Mapping[str, Sequence[str]]) -> None:
        self._by_spelling: dict[str, str] = {}
        for name, other_spellings in columns.items():
            for spelling in (name, *other_spellings):
                self._by_spelling[_normalise(spelling)] = name

    def of(self, cells: list[str]) -> list[str]:
        return [self._by_spelling.get(_normalise(cell), "") for cell in cells]


def read_rows(text: str, columns: Mapping[str, Sequence[str]], needed: Sequence[str]) -> Iterator[Row]:
    """Yield the rows below the header, without the empty ones.

    `columns` gives the name of each column to read, with its other spellings. The header is the first line
    that has all those in `needed`.
    """
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # a prompt may be longer than the default
    lines = io.StringIO(text, newline="").readlines()
    column_names = _ColumnNames(columns)
    header = _find_header(lines, column_names, needed)
    for name in columns:
        if header.names.count(name) > 1:
            raise FileError(f"has two columns for `{name}`")

    reader = csv.reader(lines[header.line :], delimiter=header.delimiter, skipinitialspace=True)
    for raw_cells in reader:
        line = header.line + reader.line_num
        cells = [cell.replace("\r\n", "\n").strip() for cell in raw_cells]
        if any(cells[len(header.names) :]):
            raise FileError(
                f"line {line} has more cells than the header; quote any cell that holds {header.delimiter!r}"
            )
        by_column = {name: cell for name, cell in zip(header.names, cells, strict=False) if name and cell}
        repeats_header = column_names.of(cells) == header.names
        if by_column and not repeats_header:
            yield Row(by_column, line, decimal_comma=header.delimiter != ",")


def _find_header(lines: list[str], column_names: _ColumnNames, needed: Sequence[str]) -> _Header:
    """Return the first line that has every needed column, or raise with what the nearest one lacks."""
    fewest_missing = list(needed)
    for number, line in enumerate(lines[:_MAX_TITLE_LINES], 1):
        splits = {delimiter: _split(line, delimiter) for delimiter in _DELIMITERS}
        most_cells_first = sorted(splits, key=lambda delimiter: len(splits[delimiter]), reverse=True)
        for delimiter in most_cells_first:
            names = column_names.of(splits[delimiter])
            missing = [name for name in needed if name not in names]
            if not missing:
                return _Header(number, delimiter, names)
            fewest_missing = min(fewest_missing, missing, key=len)
    quoted = " or ".join(f"`{name}`" for name in fewest_missing)
    raise FileError(f"has no column named {quoted}")


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _normalise(name: str) -> str:
    """Return only the letters and digits of a column's name, in lower case."""
    return re.sub(r"[\W_]", "", name.lower())
