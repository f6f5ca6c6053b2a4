"""Traces as one HTML page."""

from collections.abc import Iterator
from typing import NamedTuple

from foredraft.cli.output.pages import Page, PlotlyObject, label
from foredraft.cli.trace.wording import (
    SLOWEST_HEADINGS,
    captured_text,
    describe_request,
    describe_summary,
    slowest_rows,
)
from foredraft.telemetry.analysis.summary import MAX_POSITIONS, PHASES, ReplicaSummary, Summary
from foredraft.telemetry.analysis.timeline import TOKEN_KINDS, Timeline, TimelineStep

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
_DENSE_ROUNDS = 300  # from this many, a heatmap has no room for gaps between its columns


class _Bar(NamedTuple):
    """One phase of one step, in a waterfall."""

    phase: str
    row: int
    start: float
    seconds: float


def summary_page(summary: Summary, slowest_trace: list[Timeline]) -> Page:
    """Return a page about all the requests, which ends with the slowest one round by round."""
    page = Page("Foredraft traces")
    page.add("p", describe_summary(summary))
    _add_time_shares(page, summary["replicas"])
    _add_acceptance(page, summary["replicas"])
    page.add("h2", "The slowest requests")
    page.table(SLOWEST_HEADINGS, slowest_rows(summary))
    if slowest_trace:
        slowest = max(slowest_trace, key=lambda request: request["seconds"])
        _add_request(page, "The slowest, round by round", slowest)
    return page


def trace_page(requests: list[Timeline]) -> Page:
    """Return a page that shows the requests of one trace round by round, the slowest first."""
    page = Page(f"Trace {requests[0]['trace_id']}")
    slowest_first = sorted(requests, key=lambda request: request["seconds"], reverse=True)
    for request in slowest_first[:_MAX_REQUESTS]:
        _add_request(page, "Round by round", request)
    return page


def _replicas_height(replicas: list[ReplicaSummary]) -> int:
    """Return the height, in pixels, of a figure with a row for each replica."""
    return 90 + 30 * len(replicas)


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
        _replicas_height(replicas),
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
        _replicas_height(replicas),
        xaxis={"dtick": 1, "showgrid": False},
        yaxis={**_REPLICA_AXIS, "showgrid": False},
    )


def _add_request(page: Page, heading: str, request: Timeline) -> None:
    page.add("h2", heading)
    page.add("p", describe_request(request))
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
                "base": [bar.start for bar in bars],
                "x": [bar.seconds for bar in bars],
            }
        )
    page.figure(
        series,
        height=min(140 + 7 * len(request["steps"]), 520),
        barmode="overlay",
        bargap=0.1,
        xaxis={"title": {"text": "seconds"}},
        yaxis={"title": {"text": "round"}, "autorange": "reversed"},
    )


def _waterfall_bars(request: Timeline) -> Iterator[_Bar]:
    yield _Bar("queue", row=0, start=0, seconds=request["queue_seconds"])
    for row, step in enumerate(request["steps"]):
        start = step["start"]
        if step["kind"] == "prefill":
            yield _Bar("prefill", row, start, step["seconds"])
            continue
        transfer_start = start + step["draft_seconds"]
        verify_start = start + step["seconds"] - step["verify_seconds"]
        yield _Bar("draft", row, start, step["draft_seconds"])
        yield _Bar("transfer", row, transfer_start, step["transfer_seconds"])
        yield _Bar("verify", row, verify_start, step["verify_seconds"])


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
        pieces.extend(captured_text(step))
    if pieces:
        legend = [(f"{kind} ", kind) for kind in TOKEN_KINDS]
        blank_line = ("\n\n", "")
        page.coloured([*legend, blank_line, *pieces])
