"""Traces as one HTML page."""

from typing import Any

from foredraft.cli.output.pages import Page, label
from foredraft.cli.trace.text import describe, headline, pieces, slowest_table
from foredraft.telemetry.analysis.summary import PHASES

_COLOURS = dict(zip(PHASES, ("#94a3b8", "#9333ea", "#ea580c", "#eab308", "#2563eb", "#cbd5e1"), strict=True))
_MOST_REQUESTS = 8  # of one trace


def build(summary: dict[str, Any] | None, requests: list[dict[str, Any]]) -> Page:
    page = Page("Foredraft traces" if summary else f"Trace {requests[0]['trace_id']}")
    if summary:
        page.add("p", headline(summary))
        _replicas(page, summary["replicas"])
        page.add("h2", "The slowest requests")
        page.table(*slowest_table(summary))
    for request in sorted(requests, key=lambda request: -request["seconds"])[
        : 1 if summary else _MOST_REQUESTS
    ]:
        page.add("h2", "The slowest, round by round" if summary else "Round by round")
        page.add("p", describe(request))
        _waterfall(page, request)
        _rounds_heatmap(page, [step for step in request["steps"] if step["kind"] == "round"])
        if text := [piece for step in request["steps"] for piece in pieces(step)]:
            legend = [(f"{kind} ", kind) for kind in ("accepted", "rejected", "target")]
            page.coloured([*legend, ("\n\n", ""), *text])
    return page


def _replicas(page: Page, replicas: list[dict[str, Any]]) -> None:
    names, height = [label(each["replica"]) for each in replicas], 90 + 30 * len(replicas)
    rows = {"type": "category", "autorange": "reversed"}
    page.add("h2", "Where the time went")
    bars = [
        {
            "type": "bar",
            "orientation": "h",
            "name": phase,
            "y": names,
            "x": [each["seconds"][phase] for each in replicas],
            "marker": {"color": colour},
        }
        for phase, colour in _COLOURS.items()
    ]
    page.figure(bars, height, barmode="stack", barnorm="percent", xaxis={"ticksuffix": "%"}, yaxis=rows)
    if longest := max(len(each["per_position"]) for each in replicas):
        page.add("h2", "Acceptance by position")
        shares = [each["per_position"] + [None] * (longest - len(each["per_position"])) for each in replicas]
        heat = {
            "type": "heatmap",
            "z": shares,
            "x": list(range(1, longest + 1)),
            "y": names,
            "zmin": 0,
            "zmax": 1,
        }
        heat |= {
            "colorscale": [[0, "#f8fafc"], [1, "#059669"]],
            "texttemplate": "%{z:.0%}",
            "showscale": False,
            "xgap": 2,
            "ygap": 2,
        }
        page.figure([heat], height, xaxis={"dtick": 1, "showgrid": False}, yaxis=rows | {"showgrid": False})


def _waterfall(page: Page, request: dict[str, Any]) -> None:
    bars: dict[str, list[tuple[int, float, float]]] = {phase: [] for phase in PHASES}  # row, start, seconds
    bars["queue"].append((0, 0, request["queue_seconds"]))
    for row, step in enumerate(request["steps"]):
        start, draft, verify = step["start"], step["draft_seconds"], step["verify_seconds"]
        if step["kind"] == "prefill":
            bars["prefill"].append((row, start, step["seconds"]))
        else:
            bars["draft"].append((row, start, draft))
            bars["transfer"].append((row, start + draft, step["transfer_seconds"]))
            bars["verify"].append((row, start + step["seconds"] - verify, verify))
    traces = [
        {
            "type": "bar",
            "orientation": "h",
            "name": phase,
            "marker": {"color": _COLOURS[phase]},
            "hovertemplate": "round %{y}",
        }
        | dict(zip(("y", "base", "x"), zip(*found, strict=True), strict=True))
        for phase, found in bars.items()
        if any(seconds for _, _, seconds in found)
    ]
    axes = {
        "xaxis": {"title": {"text": "seconds"}},
        "yaxis": {"title": {"text": "round"}, "autorange": "reversed"},
    }
    page.figure(traces, min(140 + 7 * len(request["steps"]), 520), barmode="overlay", bargap=0.1, **axes)


def _rounds_heatmap(page: Page, rounds: list[dict[str, Any]]) -> None:
    if not (longest := min(max((step["proposed"] for step in rounds), default=0), 256)):
        return
    positions = list(range(1, longest + 1))
    cells = [
        [int(step["accepted"] >= p) if step["proposed"] >= p else None for step in rounds] for p in positions
    ]
    heat = {
        "type": "heatmap",
        "z": cells,
        "x0": 1,
        "y": positions,
        "zmin": 0,
        "zmax": 1,
        "showscale": False,
        "hoverinfo": "x+y",
    }
    heat |= {"colorscale": [[0, "#fecaca"], [1, "#059669"]], "xgap": int(len(rounds) < 300), "ygap": 1}
    xaxis = {"title": {"text": "round: green drafts were accepted, and red rejected"}, "showgrid": False}
    page.figure(
        [heat],
        100 + 18 * longest,
        xaxis=xaxis,
        yaxis={"title": {"text": "position"}, "dtick": 1, "showgrid": False},
    )
