"""`foredraft simulate length`: how near the length controller comes to the best fixed proposal length."""

from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from foredraft.cli.inputs.files import FileError
from foredraft.cli.output.pages import Page, label
from foredraft.cli.output.terminal import JsonFlag, fail, track
from foredraft.cli.simulate.report import HtmlOption, NoiseOption, SeedOption, SimulationReport

if TYPE_CHECKING:
    from foredraft.cluster.simulation.lengths import LengthRun


def length(
    sweeps: Annotated[
        Path | None, Argument(help="A CSV of sweeps, as `foredraft sweep` writes. Default: published ones.")
    ] = None,
    rounds: Annotated[int, Option(min=1, max=1_000_000)] = 5000,
    batch: Annotated[
        int, Option(min=1, max=1024, help="Requests a round, where the file does not say.")
    ] = 16,
    noise: NoiseOption = 0.05,
    seed: SeedOption = 0,
    html: HtmlOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Run the length controller on each sweep, against the best fixed length in hindsight."""
    from foredraft.cli.simulate.sweep_choice import credit_for, sweeps_in
    from foredraft.cluster.simulation.lengths import simulate_length

    try:
        all_sweeps = sweeps_in(sweeps)
    except FileError as error:
        fail(error)
    runs = [
        simulate_length(sweep, rounds=rounds, batch=sweep.concurrency or batch, noise=noise, seed=seed)
        for sweep in track(all_sweeps, "sweeps")
    ]

    report = _report(runs, credit_for(sweeps) + _assumptions(rounds, batch, noise))
    report.show(as_json)
    if html:
        _page(report, runs).save(html)


def _assumptions(rounds: int, batch: int, noise: float) -> list[str]:
    return [
        f"Each sweep runs {rounds:,} rounds from a cold start, probing included, at its concurrency or "
        f"else {batch}.",
        "The controller sees each request's accepted drafts, drawn from the sweep's per-position shares.",
        f"It sees each round's time, from the sweep's throughput, with {noise:.0%} noise, and acts a round "
        "late.",
        "It chooses among the sweep's lengths and plain decoding. A round is scored at its length's true "
        "rate.",
    ]


def _report(runs: list["LengthRun"], assumptions: list[str]) -> SimulationReport:
    mean_share = fmean(run.share_of_best for run in runs)
    worst_share = min(run.share_of_best for run in runs)
    sweeps = [
        {
            "sweep": run.sweep.name,
            "best_length": run.sweep.best,
            "most_used_length": run.most_used,
            "changes": run.changes,
            "share_of_best": run.share_of_best,
        }
        for run in runs
    ]
    return SimulationReport(
        verdict=f"Share of the best fixed length: mean {mean_share:.4f}, worst {worst_share:.4f}",
        assumptions=assumptions,
        figures={"mean_share_of_best": mean_share, "worst_share_of_best": worst_share, "sweeps": sweeps},
        headings=("sweep", "best length", "most used", "changes", "share of best"),
        rows=[
            (run.sweep.name, run.sweep.best, run.most_used, run.changes, f"{run.share_of_best:.3f}")
            for run in runs
        ],
    )


def _page(report: SimulationReport, runs: list["LengthRun"]) -> Page:
    page = report.start_page("Proposal length, simulated")

    dots = {
        "type": "scatter",
        "mode": "markers",
        "x": [run.share_of_best for run in runs],
        "y": [label(run.sweep.name) for run in runs],
    }
    page.add("h2", "Share of the best fixed length")
    page.figure(
        [dots],
        height=120 + 18 * len(runs),
        yaxis={"autorange": "reversed", "dtick": 1, "type": "category"},
    )

    worst = min(runs, key=lambda run: run.share_of_best)
    page.add("h2", f"Lengths in the worst run: {worst.sweep.name}, whose best is {worst.sweep.best}")
    page.figure(
        [{"y": worst.lengths, "line": {"shape": "hv", "width": 1}}],
        xaxis={"title": {"text": "round"}},
        yaxis={"title": {"text": "proposal length"}},
    )

    page.table(report.headings, report.rows)
    return page
