"""What the simulations' reports share."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from foredraft.cli.output.pages import Page
from foredraft.cli.output.terminal import out, print_json, print_table, printable

HtmlOption = Annotated[Path | None, typer.Option("--html", help="Also write plots to this file.")]
NoiseOption = Annotated[
    float, typer.Option(min=0, max=0.5, help="Standard deviation of a round's time, as a share.")
]
SeedOption = Annotated[int, typer.Option(min=0)]
_LABEL = "Simulated, not measured."


def show(
    result: dict[str, Any],
    assumptions: list[str],
    table: Sequence[Sequence[object]],
    verdict: str,
    as_json: bool,
) -> None:
    if as_json:
        print_json({"simulated": True, **result, "assumptions": assumptions})
        return
    out.print(printable("\n".join([f"{_LABEL} It assumes:", *(f"- {line}" for line in assumptions), ""])))
    if table:
        print_table(table[0], table[1:])
    out.print(printable(f"\n{verdict} (simulated)."))


def start_page(title: str, assumptions: list[str], verdict: str) -> Page:
    page = Page(title)
    page.add("p", f"{verdict}. {_LABEL} It assumes:")
    page.bullets(assumptions)
    return page
