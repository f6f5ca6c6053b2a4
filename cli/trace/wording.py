"""The sentences and the tables that `foredraft trace` shows both in the terminal and on its page.

What comes from a trace is kept to one line, so that it cannot pass for a line of ours.
"""

from collections.abc import Iterator, Mapping, Sequence

from foredraft.telemetry.analysis.causes import LikelyCause
from foredraft.telemetry.analysis.groups import GroupSummary
from foredraft.telemetry.analysis.passages import GatewayStep, Passage
from foredraft.telemetry.analysis.summary import RequestSummary, Summary
from foredraft.telemetry.analysis.timeline import TOKEN_KINDS, Timeline, TimelineStep
from foredraft.telemetry.verdicts import SloVerdict

SLOWEST_HEADINGS = ("trace", "replica", "seconds", "queue", "prefill", "tokens", "tokens/round")
GROUP_HEADINGS = ("requests", "failed", "accepted", "length", "TTFT", "p95", "tokens/s", "SLO")
TRACE_ID_DIGITS = 12  # enough for `--id`
_MOST_GROUPS = 40
_FIRST_ERROR_STATUS = 400
_VERDICTS: dict[str, str] = {
    SloVerdict.MET: "met the SLO",
    SloVerdict.MISSED_TTFT: "missed the SLO's TTFT",
    SloVerdict.MISSED_TPOT: "missed the SLO's TPOT",
    SloVerdict.MISSED_BOTH: "missed the SLO's TTFT and TPOT",
}


def one_line(text: object) -> str:
    return str(text).replace("\n", "\\n")


def describe_summary(summary: Summary) -> str:
    """Return one line about all the requests."""
    description = (
        f"{summary['requests']:,} requests, {summary['rounds']:,} rounds, "
        f"mean accepted length {summary['mean_accepted_length']:.2f}"
    )
    if summary["slo_attainment"] is not None:
        description += f", SLO attainment {summary['slo_attainment']:.1%}"
    if summary["unanswered"]:
        description += f"; {summary['unanswered']:,} more got no answer from a target"
    return description


def slowest_rows(summary: Summary) -> Iterator[Sequence[object]]:
    """Yield a row under `SLOWEST_HEADINGS` for each of the slowest requests."""
    for request in summary["slowest"]:
        yield (
            one_line(f"{request['trace_id'][:TRACE_ID_DIGITS]} {failure_of(request)}".strip()),
            one_line(request["replica"]),
            f"{request['seconds']:.3f}",
            f"{request['queue_seconds']:.3f}",
            f"{request['prefill_seconds']:.3f}",
            request["tokens"],
            f"{request['mean_accepted_length']:.2f}",
        )


def slowest_causes(summary: Summary) -> Iterator[str]:
    """Yield a line about each of the slowest requests."""
    for request in summary["slowest"]:
        yield f"{one_line(request['trace_id'][:TRACE_ID_DIGITS])}  {describe_cause(request['cause'])}"


def describe_cause(cause: LikelyCause) -> str:
    return f"{cause['name']}: {cause['evidence']}"


def failure_of(request: RequestSummary | Timeline) -> str:
    """Return a request's error, or the status of a mistake of its client's, or else nothing."""
    if request["error"]:
        return str(request["error"])
    return str(request["status"]) if request["status"] >= _FIRST_ERROR_STATUS else ""


def shown_groups(summary: Summary) -> list[GroupSummary]:
    """Return the groups that a table has room for, which are the largest, in the summary's order."""
    largest = sorted(summary["groups"], key=lambda group: group["requests"], reverse=True)[:_MOST_GROUPS]
    values = {group["value"] for group in largest}
    return [group for group in summary["groups"] if group["value"] in values]


def describe_groups(summary: Summary) -> str:
    description = f"By {one_line(summary['by'])}, from the lowest acceptance up"
    if len(summary["groups"]) > _MOST_GROUPS:
        description += f" (the largest {_MOST_GROUPS} of {len(summary['groups']):,}; --json has them all)"
    return description


def group_name(group: GroupSummary) -> str:
    return "(none)" if group["value"] is None else one_line(group["value"]) or '""'


def group_rows(summary: Summary) -> Iterator[Sequence[object]]:
    """Yield a row for each group: its name, and then its figures under `GROUP_HEADINGS`."""
    for group in shown_groups(summary):
        yield (
            group_name(group),
            f"{group['requests']:,}",
            f"{group['failed']:,}",
            figure(group["acceptance_rate"], ".0%"),
            figure(group["mean_accepted_length"], ".2f"),
            figure(group["median_ttft_seconds"], ".3f"),
            figure(group["p95_ttft_seconds"], ".3f"),
            figure(group["tokens_per_second"], ".1f"),
            figure(group["slo_attainment"], ".1%"),
        )


def figure(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def describe_tags(tags: Mapping[str, str]) -> str:
    return ", ".join(one_line(f"{key}={value}") for key, value in tags.items())


def describe_request(request: Timeline) -> list[str]:
    """Return some lines that say what served a request, where its time went, and why."""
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
    if request["attempt"] > 1:
        description += f"; attempt {request['attempt']}"
    if failure_of(request):
        description += f"; ended in {failure_of(request)}"
    if request["slo"] in _VERDICTS:
        description += f"; {_VERDICTS[request['slo']]}"
    lines = [one_line(description), f"The likeliest cause of its time is {describe_cause(request['cause'])}"]
    if request["response_id"]:
        lines.append(f"Response: {one_line(request['response_id'])}")
    if request["tags"]:
        lines.append(f"Tags: {describe_tags(request['tags'])}")
    return lines


def describe_passage(passage: Passage) -> list[str]:
    """Return a line about a request in its gateway, and then one for each thing that happened there."""
    heading = f"In gateway {passage['gateway']}, for {passage['seconds']:.3f} s"
    attributes = passage["attributes"]
    ending = attributes.get("error.type") or attributes.get("http.response.status_code")
    if ending:
        heading += f", ending in {ending}"
    lines = [heading] + [f"{1e3 * step['start']:.1f} ms: {_describe_step(step)}" for step in passage["steps"]]
    return [one_line(line) for line in lines]


def _describe_step(step: GatewayStep) -> str:
    attributes = step["attributes"]
    reason = attributes.get("foredraft.reason")
    lost = f"{attributes.get('foredraft.lost_replica')} was lost with {attributes.get('foredraft.lost_with')}"
    match step["kind"]:
        case "queue":
            return f"queued for {1e3 * step['seconds']:.1f} ms"
        case "route":
            return f"sent to {attributes.get('foredraft.replica')} ({reason})"
        case "retry":
            return f"retried, since {lost}"
        case "continuation":
            return f"continued after {attributes.get('foredraft.resumed_tokens')} tokens, since {lost}"
        case "refusal":
            return f"refused with {attributes.get('http.response.status_code')}: {reason}"
    return step["kind"]


def captured_text(step: TimelineStep) -> Iterator[tuple[str, str]]:
    """Yield a step's captured text as (text, kind) pieces, in the order that it was drafted and decided."""
    for kind in TOKEN_KINDS:
        text = "".join(step["tokens"].get(kind, ()))
        if text:
            yield text, kind
