"""Traces in a terminal."""

import time
from collections.abc import Iterable, Sequence

from rich.text import Text

from foredraft.cli.output.terminal import out, print_table, printable
from foredraft.cli.trace import wording
from foredraft.telemetry.analysis.passages import Passage
from foredraft.telemetry.analysis.summary import PHASES, ReplicaSummary, RequestSummary, Summary
from foredraft.telemetry.analysis.timeline import Timeline, TimelineStep
from foredraft.telemetry.verdicts import SloVerdict

_TOKEN_STYLES = {"accepted": "green", "rejected": "red strike", "target": "bold blue"}
# These are aligned with `_step_figures`.
_STEP_HEADINGS = "              at ms   draft transfer  verify batch  accepted"


def print_summary(summary: Summary) -> None:
    """Print any groups, the slowest requests, where each replica's time went, and acceptance by position."""
    out.print(wording.describe_summary(summary), soft_wrap=True)
    if summary["by"] is not None:
        out.print(printable(f"\n{wording.describe_groups(summary)}:"), soft_wrap=True)
        print_table((wording.one_line(summary["by"]), *wording.GROUP_HEADINGS), wording.group_rows(summary))

    out.print("\nThe slowest; `--id` takes one apart:")
    print_table(wording.SLOWEST_HEADINGS, wording.slowest_rows(summary))
    out.print("\nThe likeliest cause of each:")
    _print_lines(wording.slowest_causes(summary))

    if summary["replicas"]:
        out.print("\nShare of the requests' time:")
        print_table(("replica", "requests", *PHASES), [_time_row(replica) for replica in summary["replicas"]])
    if summary["per_position"]:
        out.print("\nAccepted, by position:")
        _print_acceptance(summary)


def ended_request(request: RequestSummary) -> str:
    """Return one line about a request that has just ended, with the cause if it missed the SLO."""
    words = [
        time.strftime("%H:%M:%S", time.localtime(request["ended"])),
        request["trace_id"][: wording.TRACE_ID_DIGITS],
        request["replica"],
        request["model"],
        f"{request['seconds']:.3f} s",
    ]
    if request["unanswered"]:
        words.append(f"{request['unanswered']:,} unanswered")
    else:
        words.append(f"TTFT {wording.figure(request['ttft_seconds'], '.3f')} s")
        words.append(f"{request['tokens']:,} tokens, {request['mean_accepted_length']:.2f} a round")
    words += [wording.failure_of(request), wording.describe_tags(request["tags"])]
    if request["slo"] not in ("", SloVerdict.MET, SloVerdict.FAILED):
        words.append(f"slow, {wording.describe_cause(request['cause'])}")
    return printable(wording.one_line("  ".join(filter(None, words))))


def print_trace(requests: list[Timeline], passages: list[Passage]) -> None:
    """Print each request round by round, and then what its gateway did."""
    for request in requests:
        print_request(request)
        out.print()
    for passage in passages:
        heading, *steps = wording.describe_passage(passage)
        _print_lines([f"{heading}:", *(f"  {step}" for step in steps)])


def _print_lines(lines: Iterable[str]) -> None:
    for line in lines:
        out.print(printable(line), soft_wrap=True)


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
    _print_lines([request["trace_id"], *wording.describe_request(request), ""])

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
        elif step["kind"] == "merged_rounds":
            name = f"{round_number + 1}-{round_number + step['rounds']}"
            round_number += step["rounds"]
        else:
            round_number += 1
            name = str(round_number)
        out.print(_step_line(name, step), soft_wrap=True)


def _step_line(name: str, step: TimelineStep) -> Text:
    line = Text(f"{name:>11}{_step_figures(step)} ")
    for text, kind in wording.captured_text(step):
        shown = printable(text).replace("\n", "\\n")
        if kind == "rejected":
            shown = f"[{shown}]"  # so that it can be told apart without colour
        line.append(shown, _TOKEN_STYLES[kind])
    if step["kind"] == "merged_rounds":
        line.append("(merged)", "dim")
    if step["outcome"] not in (None, "answered"):
        line.append(printable(f" (drafter: {step['outcome']})"), "yellow")
    return line


def _step_figures(step: TimelineStep) -> str:
    start_ms = 1e3 * step["start"]
    draft_ms = 1e3 * step["draft_seconds"]
    transfer_ms = 1e3 * step["transfer_seconds"]
    verify_ms = 1e3 * (step["verify_seconds"] or step["seconds"])  # a prefill has no verify span of its own
    accepted = f"{step['accepted']}/{step['proposed']}" if step["proposed"] else "-"
    times = f"{start_ms:8.1f}{draft_ms:8.1f}{transfer_ms:9.1f}{verify_ms:8.1f}"
    return f"{times}{step['batch_size']:6}{accepted:>10}"
