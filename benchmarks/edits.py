"""Prompts that ask for a small change to a function, so that the reply mostly repeats the prompt."""

import argparse
import ast
from pathlib import Path

from foredraft.cli.inputs.prompts import Conversation, read_prompts
from tests.support.source import ROOT

_SHORTEST = 350  # characters
_LONGEST = 700
_REQUESTS = (
    "Give the function below the name `{name}_checked`, and change nothing else.",
    "Make the function below print its own name before it does anything else.",
)


def add_edits_option(parser: argparse.ArgumentParser) -> None:
    """Give a benchmark the option `--edits`."""
    parser.add_argument("--edits", type=Path, help="a file of code edits; default: edits of Foredraft's code")


def edit_prompts(file: Path | None) -> list[Conversation]:
    """Return the prompts of a file, or else some that are made from the functions of Foredraft's commands."""
    if file is not None:
        return read_prompts(file)
    prompts: list[Conversation] = []
    for path in sorted((ROOT / "cli").rglob("*.py")):
        text = path.read_text("utf-8")
        for node in ast.parse(text).body:
            source = ast.get_source_segment(text, node) or ""
            if isinstance(node, ast.FunctionDef) and _SHORTEST <= len(source) <= _LONGEST:
                request = _REQUESTS[len(prompts) % len(_REQUESTS)].format(name=node.name)
                content = f"{request} Write out all of it.\n\n```python\n{source}\n```"
                prompts.append([{"role": "user", "content": content}])
    return prompts
