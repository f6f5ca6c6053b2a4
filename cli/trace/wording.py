"""The sentences and the table that `foredraft trace` shows both in the terminal and on its page."""

from collections.abc import Iterator, Sequence

from foredraft.telemetry.analysis.summary import Summary
from foredraft.telemetry.analysis.timeline import TOKEN_KINDS, Timeline, TimelineStep

SLOWEST_HEADINGS = ("trace", "replica", "seconds", "queue", "prefill", "tokens", "tokens/round")
_TRACE_ID_DIGITS = 12  # enough for `--id`


def describe_summary(summary: Summary) -> str:
    """Return one line about all the requests."""
    return (
        f"{summary['requests']:,} requests, {summary['rounds']:,} rounds, "
        f"mean accepted length {summary['mean_accepted_length']:.2f}"
    )


def slowest_rows(summary: Summary) -> Iterator[Sequence[object]]:
    """Yield a row under `SLOWEST_HEADINGS` for each of the slowest requests."""
    for request in summary["slowest"]:
        name = request["trace_id"][:_TRACE_ID_DIGITS]
        if request["error"]:
            name += f" {request['error']}"
        yield (
            name,
            request["replica"],
            f"{request['seconds']:.3f}",
            f"{request['queue_seconds']:.3f}",
            f"{request['prefill_seconds']:.3f}",
            request["tokens"],
            f"{request['mean_accepted_length']:.2f}",
        )


def describe_request(request: Timeline) -> str:
    """Return one line that says what served a request, and where its time went."""
    steps = request["steps"]
    seconds_by_phase = {
        "queue": request["queue_seconds"],
        "prefill": sum(step["seconds"] for step in steps if step["kind"] == "prefill"),
        "draft": sum(step["draft_seconds"] for step in steps),
        "transfer": sum(step["transfer_seconds"] for step in steps),
        "verify": sum(step["verify_seconds"] for step in steps),
    }
    phases = ", ".join(f"{phase} {seconds:.3f}" for phase, seconds in seconds_by_phase.items() if seconds)
    description = (
        f"{request['model']} ({request['method']}) on {request['replica']}: "
        f"{request['prompt_tokens']} + {request['output_tokens']} tokens "
        f"in {request['seconds']:.3f} s ({phases})"
    )
    if request["error"]:
        description += f"; ended in {request['error']}"
    return description


def captured_text(step: TimelineStep) -> Iterator[tuple[str, str]]:
    """Yield a step's captured text as (text, kind) pieces, in the order that it was drafted and decided."""
    for kind in TOKEN_KINDS:
        text = "".join(step["tokens"].get(kind, ()))
        if text:
            yield text, kind
