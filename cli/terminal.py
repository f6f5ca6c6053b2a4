"""Printing text that came from a user, a model or a server."""

import json
from typing import Annotated, Any, NoReturn

import typer
from rich.console import Console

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


def fail(message: object) -> NoReturn:
    err.print(f"Error: {printable(message)}", soft_wrap=True)
    raise typer.Exit(1)
