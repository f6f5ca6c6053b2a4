"""Read text and CSV files as people and spreadsheets save them."""

import codecs
import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path


class FileError(ValueError):
    pass


@contextmanager
def reading(path: Path) -> Iterator[str]:
    """The file's text. An error in the block gets the file's name."""
    try:
        yield _decode(path.read_bytes())
    except OSError as error:
        raise FileError(f"{path}: {error.strerror}") from None
    except (FileError, csv.Error) as error:
        raise FileError(f"{path}: {error}") from None


def _decode(data: bytes) -> str:
    try:
        text = data.decode(
            "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
        )
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise FileError(f"line {line} is not UTF-8; save the file as UTF-8") from None
    if "\0" in text:
        raise FileError("is not a text file; save it as UTF-8")
    return text.removesuffix("\x1a")


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


class Row(dict[str, str]):
    line = 0
    decimal_comma = False  # the delimiter is not a comma, so a comma in a number may be its decimal mark

    def error(self, message: str) -> FileError:
        return FileError(f"line {self.line}: {message}")

    def number(self, column: str, text: str | None = None, whole: bool = False) -> float:
        """Not negative. With `whole`, an integer, in which a mark before three digits can only group them."""
        given = self.get(column, "") if text is None else text
        text = re.sub(r"[\s']", "", given)
        percent, text = text.endswith("%"), text.removesuffix("%").removeprefix("+")
        if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?", text) and (
            whole or "." in text or not self.decimal_comma
        ):
            text = text.replace(",", "")
        elif re.fullmatch(r"[1-9]\d{0,2}(\.\d{3})+(,\d+)?", text) and (whole or "," in text):
            text = text.replace(".", "")
        elif re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", text) and self.decimal_comma:
            raise self.error(
                f"{column} {given!r} may have a decimal or a thousands mark; write it without grouping, in "
                "a file with commas between cells"
            )
        text = text.replace(",", ".")
        if not re.fullmatch(r"(\d{1,18}\.?\d*|\.\d+)([eE][-+]?\d{1,2})?", text) or (
            whole and float(text) % 1
        ):
            raise self.error(f"{column} is {given!r}, not a {'whole ' * whole}number from 0 up")
        return float(text) / (100 if percent else 1)


def read_rows(text: str, columns: Mapping[str, Sequence[str]], needed: Sequence[str]) -> Iterator[Row]:
    """The rows below the header, which may follow a title. `columns` gives each name's other spellings."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    spellings = {_letters(other): name for name, others in columns.items() for other in (name, *others)}
    lines = io.StringIO(text, newline="").readlines()
    skipped, mark, header = _find_header(lines, spellings, needed)
    names = [spellings.get(_letters(cell), "") for cell in header]
    if twice := [name for name in columns if names.count(name) > 1]:
        raise FileError(f"has two columns for `{twice[0]}`")
    reader = csv.reader(lines[skipped + 1 :], delimiter=mark, skipinitialspace=True)
    for cells in reader:
        cells = [cell.replace("\r\n", "\n").strip() for cell in cells]
        row = Row({name: cell for name, cell in zip(names, cells, strict=False) if name and cell})
        row.line, row.decimal_comma = skipped + 1 + reader.line_num, mark != ","
        if any(cells[len(names) :]):
            raise FileError(
                f"line {row.line} has more cells than the header; quote any cell that holds {mark!r}"
            )
        if row and [spellings.get(_letters(cell), "") for cell in cells] != names:
            yield row


def _find_header(
    lines: list[str], spellings: Mapping[str, str], needed: Sequence[str]
) -> tuple[int, str, list[str]]:
    absent = list(needed)
    for number, line in enumerate(lines[:100]):
        options = [
            (next(csv.reader([line], delimiter=mark, skipinitialspace=True), []), mark) for mark in ",;\t|"
        ]
        for cells, mark in sorted(options, key=lambda option: -len(option[0])):
            found = {spellings.get(_letters(cell)) for cell in cells}
            absent = min(absent, [name for name in needed if name not in found], key=len)
            if not absent:
                return number, mark, cells
    raise FileError(f"has no column named {' or '.join(f'`{name}`' for name in absent)}")
