"""A sweep's HTML page: the config to use, three figures for each drafter, and every measurement."""

from collections import defaultdict

from foredraft.cli.output.pages import Page, label
from foredraft.cli.sweep.report import HEADINGS, SweepReport
from foredraft.cli.sweep.settings import PLAIN
from foredraft.cli.sweep.store import Result

_CURVES_HEIGHT = 340  # in pixels, as are the next two
_HEATMAP_MARGINS = 100
_HEATMAP_ROW_HEIGHT = 30

_RED_TO_GREEN = [[0, "#dc2626"], [0.5, "#f8fafc"], [1, "#059669"]]
_WHITE_TO_BLUE = [[0, "#f8fafc"], [1, "#2563eb"]]


def sweep_page(report: SweepReport, verdict: str, config_text: str) -> Page:
    """Return the page of a sweep. `verdict` names the fastest setting, and `config_text` deploys it."""
    page = Page(f"Sweep of {report.model}")
    page.add("p", f"Measured on {report.results[0].hardware}, greedy, with prefill included. {verdict}")
    page.add("pre", config_text)

    results_by_drafter: dict[str, list[Result]] = defaultdict(list)
    for result in report.results:
        if result.setting != PLAIN:
            results_by_drafter[result.setting.drafter].append(result)
    for drafter, results in results_by_drafter.items():
        page.add("h2", drafter)
        _plot_drafter(page, report, results)

    page.add("h2", "Every measurement")
    page.table(HEADINGS, report.table())
    return page


def _plot_drafter(page: Page, report: SweepReport, results: list[Result]) -> None:
    """Add one drafter's figures. Each has a series for every workload and concurrency."""
    lengths = sorted({result.setting.length for result in results})
    speed_ups: dict[str, list[float]] = defaultdict(list)  # by series, one for each of `lengths`
    acceptance: dict[str, list[float]] = {}  # by series, one for each position of the longest proposal
    for result in sorted(results, key=lambda result: result.setting.length):
        series = label(f"{result.workload}, concurrency {result.concurrency}")
        speed_ups[series].append(report.speed_up(result))
        acceptance[series] = result.per_position  # the longest comes last, and stays

    _plot_speed_up_curves(page, lengths, speed_ups)
    _plot_heatmap(
        page,
        speed_ups,
        style={"x": lengths, "colorscale": _RED_TO_GREEN, "zmid": 1, "texttemplate": "%{z:.2f}x"},
        xaxis={"title": {"text": "speed-up, by proposal length"}, "type": "category"},
    )
    _plot_heatmap(
        page,
        acceptance,
        style={"x0": 1, "colorscale": _WHITE_TO_BLUE, "zmin": 0, "zmax": 1, "texttemplate": "%{z:.0%}"},
        xaxis={"title": {"text": f"accepted at each position, at length {lengths[-1]}"}, "dtick": 1},
    )


def _plot_speed_up_curves(page: Page, lengths: list[int], speed_ups: dict[str, list[float]]) -> None:
    """Add a curve for each series. It starts at plain decoding, which is length 0 and a speed-up of 1."""
    ticks = [0, *lengths]
    page.figure(
        [
            {"name": series, "x": ticks, "y": [1, *values], "mode": "lines+markers"}
            for series, values in speed_ups.items()
        ],
        _CURVES_HEIGHT,
        xaxis={"title": {"text": "proposal length"}, "tickvals": ticks},
        yaxis={"title": {"text": "speed-up"}, "ticksuffix": "x"},
        showlegend=True,
    )


def _plot_heatmap(
    page: Page, rows: dict[str, list[float]], style: dict[str, object], xaxis: dict[str, object]
) -> None:
    """Add a heatmap with a row for each series. `style` and `xaxis` hold Plotly's own keys."""
    heatmap = {
        "type": "heatmap",
        "y": list(rows),
        "z": list(rows.values()),
        "showscale": False,
        "xgap": 2,
        "ygap": 2,
        **style,
    }
    page.figure(
        [heatmap],
        _HEATMAP_MARGINS + _HEATMAP_ROW_HEIGHT * len(rows),
        xaxis={**xaxis, "showgrid": False},
        yaxis={"type": "category", "autorange": "reversed", "showgrid": False},
    )
