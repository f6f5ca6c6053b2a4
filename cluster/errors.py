"""Errors that an operator can fix."""

import difflib
from collections.abc import Iterable

import click


class DeployError(click.ClickException, ValueError):
    """A deployment cannot go ahead. As a Click exception, it ends `serve run` with its message alone."""


def suggest(name: str, valid: Iterable[str]) -> str:
    """The nearest valid name, as the end of a sentence."""
    names = sorted(valid)
    (nearest,) = difflib.get_close_matches(name, names, n=1, cutoff=0)
    everything = f" (valid: {', '.join(names)})" if len(names) <= 12 else ""
    return f"did you mean {nearest!r}?{everything}"
