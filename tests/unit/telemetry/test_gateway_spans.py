"""A gateway's spans of a request, and its budget."""

import asyncio

import numpy as np

from foredraft.cluster.config import Slo, Tracing
from foredraft.telemetry.analysis.reading import TraceFiles
from foredraft.telemetry.analysis.requests import read_requests
from foredraft.telemetry.analysis.summary import summarise_requests
from foredraft.telemetry.context import start_trace
from foredraft.telemetry.tracing.gateway_trace import GatewayTrace, Routing
from foredraft.telemetry.tracing.gateway_tracer import GatewayTracer
from tests.support.serving import read_gateway_spans
from tests.unit.deployments.gateway.stand_ins import in_event_loop

CALLER = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01", "baggage": "team=search"}


def new_trace():
    return GatewayTrace(start_trace(CALLER, 1), {})


def outline(spans):
    """Each span's name after its parent's."""
    names = {span.span_id: span.name.removeprefix("foredraft.") for span in spans}
    return [(names.get(span.parent_id), names[span.span_id]) for span in spans]


def test_a_retry_and_a_continuation_each_have_their_own_wait_and_route():
    trace = new_trace()
    first = trace.note_route("one", Routing("shortest wait", 3, 0.5))
    trace.note_loss(ConnectionResetError())
    trace.note_retry(resumed_tokens=0)
    second = trace.note_route("two", Routing("shortest wait"))
    trace.note_body(b'data: {"id":"cmpl-seen"}')
    trace.note_tokens()
    trace.note_retry(resumed_tokens=7)
    third = trace.note_route("three", Routing("only replica"))
    trace.note_taken()
    trace.note_body(b'data: {"id":"cmpl-hidden"}')
    spans = trace.spans(Slo())

    attempt = [("queue",), ("route",)]
    assert outline(spans) == [
        (None, "gateway"),
        *[("gateway", *step) for step in attempt],
        ("gateway", "retry"),
        *[("retry", *step) for step in attempt],
        ("gateway", "continuation"),
        *[("continuation", *step) for step in attempt],
    ]
    assert spans[0].parent_id == third.span_id not in (first.span_id, second.span_id)
    assert {context.parent_id for context in (first, second, third)} == {"b" * 16}
    assert spans[2].attributes["foredraft.candidates"] == 3
    assert spans[3].attributes["foredraft.lost_with"] == "ConnectionResetError"
    assert spans[6].attributes["foredraft.resumed_tokens"] == 7
    assert [span.name for span in spans if span.error] == ["foredraft.retry"]
    assert (first.failover, second.failover.ttft_ns) == (None, None)
    assert (third.failover.attempt, third.failover.response_id) == (3, "cmpl-seen")
    assert third.failover.ttft_ns == spans[0].attributes["foredraft.ttft_ns"]


def test_a_refusal_stands_for_its_request_and_is_an_error_only_from_500_up():
    gateways = {}
    for status in (400, 429, 503):
        trace = new_trace()
        trace.note_refusal(status, "It was refused: the prompt says a secret")
        gateway, _, refusal = trace.spans(Slo())
        gateways[status] = (gateway.error, gateway.attributes.get("foredraft.slo"))
        assert (gateway.parent_id, gateway.is_server) == ("b" * 16, True)
        assert gateway.attributes["foredraft.tag.team"] == "search"
        assert refusal.attributes["foredraft.reason"] == "It was refused"
    assert gateways == {400: (None, None), 429: (None, "failed"), 503: ("503", "failed")}


def test_a_client_that_leaves_before_any_target_has_its_call_is_not_left_without_a_root():
    trace = new_trace()
    trace.note_route("one", Routing())
    trace.note_not_taken()
    trace.note_error(asyncio.CancelledError())
    gateway, queue = trace.spans(Slo(ttft_ms=1e-6))
    assert (gateway.parent_id, gateway.error, queue.time) == ("b" * 16, "cancelled", gateway.time)
    assert gateway.attributes["foredraft.slo"] == "missed_ttft"


def test_a_target_stands_for_a_request_once_it_is_heard_from_and_unless_it_breaks_the_reply_off():
    def requests_of_the_gateway(is_taken, is_lost, is_cancelled):
        trace = new_trace()
        trace.note_route("one", Routing())
        if is_taken:
            trace.note_taken()
        if is_lost:
            trace.note_loss(ConnectionError())
        if is_cancelled:
            trace.note_error(GeneratorExit())
        return trace.spans(Slo())[0].attributes.get("foredraft.requests")

    assert requests_of_the_gateway(is_taken=False, is_lost=False, is_cancelled=True) == 1  # a frozen target
    assert requests_of_the_gateway(is_taken=True, is_lost=False, is_cancelled=True) is None
    assert requests_of_the_gateway(is_taken=True, is_lost=True, is_cancelled=True) == 1
    assert requests_of_the_gateway(is_taken=True, is_lost=True, is_cancelled=False) is None  # after its end


def test_the_routers_estimate_is_written_though_it_is_numpys(tmp_path):
    tracer = GatewayTracer(Tracing(directory=tmp_path), Slo(), {"foredraft.role": "gateway"})
    trace = tracer.start(CALLER, "model", {})
    trace.note_route("one", Routing("shortest wait", 2, expected_seconds=np.float64(0.25)))
    trace.note_taken()
    tracer.end(trace)
    tracer.close()
    _, _, route = read_gateway_spans(tmp_path, "a" * 32)
    assert route.attributes["expected_seconds"] == 0.25


@in_event_loop
async def test_a_storm_of_refusals_takes_few_spans_and_every_one_is_counted_under_its_tag(tmp_path):
    tracer = GatewayTracer(Tracing(directory=tmp_path, max_spans_per_second=1), Slo(), {})
    teams = ["noisy"] * 2000 + ["quiet"] * 3
    for user, team in enumerate(teams):
        trace = tracer.start({"baggage": f"user={user},team={team}"}, "model", {})
        trace.note_refusal(429, "Full.")
        tracer.end(trace)
    tracer.close()

    assert sum(len(spans) for _, spans in TraceFiles(tmp_path).spans()) < 200
    summary = summarise_requests(read_requests(TraceFiles(tmp_path).spans()), slowest=1, by="team")
    groups = {group["value"]: group["failed"] for group in summary["groups"]}
    assert (groups["noisy"], groups["quiet"], summary["unanswered"]) == (2000, 3, len(teams))
    assert 1900 < summary["short_of_tags"] < len(teams)  # which have lost their user
    assert (summary["requests"], summary["slo_attainment"]) == (0, 0)
