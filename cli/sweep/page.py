"""A sweep's HTML page: the config to use, three figures for each drafter, and every measurement."""

from collections import defaultdict
from collections.abc import Sequence

from foredraft.cli.output.pages import Page, label
from foredraft.cli.sweep.report import HEADINGS, INTERVAL_NOTE, SweepReport
from foredraft.cli.sweep.settings import PLAIN
from foredraft.cli.sweep.store import Result
from foredraft.cli.sweep.uncertainty import Measured
from foredraft.cli.sweep.verdict import STANDING_HEADINGS

_CURVES_HEIGHT = 340  # in pixels, as are the next two
_HEATMAP_MARGINS = 100
_HEATMAP_ROW_HEIGHT = 30

_NO_BAR = "unknown"  # Plotly skips what is no number, but would draw a null as an error of 0

_RED_TO_GREEN = [[0, "#dc2626"], [0.5, "#f8fafc"], [1, "#059669"]]
_WHITE_TO_BLUE = [[0, "#f8fafc"], [1, "#2563eb"]]


def sweep_page(
    report: SweepReport, verdict: str, config_text: str, standings: Sequence[Sequence[object]] = ()
) -> Page:
    """Return the page of a sweep. `verdict` explains `standings`, and the choice of `config_text`."""
    page = Page(f"Sweep of {report.model}")
    page.add("p", f"Measured on {report.results[0].hardware}, greedy, with prefill included.")
    page.add("p", INTERVAL_NOTE)
    page.table(STANDING_HEADINGS, standings)
    page.add("p", verdict)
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
    estimates: dict[str, list[Measured]] = defaultdict(list)  # the same, with their intervals
    acceptance: dict[str, list[float]] = {}  # by series, one for each position of the longest proposal
    for result in sorted(results, key=lambda result: result.setting.length):
        series = label(f"{result.workload}, concurrency {result.concurrency}")
        speed_ups[series].append(report.speed_up(result))
        estimates[series].append(report.ratio(result, PLAIN))
        acceptance[series] = result.per_position  # the longest comes last, and stays

    _plot_speed_up_curves(page, lengths, estimates)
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


def _plot_speed_up_curves(page: Page, lengths: list[int], speed_ups: dict[str, list[Measured]]) -> None:
    """Add a curve for each series. It starts at plain decoding, which is length 0 and a speed-up of 1."""
    ticks = [0, *lengths]
    page.figure(
        [_curve(series, ticks, [Measured(1, None), *estimates]) for series, estimates in speed_ups.items()],
        _CURVES_HEIGHT,
        xaxis={"title": {"text": "proposal length"}, "tickvals": ticks},
        yaxis={"title": {"text": "speed-up"}, "ticksuffix": "x"},
        showlegend=True,
    )


def _curve(series: str, lengths: list[int], speed_ups: list[Measured]) -> dict[str, object]:
    """Return Plotly's series for these speed-ups, with a bar for each interval that is known."""
    above = [_NO_BAR if each.high is None else each.high - each.value for each in speed_ups]
    below = [_NO_BAR if each.low is None else each.value - each.low for each in speed_ups]
    return {
        "name": series,
        "x": lengths,
        "y": [each.value for each in speed_ups],
        "error_y": {"type": "data", "array": above, "arrayminus": below, "thickness": 1},
        "mode": "lines+markers",
    }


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
