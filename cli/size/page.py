"""The page of `foredraft size`: each way's range, and the costs that it rests on."""

from foredraft.cli.output.pages import Page, PlotlyObject, label
from foredraft.cli.size.answer import SizedWay
from foredraft.cli.size.report import HEADINGS, SizeReport, name_of, units_of


def build_page(report: SizeReport) -> Page:
    page = Page("How many GPUs, simulated")
    page.add("p", report.verdict)
    page.table(HEADINGS, report.rows)
    page.bullets(report.findings)

    able = [sized for sized in report.ways if sized.likely is not None]
    if able:
        page.add("h2", "GPUs, with their range" if able[0].way.gpus else "Replicas, with their range")
        if any(sized.most is None for sized in able):
            page.add("p", "A range that has no upper end is drawn only as far as its bar.")
        page.figure([_bars(able)], height=100 + 45 * len(able), yaxis={"autorange": "reversed"})

    page.add("h2", "A request's time for each token, without prefills")
    page.add("p", "Dots are measured batch sizes. Beyond the first and the last, a line is extrapolated.")
    page.figure(
        [_pace_curve(sized) for sized in report.ways if not sized.is_a_bound],
        xaxis={"title": {"text": "batch size"}, "type": "log"},
        yaxis={"title": {"text": "ms"}, "type": "log"},
    )
    page.add("h2", "It assumes")
    page.bullets(report.assumptions)
    return page


def _bars(ways: list[SizedWay]) -> PlotlyObject:
    return {
        "type": "bar",
        "orientation": "h",
        "y": [label(name_of(sized)) for sized in ways],
        "x": [sized.units for sized in ways],
        "error_x": {
            "symmetric": False,
            "array": [(units_of(sized.most) or sized.units) - sized.units for sized in ways],
            "arrayminus": [sized.units - (units_of(sized.fewest) or sized.units) for sized in ways],
        },
    }


def _pace_curve(sized: SizedWay) -> PlotlyObject:
    batches = list(range(1, sized.max_batch + 1))
    least, greatest = sized.speeds.measured_batches or (0, 0)
    is_measured = [batch in sized.speeds.throughputs and least <= batch <= greatest for batch in batches]
    return {
        "name": label(name_of(sized)),
        "mode": "lines+markers",
        "x": batches,
        "y": (1e3 * sized.speeds.pace(sized.max_batch)).round(3).tolist(),
        "marker": {"size": [8 * each for each in is_measured], "line": {"width": 0}},
    }
