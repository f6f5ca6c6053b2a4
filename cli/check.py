"""`foredraft check`."""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text

from foredraft.cli.configs import AppOption, ConfigArgument, read_config
from foredraft.cli.terminal import JsonFlag, out, print_json, printable
from foredraft.cluster.errors import DeployError
from foredraft.drafters.pair import Pair
from foredraft.drafters.review import Review, review


def _draw(result: Review) -> None:
    by_reason: dict[str, list[str]] = {}
    for name, reason in result.skipped.items():
        by_reason.setdefault(reason, []).append(name)
    lines = [("passed", "green", ", ".join(result.passed))] * bool(result.passed)
    lines += [("skipped", "dim", f"{', '.join(names)}: {reason}") for reason, names in by_reason.items()]
    lines += [("note", "yellow", advice) for advice in result.advice]
    lines += [("problem", "red", problem) for problem in result.problems]
    for label, colour, text in lines:
        out.print(Text(f"{label:<8}", colour), printable(text), soft_wrap=True)


def check(
    config: ConfigArgument,
    offline: Annotated[
        bool, typer.Option("--offline", help="Download nothing, and say what that skips.")
    ] = False,
    app: AppOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Check that a config's target and drafter fit each other, from their headers alone."""
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    disable_progress_bars()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        result = review(Pair.open(read_config(config, app), Path.cwd(), offline))
    except DeployError as error:
        result = Review(problems=str(error).splitlines())
    if as_json:
        print_json({"ok": not result.problems, **asdict(result)})
    else:
        _draw(result)
    raise typer.Exit(bool(result.problems))
