"""Traces as one HTML page."""

from collections.abc import Iterator, Sequence, Sized
from typing import NamedTuple

from foredraft.cli.output.pages import Page, PlotlyObject, label
from foredraft.cli.trace import wording
from foredraft.telemetry.analysis.groups import GroupSummary
from foredraft.telemetry.analysis.passages import Passage
from foredraft.telemetry.analysis.summary import PHASES, ReplicaSummary, Summary
from foredraft.telemetry.analysis.timeline import TOKEN_KINDS, Timeline, TimelineStep
from foredraft.telemetry.positions import MAX_POSITIONS

_PHASE_COLOURS = {
    "queue": "#94a3b8",
    "prefill": "#9333ea",
    "draft": "#ea580c",
    "transfer": "#eab308",
    "verify": "#2563eb",
    "other": "#cbd5e1",
}
_WHITE = "#f8fafc"
_GREEN = "#059669"
_RED = "#fecaca"
_REPLICA_AXIS = {"type": "category", "autorange": "reversed"}
_MAX_REQUESTS = 8  # of one trace
_BAR_GAP = 0.1  # of a row
_LABEL_CHARACTERS = 32
_DENSE_ROUNDS = 300  # from this many, a heatmap has no room for gaps between its columns


class _Bar(NamedTuple):
    """One phase of one step, in a waterfall."""

    phase: str
    row: float  # of its middle
    start: float
    seconds: float
    rows: int = 1  # that it covers, which are several for merged rounds


def summary_page(summary: Summary, slowest: Timeline | None, notes: Sequence[str] = ()) -> Page:
    """Return a page about all the requests, which ends with the slowest one round by round."""
    page = Page("Foredraft traces")
    page.add("p", wording.describe_summary(summary))
    if notes:
        page.bullets(notes)
    if summary["by"] is not None:
        page.add("h2", wording.describe_groups(summary))
        _add_groups(page, wording.shown_groups(summary))
        page.table((summary["by"], *wording.GROUP_HEADINGS), wording.group_rows(summary))
    if summary["replicas"]:
        _add_time_shares(page, summary["replicas"])
        _add_acceptance(page, summary["replicas"])
    page.add("h2", "The slowest requests")
    page.table(wording.SLOWEST_HEADINGS, wording.slowest_rows(summary))
    page.add("h2", "The likeliest cause of each")
    page.bullets(wording.slowest_causes(summary))
    if slowest is not None:
        _add_request(page, "The slowest, round by round", slowest)
    return page


def trace_page(requests: list[Timeline], passages: Sequence[Passage] = ()) -> Page:
    """Return a page that shows the requests of one trace round by round, the slowest first."""
    page = Page(f"Trace {requests[0]['trace_id'] if requests else passages[0]['trace_id']}")
    slowest_first = sorted(requests, key=lambda request: request["seconds"], reverse=True)
    for request in slowest_first[:_MAX_REQUESTS]:
        _add_request(page, "Round by round", request)
    for passage in sorted(passages, key=lambda each: each["seconds"], reverse=True)[:_MAX_REQUESTS]:
        heading, *steps = wording.describe_passage(passage)
        page.add("h2", heading)
        page.bullets(steps)
    return page


def _figure_height(rows: Sized) -> int:
    """Return the height, in pixels, of a figure with a row for each replica or group."""
    return 90 + 30 * len(rows)


def _add_groups(page: Page, groups: list[GroupSummary]) -> None:
    """Add three bar charts side by side, with a row for each group: acceptance, speed and SLO attainment."""
    rows = list(range(len(groups)))  # and not their names, since two may be spelt alike once shortened
    names = [label(_shortened(wording.group_name(group))) for group in groups]
    columns = [
        ([group["mean_accepted_length"] for group in groups], "%{x:.2f}", _GREEN),
        ([group["tokens_per_second"] for group in groups], "%{x:.1f}", _PHASE_COLOURS["verify"]),
        ([group["slo_attainment"] for group in groups], "%{x:.1%}", _PHASE_COLOURS["prefill"]),
    ]
    bars = [
        {
            "type": "bar",
            "orientation": "h",
            "y": rows,
            "x": figures,
            "xaxis": axis,
            "texttemplate": template,
            "hoverinfo": "skip",
            "marker": {"color": colour},
        }
        for axis, (figures, template, colour) in zip(("x", "x2", "x3"), columns, strict=True)
    ]
    page.figure(
        bars,
        _figure_height(groups),
        showlegend=False,
        xaxis=_column_axis("mean accepted length", left=0),
        xaxis2=_column_axis("tokens a second, of one request", left=0.35),
        xaxis3={**_column_axis("SLO attainment", left=0.7), "range": [0, 1]},
        yaxis={"autorange": "reversed", "tickvals": rows, "ticktext": names, "showgrid": False},
    )


def _column_axis(title: str, left: float) -> PlotlyObject:
    """Return the axis of one of three charts, which begins at this share of the figure's width."""
    return {
        "domain": [left, left + 0.3],
        "title": {"text": title},
        "side": "top",
        "showticklabels": False,
        "showgrid": False,
        "zeroline": False,
        "rangemode": "tozero",
    }


def _shortened(name: str) -> str:
    return name if len(name) <= _LABEL_CHARACTERS else name[: _LABEL_CHARACTERS - 1] + "…"


