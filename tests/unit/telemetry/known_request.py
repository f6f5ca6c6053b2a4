"""A request whose round records are known, to pass through a tracer."""

from foredraft.telemetry.context import start_trace
from foredraft.telemetry.records import Interval, Round
from foredraft.telemetry.tracing.gathered import RequestTrace


def make_record(step, proposed, accepted):
    """Step 0 is the prefill. Steps start 100 ns apart, and each verifies for 60 and drafts for 30."""
    start = 100 * step
    return Round(
        request="r",
        prefill=step == 0,
        proposed=proposed,
        accepted=accepted,
        committed=accepted + 1,
        batch_size=1,
        verify=Interval(start, start + 60),
        next_draft=Interval(start + 60, start + 90),
    )


# They commit 1, 4, 3 and 1 tokens.
RECORDS = [
    make_record(0, proposed=0, accepted=0),
    make_record(1, proposed=3, accepted=3),
    make_record(2, proposed=3, accepted=2),
    make_record(3, proposed=3, accepted=0),
]
SPANS_A_REQUEST = 11  # the request, its prefill, and three rounds that each have a draft and a verify


def serve_request(tracer, delivered=9, sample_ratio=1.0, records=RECORDS, text="", headers=None):
    """Take the request through the tracer as a replica would, and return its trace id."""
    trace = RequestTrace(start_trace(headers or {}, sample_ratio), {"gen_ai.request.temperature": 0.5})
    choice = tracer.follow(trace, "r")
    choice.delivered = delivered
    choice.text = text
    tracer.on_rounds(records)
    tracer.end(trace)
    return trace.context.trace_id
