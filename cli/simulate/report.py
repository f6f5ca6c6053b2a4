"""What the three simulations share: their common options, and a report that says it is simulated."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

from foredraft.cli.output.pages import Page
from foredraft.cli.output.terminal import out, print_json, print_table, printable

HtmlOption = Annotated[Path | None, Option("--html", help="Also write plots to this file.")]
NoiseOption = Annotated[
    float, Option(min=0, max=0.5, help="Standard deviation of a round's time, as a share.")
]
SweepWordsOption = Annotated[
    str | None, Option("--sweep", help="Words of the sweep that gives the costs. Default: the median.")
]
SeedOption = Annotated[int, Option(min=0)]

_PREFACE = "Simulated, not measured. It assumes:"


@dataclass(frozen=True)
class SimulationReport:
    """The result of a simulation. Every form of it is labelled as simulated, and lists the assumptions."""

    verdict: str  # the result in one line, without a full stop
    assumptions: list[str]
    figures: Mapping[str, object]  # the result for `--json`
    headings: Sequence[str] = ()  # of a table, if there is one
    rows: Sequence[Sequence[object]] = ()

    def show(self, as_json: bool) -> None:
        """Print the report."""
        if as_json:
            print_json({"simulated": True, **self.figures, "assumptions": self.assumptions})
            return
        out.print(_PREFACE)
        for assumption in self.assumptions:
            out.print(printable(f"- {assumption}"))
        out.print()
        if self.headings:
            print_table(self.headings, self.rows)
        out.print(printable(f"\n{self.verdict} (simulated)."))

    def start_page(self, title: str) -> Page:
        """Return a page that opens with the verdict and the assumptions, for the caller to add plots to."""
        page = Page(title)
        page.add("p", f"{self.verdict}. {_PREFACE}")
        page.bullets(self.assumptions)
        return page
