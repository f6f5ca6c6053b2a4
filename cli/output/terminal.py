"""Printing text that came from a user, a model or a server."""

import json
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, NoReturn, TypeVar

import typer
from rich.console import Console
from rich.table import Table

Item = TypeVar("Item")
JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

out = Console(markup=False, emoji=False, highlight=False)
err = Console(markup=False, emoji=False, highlight=False, stderr=True)


def printable(text: object) -> str:
    """The text with its control characters spelt out, so that a terminal obeys none of them."""
    return "".join(
        c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in str(text)
    )


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_table(headings: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    """The first column is text, and the rest are figures."""
    table = Table(box=None, pad_edge=False)
    for index, heading in enumerate(headings):
        table.add_column(printable(heading), justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    out.print(table)


def track(items: Sequence[Item], description: str) -> Iterable[Item]:
    """With a progress bar, if there is a terminal to show it."""
    from rich import progress

    return progress.track(items, description, console=err, transient=True, disable=not err.is_terminal)


def fail(message: object) -> NoReturn:
    err.print(f"Error: {printable(message)}", soft_wrap=True)
    raise typer.Exit(1)


def numbers(option: str, values: list[str]) -> list[int]:
    words = [word for value in values for word in value.replace(",", " ").split()]
    if not words or not all(word.isdecimal() and int(word) > 0 for word in words):
        fail(f"{option} takes numbers from 1 up, such as 1,8, not {' '.join(values)!r}")
    return [int(word) for word in words]
