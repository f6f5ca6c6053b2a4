"""Traces in a terminal, and the tables that the page shares."""

from collections.abc import Iterator
from typing import Any

from rich.text import Text

from foredraft.cli.output.terminal import out, print_table, printable
from foredraft.telemetry.analysis.summary import PHASES

Table = tuple[tuple[str, ...], list[tuple[object, ...]]]
_STYLES = {"accepted": "green", "rejected": "red strike", "target": "bold blue"}


def headline(summary: dict[str, Any]) -> str:
    return (
        f"{summary['requests']:,} requests, {summary['rounds']:,} rounds, mean accepted length "
        f"{summary['mean_accepted_length']:.2f}"
    )


def slowest_table(summary: dict[str, Any]) -> Table:
    rows: list[tuple[object, ...]] = [
        (
            row["trace_id"][:12] + f" {row['error']}" * bool(row["error"]),
            row["replica"],
            *(f"{row[key]:.3f}" for key in ("seconds", "queue_seconds", "prefill_seconds")),
            row["tokens"],
            f"{row['mean_accepted_length']:.2f}",
        )
        for row in summary["slowest"]
    ]
    return ("trace", "replica", "seconds", "queue", "prefill", "tokens", "tokens/round"), rows


def describe(request: dict[str, Any]) -> str:
    steps = request["steps"]
    spent = {
        "queue": request["queue_seconds"],
        "prefill": sum(s["seconds"] for s in steps if s["kind"] == "prefill"),
    }
    spent |= {
        phase: sum(step[f"{phase}_seconds"] for step in steps) for phase in ("draft", "transfer", "verify")
    }
    split = ", ".join(f"{phase} {seconds:.3f}" for phase, seconds in spent.items() if seconds)
    return (
        f"{request['model']} ({request['method']}) on {request['replica']}: {request['prompt_tokens']} + "
        f"{request['output_tokens']} tokens "
        f"in {request['seconds']:.3f} s ({split})" + f"; ended in {request['error']}" * bool(request["error"])
    )


def pieces(step: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """A step's captured text, with its kind, in the order that it was drafted and decided."""
    for kind in _STYLES:
        if text := "".join(step["tokens"].get(kind, ())):
            yield text, kind


def print_summary(summary: dict[str, Any]) -> None:
    out.print(f"{headline(summary)}\n\nThe slowest; `--id` takes one apart:")
    print_table(*slowest_table(summary))
    out.print("\nShare of the requests' time:")
    rows = [
        (
            each["replica"],
            each["requests"],
            *(f"{s / (sum(each['seconds'].values()) or 1):.1%}" for s in each["seconds"].values()),
        )
        for each in summary["replicas"]
    ]
    print_table(("replica", "requests", *PHASES), rows)
    if longest := len(summary["per_position"]):
        out.print("\nAccepted, by position:")
        shown = [{"replica": "all", **summary}] * (len(summary["replicas"]) > 1) + summary["replicas"]
        shares = [(each["replica"], *(f"{share:.0%}" for share in each["per_position"])) for each in shown]
        print_table(("replica", *range(1, longest + 1)), shares)


def print_request(request: dict[str, Any]) -> None:
    out.print(printable(f"{request['trace_id']}\n{describe(request)}\n"), soft_wrap=True)
    heading = Text("          at ms   draft transfer  verify batch accepted")
    if any(step["tokens"] for step in request["steps"]):
        heading += Text(" ").join([Text(""), *(Text(kind, style) for kind, style in _STYLES.items())])
    out.print(heading, soft_wrap=True)
    number = 0
    for step in request["steps"]:
        number = 0 if step["kind"] == "prefill" else number + 1
        times = [
            step["start"],
            step["draft_seconds"],
            step["transfer_seconds"],
            step["verify_seconds"] or step["seconds"],
        ]
        cells = (f"{1e3 * seconds:{width}.1f}" for seconds, width in zip(times, (8, 8, 9, 8), strict=True))
        verdict = f"{step['accepted']}/{step['proposed']}" if step["proposed"] else "-"
        line = Text(f"{number or 'prefill':>7}{''.join(cells)}{step['batch_size']:6}{verdict:>9} ")
        for text, kind in pieces(step):
            text = printable(text).replace("\n", "\\n")
            line.append(
                f"[{text}]" if kind == "rejected" else text, _STYLES[kind]
            )  # told apart without colour too
        if step["outcome"] not in (None, "answered"):
            line.append(printable(f" (drafter: {step['outcome']})"), "yellow")
        out.print(line, soft_wrap=True)
