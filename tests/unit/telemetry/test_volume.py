"""The cap on a trace and the budget of a replica: what they merge, and what they keep."""

import random
import time
import tracemalloc
from dataclasses import replace

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foredraft.cluster.config import Slo, Tracing
from foredraft.telemetry.analysis.reading import TraceFiles
from foredraft.telemetry.analysis.summary import summarise
from foredraft.telemetry.context import start_trace
from foredraft.telemetry.records import Interval, RemoteDraft, Round
from foredraft.telemetry.tracing.budget import TOTALS_ONLY, Detail, Priority, SpanBudget
from foredraft.telemetry.tracing.gathered import Choice, RequestTrace
from foredraft.telemetry.tracing.outcome import UsualAcceptance, sum_up
from foredraft.telemetry.tracing.spans import build_spans
from foredraft.telemetry.tracing.tracer import Tracer
from tests.support.serving import stored_spans, total
from tests.unit.deployments.stand_ins import StandInClock

ANSWERED = RemoteDraft("answered", "drafter", "node", transfer_ns=5, queue_ns=2, compute_ns=10)
LATE = RemoteDraft("timeout")


def make_records(accepted_by_round, request="r", remote=None, origin=0):
    """A prefill and some rounds of four drafts. Steps are 100 ns apart, verify for 60, and draft for 30."""
    for step, accepted in enumerate([0, *accepted_by_round]):
        start = origin + 100 * step
        times = (Interval(start, start + 60), Interval(start + 60, start + 90))
        proposal = [1, 2, 3, 4] if step else []
        yield Round(request, not step, len(proposal), accepted, accepted + 1, 8, *times, remote, proposal)


def serve(tracer, accepted_by_round, headers=None, error=None, age_seconds=0, delivers=True):
    context = start_trace(headers or {}, 1)
    now = time.time_ns()
    trace = RequestTrace(replace(context, received_ns=now - int(age_seconds * 1e9)), {}, error=error)
    choice = tracer.follow(trace, context.trace_id)
    tracer.on_rounds(list(make_records(accepted_by_round, context.trace_id, origin=now)))
    if delivers:
        choice.delivered = 1 + len(accepted_by_round) + sum(accepted_by_round)
        choice.finish_reason = "stop"
    tracer.end(trace)
    return context.trace_id


def attribute_sum(spans, name):
    return sum(span.attributes.get(f"foredraft.{name}", 0) for span in spans)


