"""What every command does at the terminal: print results, show progress, and fail with a message.

Text may come from a user, a model or a server, so it goes through `printable` before it is shown.
"""

import io
import json
import sys
from collections.abc import Iterable, Sequence
from typing import Annotated, NoReturn, TypeVar, cast

import typer
from rich.console import Console
from rich.table import Table

Item = TypeVar("Item")
JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

# Neither console reads markup or emoji codes in the text that it is given.
out = Console(markup=False, emoji=False, highlight=False)
err = Console(markup=False, emoji=False, highlight=False, stderr=True)


class Program(typer.Typer):
    """A Typer application that spells out what the locale cannot encode, as Python does on stderr.

    A Typer callback would be too late for this, since the help is printed before any callback runs.
    """

    def __call__(self, *args: object, **kwargs: object) -> object:
        cast(io.TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")
        return super().__call__(*args, **kwargs)


def as_typed(argument: str) -> str:
    """Return an argument or a file's name as text, reading as UTF-8 what the locale could not decode."""
    return argument.encode("utf-8", "surrogateescape").decode("utf-8", "replace")


def printable(text: object) -> str:
    """Return the text with its control characters spelt out, so that a terminal obeys none of them."""
    return "".join(map(_printable_character, str(text)))


def _printable_character(character: str) -> str:
    if character.isprintable() or character == "\n":
        return character
    return character.encode("unicode_escape").decode()


def print_json(value: object) -> None:
    """Print a value as indented JSON."""
    print(json.dumps(value, indent=2))


def print_table(headings: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    """Print a table whose first column is text, aligned left, and whose others are figures, aligned right."""
    table = Table(box=None, pad_edge=False)
    for index, heading in enumerate(headings):
        table.add_column(printable(heading), justify="left" if index == 0 else "right", overflow="fold")
    for row in rows:
        cells = [printable(cell) for cell in row]
        table.add_row(*cells)
    out.print(table)


def track(items: Sequence[Item], description: str) -> Iterable[Item]:
    """Iterate over the items with a progress bar, if there is a terminal to show it."""
    from rich import progress

    return progress.track(items, description, console=err, transient=True, disable=not err.is_terminal)


def fail(message: object) -> NoReturn:
    """Print an error, and end the command with exit code 1."""
    err.print(f"Error: {printable(message)}", soft_wrap=True)
    raise typer.Exit(1)


def numbers(option: str, values: list[str]) -> list[int]:
    """Return the positive integers of an option that may be repeated, or hold a list such as `1,8`."""
    given = " ".join(values)
    words = given.replace(",", " ").split()
    if not words or not all(word.isdecimal() and int(word) > 0 for word in words):
        fail(f"{option} takes numbers from 1 up, such as 1,8, not {given!r}")
    return [int(word) for word in words]