def _add_time_shares(page: Page, replicas: list[ReplicaSummary]) -> None:
    """Add a bar for each replica, divided among the phases."""
    names = [label(replica["replica"]) for replica in replicas]
    bars = [
        {
            "type": "bar",
            "orientation": "h",
            "name": phase,
            "y": names,
            "x": [replica["seconds"][phase] for replica in replicas],
            "marker": {"color": _PHASE_COLOURS[phase]},
        }
        for phase in PHASES
    ]
    page.add("h2", "Where the time went")
    page.figure(
        bars,
        _figure_height(replicas),
        barmode="stack",
        barnorm="percent",
        xaxis={"ticksuffix": "%"},
        yaxis=_REPLICA_AXIS,
    )


def _add_acceptance(page: Page, replicas: list[ReplicaSummary]) -> None:
    """Add a heatmap of each replica's acceptance by position, unless nothing was proposed."""
    longest = max(len(replica["per_position"]) for replica in replicas)
    if longest == 0:
        return
    shares: list[list[float | None]] = []  # [replicas, positions]
    for replica in replicas:
        never_proposed = [None] * (longest - len(replica["per_position"]))
        shares.append([*replica["per_position"], *never_proposed])
    heatmap = {
        "type": "heatmap",
        "z": shares,
        "x": list(range(1, longest + 1)),
        "y": [label(replica["replica"]) for replica in replicas],
        "zmin": 0,
        "zmax": 1,
        "colorscale": [[0, _WHITE], [1, _GREEN]],
        "texttemplate": "%{z:.0%}",
        "showscale": False,
        "xgap": 2,
        "ygap": 2,
    }
    page.add("h2", "Acceptance by position")
    page.figure(
        [heatmap],
        _figure_height(replicas),
        xaxis={"dtick": 1, "showgrid": False},
        yaxis={**_REPLICA_AXIS, "showgrid": False},
    )


def _add_request(page: Page, heading: str, request: Timeline) -> None:
    page.add("h2", heading)
    for line in wording.describe_request(request):
        page.add("p", line)
    merged = sum(step["rounds"] for step in request["steps"] if step["kind"] == "merged_rounds")
    if merged:
        page.add("p", f"{merged:,} of its rounds were merged. A block of those shows the sum of each phase.")
    _add_waterfall(page, request)
    _add_drafts(page, [step for step in request["steps"] if step["kind"] == "round"])
    _add_captured_text(page, request["steps"])


def _add_waterfall(page: Page, request: Timeline) -> None:
    """Add a figure with a row for each step, and in it a bar for each phase at the time that it ran."""
    all_bars = list(_waterfall_bars(request))
    series: list[PlotlyObject] = []
    for phase in PHASES:
        bars = [bar for bar in all_bars if bar.phase == phase]
        if not any(bar.seconds for bar in bars):
            continue
        series.append(
            {
                "type": "bar",
                "orientation": "h",
                "name": phase,
                "marker": {"color": _PHASE_COLOURS[phase]},
                "hovertemplate": "round %{y}",
                "y": [bar.row for bar in bars],
                "width": [bar.rows - _BAR_GAP for bar in bars],
                "base": [bar.start for bar in bars],
                "x": [bar.seconds for bar in bars],
            }
        )
    page.figure(
        series,
        height=min(140 + 7 * len(request["steps"]), 520),
        barmode="overlay",
        xaxis={"title": {"text": "seconds"}},
        yaxis={"title": {"text": "round"}, "autorange": "reversed"},
    )


def _waterfall_bars(request: Timeline) -> Iterator[_Bar]:
    yield _Bar("queue", row=0, start=0, seconds=request["queue_seconds"])
    row = -1
    for step in request["steps"]:
        start = step["start"]
        height = max(step["rounds"], 1)
        middle = row + (1 + height) / 2
        row += height
        if step["kind"] == "prefill":
            yield _Bar("prefill", middle, start, step["seconds"])
            continue
        transfer_start = start + step["draft_seconds"]
        verify_start = start + step["seconds"] - step["verify_seconds"]
        yield _Bar("draft", middle, start, step["draft_seconds"], height)
        yield _Bar("transfer", middle, transfer_start, step["transfer_seconds"], height)
        yield _Bar("verify", middle, verify_start, step["verify_seconds"], height)


def _add_drafts(page: Page, rounds: list[TimelineStep]) -> None:
    """Add a heatmap with a column for each round and a cell for each draft, unless nothing was proposed."""
    longest = max((step["proposed"] for step in rounds), default=0)
    positions = list(range(1, min(longest, MAX_POSITIONS) + 1))
    if not positions:
        return
    cells = [[_draft_cell(step, position) for step in rounds] for position in positions]
    heatmap = {
        "type": "heatmap",
        "z": cells,
        "x0": 1,
        "y": positions,
        "zmin": 0,
        "zmax": 1,
        "showscale": False,
        "hoverinfo": "x+y",
        "colorscale": [[0, _RED], [1, _GREEN]],
        "xgap": 1 if len(rounds) < _DENSE_ROUNDS else 0,
        "ygap": 1,
    }
    page.figure(
        [heatmap],
        height=100 + 18 * len(positions),
        xaxis={"title": {"text": "round: green drafts were accepted, and red rejected"}, "showgrid": False},
        yaxis={"title": {"text": "position"}, "dtick": 1, "showgrid": False},
    )


def _draft_cell(step: TimelineStep, position: int) -> int | None:
    """Return 1 if the round accepted its draft at this position, 0 if not, and None if it proposed none."""
    if position > step["proposed"]:
        return None
    return 1 if position <= step["accepted"] else 0


def _add_captured_text(page: Page, steps: list[TimelineStep]) -> None:
    pieces: list[tuple[str, str]] = []
    for step in steps:
        pieces.extend(wording.captured_text(step))
    if pieces:
        legend = [(f"{kind} ", kind) for kind in TOKEN_KINDS]
        blank_line = ("\n\n", "")
        page.coloured([*legend, blank_line, *pieces])