@settings(max_examples=150, deadline=None)
@given(
    lengths=st.lists(st.integers(0, 300), min_size=1, max_size=7),
    cap=st.integers(10, 400),
    past_the_end=st.integers(0, 9),
    remote=st.sampled_from([None, ANSWERED, LATE]),
    has_single_rounds=st.booleans(),
)
def test_a_capped_trace_adds_up_to_what_its_single_rounds_would(
    lengths, cap, past_the_end, remote, has_single_rounds
):
    def spans_with(room, *detail):
        choices = {}
        for index, length in enumerate(lengths):
            choice = Choice(room=room)
            for record in make_records(random.Random(index).choices(range(5), k=length), remote=remote):
                choice.add(record)
            choice.delivered = max(choice.committed - past_the_end, 1)
            choices[str(index)] = choice
        return build_spans(RequestTrace(start_trace({}, 1), {}, choices), None, *detail)

    whole = spans_with(10**9)
    capped = spans_with(cap // 2, Detail(cap, has_single_rounds=has_single_rounds))
    assert len(capped) <= cap
    assert attribute_sum(capped, "committed") == whole[0].attributes["gen_ai.usage.output_tokens"]
    for name in ("proposed", "accepted"):
        assert attribute_sum(capped, name) == attribute_sum(whole, name)
        assert attribute_sum(capped, f"total.{name}") == attribute_sum(whole, name)

    def nanoseconds(spans, name):
        return sum(span.time.end - span.time.start for span in spans if span.name == f"foredraft.{name}")

    single_rounds = [span.name for span in capped].count("foredraft.round")
    all_rounds = [span.name for span in whole].count("foredraft.round")
    assert (
        single_rounds + attribute_sum(capped, "rounds") == attribute_sum(capped, "total.rounds") == all_rounds
    )
    assert nanoseconds(capped, "verify") + attribute_sum(capped, "verify_ns") == nanoseconds(whole, "verify")
    drafting_ns = attribute_sum(capped, "total.draft_ns") + attribute_sum(capped, "total.transfer_ns")
    assert drafting_ns == nanoseconds(whole, "draft")
    assert attribute_sum(capped, "total.late_rounds") == (all_rounds if remote is LATE else 0)
    late_accepted = attribute_sum(whole, "accepted") if remote is LATE else 0
    assert attribute_sum(capped, "total.late_accepted") == late_accepted
    if has_single_rounds and len(whole) <= cap and len(lengths) == 1:
        assert [span.name for span in capped] == [span.name for span in whole]


def test_a_reply_of_30000_tokens_is_under_5_mb_even_with_its_text_and_a_long_tracestate(tmp_path):
    tracer = Tracer(Tracing(directory=tmp_path, capture_text=True), replica={})
    state = ",".join(f"vendor{index}={'x' * 100}" for index in range(32))
    context = start_trace({"traceparent": f"00-{'a' * 32}-{'b' * 16}-01", "tracestate": state}, 1)
    trace = RequestTrace(context, {})
    choice = tracer.follow(trace, "r")
    tracer.on_rounds(list(make_records([0] * 29_999, remote=ANSWERED)))
    choice.delivered = 30_000
    choice.token_ids = [7] * 30_000
    choice.text = " word" * 30_000
    tracer.end(trace)
    tracer.close()

    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 5e6
    spans = stored_spans(tmp_path, "a" * 32)
    assert total(spans, "committed") == 30_000
    merged = [span for span in spans if span.name == "merged_rounds"]
    assert {span.parent for span in merged} == {spans[0].id}
    assert 32 <= len(merged) <= 64
    assert max(span.attributes["rounds"] for span in merged) < 2 * 30_000 / 32
    assert 2900 < len(spans) <= 3000


def test_acceptance_is_judged_and_learnt_only_from_the_rounds_that_had_their_drafter():
    """The drafter is away for 50 rounds, in which lookups are right. In the other 100, no draft is."""
    records = list(make_records([4] * 50 + [0] * 100, remote=ANSWERED))
    records[:50] = [msgspec.structs.replace(record, remote=LATE) for record in records[:50]]
    trace = RequestTrace(start_trace({}, 1), {}, {"r": Choice(records, delivered=351)})
    outcome = sum_up(trace, usual_length=3)
    assert outcome.has_low_acceptance

    usual = UsualAcceptance()
    usual.add(outcome.sums)
    assert usual.length == 1


def test_a_running_reply_holds_no_more_memory_as_it_grows():
    choice = Choice(room=100)
    records = make_records([2] * 40_000)
    tracemalloc.start()
    peaks = []
    for _ in range(4):
        tracemalloc.reset_peak()
        for _ in range(10_000):
            choice.add(next(records))
        peaks.append(tracemalloc.get_traced_memory()[1])
    tracemalloc.stop()
    assert peaks[-1] < 1.1 * peaks[0]


def test_past_the_budget_only_requests_worth_a_look_keep_their_rounds(tmp_path):
    tracer = Tracer(Tracing(directory=tmp_path, max_spans_per_second=10), replica={})
    tracer.slo = Slo(ttft_ms=60_000, tpot_ms=1e6)
    ordinary = [serve(tracer, [3] * 10) for _ in range(60)]
    asked_for = serve(tracer, [3] * 10, headers={"traceparent": f"00-{'a' * 32}-{'b' * 16}-01"})
    late = serve(tracer, [3] * 10, age_seconds=100)
    drafting_badly = serve(tracer, [1] * 10)
    failed = serve(tracer, [3] * 10, error="ConnectionError", delivers=False)
    tracer.close()

    def single_rounds(trace_id):
        return [span.name for span in stored_spans(tmp_path, trace_id)].count("round")

    assert [single_rounds(each) for each in (ordinary[0], ordinary[-1])] == [10, 0]
    assert [single_rounds(each) for each in (asked_for, late, drafting_badly, failed)] == [10] * 4
    request, prefill, merged = stored_spans(tmp_path, ordinary[-1])
    assert (prefill.name, merged.name) == ("prefill", "merged_rounds")
    assert total([prefill, merged], "committed") == request.attributes["gen_ai.usage.output_tokens"] == 41
    assert request.attributes["total.accepted_by_position"] == [10, 10, 10, 0]
    assert request.attributes["slo"] == "met"
    assert stored_spans(tmp_path, late)[0].attributes["slo"] == "missed_ttft"


def test_a_summary_is_the_same_whichever_requests_kept_their_rounds(tmp_path):
    def summary_under(budget):
        folder = tmp_path / str(budget)
        tracer = Tracer(Tracing(directory=folder, max_spans_per_second=budget), replica={})
        for index in range(80):
            serve(tracer, [0, 1] * 6 if index % 4 == 0 else [4, 3] * 6)
        tracer.close()
        (replica,) = summarise(TraceFiles(folder).spans(), slowest=1)["replicas"]
        del replica["seconds"]["queue"]  # which is real time
        return replica, sum(path.read_text().count('"foredraft.round"') for path in folder.iterdir())

    (unlimited, all_rounds), (budgeted, kept_rounds), (bare, no_rounds) = map(summary_under, (None, 10, 0))
    assert all_rounds == 960 > kept_rounds > no_rounds == 0
    assert unlimited == budgeted == bare
    assert bare["per_position"] == [0.875, 0.75, 0.75, 0.375]
    assert bare["mean_accepted_length"] == 1 + (0.5 + 3 * 3.5) / 4


@pytest.mark.parametrize("flood", [Priority.ORDINARY, Priority.NOTABLE])
def test_a_flood_keeps_to_the_rate_and_leaves_room_for_a_failure(flood):
    clock = StandInClock()
    budget = SpanBudget(200, clock)
    spent_by_minute = []
    for _ in range(5):
        spent = 0
        for _ in range(6000):
            clock.now += 0.01
            detail = budget.detail_for(flood, most_spans=3000)
            if detail is not TOTALS_ONLY:
                spans = min(detail.most_spans, 600)
                budget.spend(spans)
                spent += spans
        spent_by_minute.append(spent)
    assert spent_by_minute[-1] == pytest.approx(200 * 60, rel=0.06)
    assert budget.detail_for(Priority.FAILURE, most_spans=3000) == Detail(3000)


def test_a_notable_request_that_cannot_have_its_rounds_gets_an_outline():
    budget = SpanBudget(200, StandInClock())
    budget.spend(int(0.85 * 200 * 120))
    assert budget.detail_for(Priority.ORDINARY, 3000) is TOTALS_ONLY
    choice = Choice(list(make_records([1] * 320)), delivered=641)
    trace = RequestTrace(start_trace({}, 1), {}, {"r": choice})
    _, _, *merged = build_spans(trace, None, budget.detail_for(Priority.NOTABLE, 3000))
    assert [span.attributes["foredraft.rounds"] for span in merged] == [10] * 32


@pytest.mark.parametrize(
    ("error", "age_seconds", "verdict"),
    [
        ("500", 0, "failed"),
        ("GenerationError", 0, "failed"),
        ("ConnectionError", 0, None),
        ("cancelled", 0, None),
        ("cancelled", 5, "missed_ttft"),
    ],
)
def test_a_request_without_a_token_is_judged_by_what_its_client_saw(tmp_path, error, age_seconds, verdict):
    tracer = Tracer(Tracing(directory=tmp_path), replica={})
    tracer.slo = Slo(ttft_ms=4000)
    context = replace(start_trace({}, 1), received_ns=time.time_ns() - age_seconds * 10**9)
    tracer.end(RequestTrace(context, {}, error=error, is_lost=error == "ConnectionError"))
    tracer.close()
    (request,) = stored_spans(tmp_path, context.trace_id)
    assert request.attributes.get("slo") == verdict
