"""Errors that an operator can fix."""

import difflib
from collections.abc import Iterable

import click

_MOST_NAMES_LISTED = 12


class DeployError(click.ClickException, ValueError):
    """The reason that a deployment cannot go ahead.

    It is a Click exception, so that it ends `serve run` with its message and no traceback.
    """


class PassingError(DeployError):
    """A reason that may pass without any change to the config, such as a hub that does not answer."""


def suggest(name: str, valid: Iterable[str]) -> str:
    """Return the end of an error message, which gives the nearest valid name and, if they are few, all."""
    names = sorted(valid)
    (nearest,) = difflib.get_close_matches(name, names, n=1, cutoff=0)
    suggestion = f"did you mean {nearest!r}?"
    if len(names) <= _MOST_NAMES_LISTED:
        suggestion += f" (valid: {', '.join(names)})"
    return suggestion
