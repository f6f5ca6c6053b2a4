"""Traces in a terminal."""

from collections.abc import Sequence

from rich.text import Text

from foredraft.cli.output.terminal import out, print_table, printable
from foredraft.cli.trace.wording import (
    SLOWEST_HEADINGS,
    captured_text,
    describe_request,
    describe_summary,
    slowest_rows,
)
from foredraft.telemetry.analysis.summary import PHASES, ReplicaSummary, Summary
from foredraft.telemetry.analysis.timeline import Timeline, TimelineStep

_TOKEN_STYLES = {"accepted": "green", "rejected": "red strike", "target": "bold blue"}
_STEP_HEADINGS = "          at ms   draft transfer  verify batch accepted"  # aligned with `_step_figures`


def print_summary(summary: Summary) -> None:
    """Print the slowest requests, where each replica's time went, and acceptance by position."""
    out.print(describe_summary(summary))
    out.print("\nThe slowest; `--id` takes one apart:")
    print_table(SLOWEST_HEADINGS, slowest_rows(summary))

    out.print("\nShare of the requests' time:")
    print_table(("replica", "requests", *PHASES), [_time_row(replica) for replica in summary["replicas"]])

    if summary["per_position"]:
        out.print("\nAccepted, by position:")
        _print_acceptance(summary)


def _time_row(replica: ReplicaSummary) -> Sequence[object]:
    total_seconds = sum(replica["seconds"].values()) or 1
    shares = [f"{replica['seconds'][phase] / total_seconds:.1%}" for phase in PHASES]
    return (replica["replica"], replica["requests"], *shares)


def _print_acceptance(summary: Summary) -> None:
    rows = [_acceptance_row(replica["replica"], replica["per_position"]) for replica in summary["replicas"]]
    if len(rows) > 1:
        rows.insert(0, _acceptance_row("all", summary["per_position"]))
    positions = range(1, len(summary["per_position"]) + 1)
    print_table(("replica", *positions), rows)


def _acceptance_row(name: str, per_position: list[float]) -> list[str]:
    return [name] + [f"{share:.0%}" for share in per_position]


def print_request(request: Timeline) -> None:
    """Print one request, with a line for its prefill and for each of its rounds."""
    out.print(printable(f"{request['trace_id']}\n{describe_request(request)}\n"), soft_wrap=True)

    headings = Text(_STEP_HEADINGS)
    if any(step["tokens"] for step in request["steps"]):
        for kind, style in _TOKEN_STYLES.items():
            headings.append(" ")
            headings.append(kind, style)
    out.print(headings, soft_wrap=True)

    round_number = 0
    for step in request["steps"]:
        if step["kind"] == "prefill":
            round_number = 0  # each choice counts its own rounds
            name = "prefill"
        else:
            round_number += 1
            name = str(round_number)
        out.print(_step_line(name, step), soft_wrap=True)


def _step_line(name: str, step: TimelineStep) -> Text:
    line = Text(f"{name:>7}{_step_figures(step)} ")
    for text, kind in captured_text(step):
        shown = printable(text).replace("\n", "\\n")
        if kind == "rejected":
            shown = f"[{shown}]"  # so that it can be told apart without colour
        line.append(shown, _TOKEN_STYLES[kind])
    if step["outcome"] not in (None, "answered"):
        line.append(printable(f" (drafter: {step['outcome']})"), "yellow")
    return line


def _step_figures(step: TimelineStep) -> str:
    start_ms = 1e3 * step["start"]
    draft_ms = 1e3 * step["draft_seconds"]
    transfer_ms = 1e3 * step["transfer_seconds"]
    verify_ms = 1e3 * (step["verify_seconds"] or step["seconds"])  # a prefill has no verify span of its own
    accepted = f"{step['accepted']}/{step['proposed']}" if step["proposed"] else "-"
    return (
        f"{start_ms:8.1f}{draft_ms:8.1f}{transfer_ms:9.1f}{verify_ms:8.1f}{step['batch_size']:6}{accepted:>9}"
    )
