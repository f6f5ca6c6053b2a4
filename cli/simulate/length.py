"""`foredraft simulate length`."""

from pathlib import Path
from statistics import fmean
from typing import Annotated

import typer

from foredraft.cli.inputs.tables import FileError
from foredraft.cli.output.pages import label
from foredraft.cli.output.terminal import JsonFlag, fail, track
from foredraft.cli.simulate.report import HtmlOption, NoiseOption, SeedOption, show, start_page


def length(
    sweeps: Annotated[Path, typer.Argument(help="A CSV of sweeps, such as `foredraft sweep` writes.")],
    rounds: Annotated[int, typer.Option(min=1, max=1_000_000)] = 5000,
    batch: Annotated[
        int, typer.Option(min=1, max=1024, help="Requests a round, where the file does not say.")
    ] = 16,
    noise: NoiseOption = 0.05,
    seed: SeedOption = 0,
    html: HtmlOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Run the length controller on each sweep, against the best fixed length in hindsight."""
    from foredraft.cli.inputs.measurements import read_sweeps
    from foredraft.cluster.simulation.lengths import simulate_length

    try:
        found = read_sweeps(sweeps)
    except FileError as error:
        fail(error)
    runs = [
        simulate_length(sweep, rounds, sweep.concurrency or batch, noise, seed)
        for sweep in track(found, "sweeps")
    ]
    shares = [run.share_of_best for run in runs]
    assumptions = [
        f"Each sweep runs {rounds:,} rounds from a cold start, probing included, at its concurrency or "
        f"else {batch}.",
        "The controller sees each request's accepted drafts, drawn from the sweep's per-position shares.",
        f"It sees each round's time, from the sweep's throughput, with {noise:.0%} noise, and acts a round "
        "late.",
        "It chooses among the sweep's lengths and plain decoding. A round is scored at its length's true "
        "rate.",
    ]
    rows = [
        {
            "sweep": run.sweep.name,
            "best_length": run.sweep.best,
            "most_used_length": run.most_used,
            "changes": run.changes,
            "share_of_best": run.share_of_best,
        }
        for run in runs
    ]
    headings = ("sweep", "best length", "most used", "changes", "share of best")
    table = [(*list(row.values())[:-1], f"{row['share_of_best']:.3f}") for row in rows]
    verdict = f"Share of the best fixed length: mean {fmean(shares):.4f}, worst {min(shares):.4f}"
    result = {"mean_share_of_best": fmean(shares), "worst_share_of_best": min(shares), "sweeps": rows}
    show(result, assumptions, [headings, *table], verdict, as_json)
    if html:
        page, worst = (
            start_page("Proposal length, simulated", assumptions, verdict),
            runs[shares.index(min(shares))],
        )
        page.add("h2", "Share of the best fixed length")
        dots = {
            "type": "scatter",
            "mode": "markers",
            "x": shares,
            "y": [label(run.sweep.name) for run in runs],
        }
        page.figure(
            [dots], 120 + 18 * len(runs), yaxis={"autorange": "reversed", "dtick": 1, "type": "category"}
        )
        page.add("h2", f"Lengths in the worst run: {worst.sweep.name}, whose best is {worst.sweep.best}")
        line = {"y": worst.lengths, "line": {"shape": "hv", "width": 1}}
        page.figure([line], xaxis={"title": {"text": "round"}}, yaxis={"title": {"text": "proposal length"}})
        page.table(headings, table)
        page.save(html)
