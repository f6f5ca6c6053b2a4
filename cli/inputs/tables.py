"""Read CSV files as people and spreadsheets save them.

The header may follow a title, and may be repeated. Cells may be separated by commas, semicolons, tabs or
bars. Case, spaces and punctuation in a column's name do not matter, and unknown columns are ignored.
"""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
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


class MissingColumnsError(FileError):
    """No line is the header. `columns` are those that the nearest one lacks."""

    def __init__(self, columns: Sequence[str]) -> None:
        quoted = " or ".join(f"`{name}`" for name in columns)
        super().__init__(f"has no column named {quoted}")
        self.columns = columns


class _ColumnNames:
    """Tells which column a header's cell stands for."""

    def __init__(self, columns: Mapping[str, Sequence[str]]) -> None:
        self._by_spelling: dict[str, str] = {}
        for name, other_spellings in columns.items():
            for spelling in (name, *other_spellings):
                self._by_spelling[_normalise(spelling)] = name

    def of(self, cells: list[str]) -> list[str]:
        return [self._by_spelling.get(_normalise(cell), "") for cell in cells]


@dataclass(frozen=True)
class TableHeader:
    """The line that names a table's columns, which says how to read the lines below it."""

    line: int  # from 1
    delimiter: str
    names: list[str]  # of the column in each place, or empty where it is unknown
    _column_names: _ColumnNames

    def rows(self, lines: Iterable[str], first_line: int) -> Iterator[Row]:
        """Yield the rows in some lines below the header, without the empty ones."""
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True)
        for raw_cells in reader:
            line = first_line + reader.line_num - 1
            cells = [cell.replace("\r\n", "\n").strip() for cell in raw_cells]
            if any(cells[len(self.names) :]):
                raise FileError(
                    f"line {line} has more cells than the header; quote any cell that holds "
                    f"{self.delimiter!r}"
                )
            by_column = {name: cell for name, cell in zip(self.names, cells, strict=False) if name and cell}
            repeats_header = self._column_names.of(cells) == self.names
            if by_column and not repeats_header:
                yield Row(by_column, line, decimal_comma=self.delimiter != ",")


def read_rows(text: str, columns: Mapping[str, Sequence[str]], needed: Sequence[str]) -> Iterator[Row]:
    """Yield the rows below the header, without the empty ones. The arguments are those of `find_header`."""
    allow_cells_of(len(text))
    lines = io.StringIO(text, newline="").readlines()
    header = find_header(lines, columns, needed)
    yield from header.rows(lines[header.line :], first_line=header.line + 1)


def allow_cells_of(characters: int) -> None:
    """Raise the `csv` module's limit on a cell, since a prompt may be longer than its default."""
    csv.field_size_limit(max(csv.field_size_limit(), characters))


def find_header(
    lines: Sequence[str], columns: Mapping[str, Sequence[str]], needed: Sequence[str]
) -> TableHeader:
    """Return the first line that has all the columns in `needed`, or raise `MissingColumnsError`.

    `columns` gives the name of each column to read, with its other spellings.
    """
    column_names = _ColumnNames(columns)
    fewest_missing = list(needed)
    for number, line in enumerate(lines[:_MAX_TITLE_LINES], 1):
        splits = {delimiter: _split(line, delimiter) for delimiter in _DELIMITERS}
        most_cells_first = sorted(splits, key=lambda delimiter: len(splits[delimiter]), reverse=True)
        for delimiter in most_cells_first:
            names = column_names.of(splits[delimiter])
            missing = [name for name in needed if name not in names]
            if not missing:
                _refuse_repeats(names)
                return TableHeader(number, delimiter, names, column_names)
            fewest_missing = min(fewest_missing, missing, key=len)
    raise MissingColumnsError(fewest_missing)


def _refuse_repeats(names: list[str]) -> None:
    for name in names:
        if name and names.count(name) > 1:
            raise FileError(f"has two columns for `{name}`")


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _normalise(name: str) -> str:
    """Return only the letters and digits of a column's name, in lower case."""
    return re.sub(r"[\W_]", "", name.lower())
