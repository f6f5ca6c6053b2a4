import base64
import json
import threading

from google.protobuf.json_format import ParseDict
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from foredraft.cluster.config import Tracing
from foredraft.telemetry.channel import ADDRESS_VARIABLE, RoundReader, StepWriter
from foredraft.telemetry.context import start_trace
from foredraft.telemetry.export.queue import ExportQueue
from foredraft.telemetry.records import Interval, Round, StepCounts, StepTimes
from foredraft.telemetry.tracing.spans import RequestTrace
from foredraft.telemetry.tracing.tracer import Tracer
from tests.support.collector import collector
from tests.support.serving import read_trace, stored_spans, wait_for


def record(step, proposed, accepted):
    start = 100 * step
    return Round(
        "r",
        step == 0,
        proposed,
        accepted,
        accepted + 1,
        1,
        Interval(start, start + 60),
        Interval(start + 60, start + 90),
    )


ROUNDS = [record(0, 0, 0), record(1, 3, 3), record(2, 3, 2), record(3, 3, 0)]


def serve_one(tracer, delivered=9, ratio=1.0, rounds=ROUNDS, text=""):
    trace = RequestTrace(start_trace({}, ratio), {"gen_ai.request.temperature": 0.5})
    choice = tracer.follow(trace, "r")
    choice.delivered, choice.text = delivered, text
    tracer.on_rounds(rounds)
    tracer.end(trace)
    return trace.context.trace_id


def test_a_round_pairs_its_verify_with_the_draft_of_the_step_before(tmp_path):
    spans = read_trace(tmp_path, serve_one(Tracer(Tracing(directory=tmp_path), {}), delivered=5))
    assert [(span.name, span.start, span.end) for span in spans[1:]] == [
        ("prefill", 0, 60),
        ("round", 60, 160),
        ("draft", 60, 90),
        ("verify", 100, 160),
    ]


def test_tokens_past_a_stop_string_are_not_committed(tmp_path):
    spans = read_trace(tmp_path, serve_one(Tracer(Tracing(directory=tmp_path), {}), delivered=6))
    assert [(s.attributes["accepted"], s.attributes["committed"]) for s in spans if s.name == "round"] == [
        (3, 4),
        (2, 1),
    ]


def test_a_trace_waits_for_late_records_and_closing_flushes_it(tmp_path):
    tracer = Tracer(Tracing(directory=tmp_path), {})
    trace_id = serve_one(tracer, delivered=50, rounds=ROUNDS[:2])
    tracer.on_rounds(ROUNDS[2:])
    assert not stored_spans(tmp_path, trace_id)
    tracer.close()
    assert sum(span.name == "round" for span in stored_spans(tmp_path, trace_id)) == 3


def test_unsampled_requests_are_counted_but_not_written(tmp_path):
    tracer = Tracer(Tracing(directory=tmp_path), {})
    serve_one(tracer, ratio=0)
    tracer.close()
    assert (tracer.totals.rounds, tracer.totals.accepted, list(tmp_path.iterdir())) == (3, 5, [])


def test_files_and_otlp_carry_the_same_spans(tmp_path):
    with collector() as (endpoint, received):
        tracer = Tracer(Tracing(directory=tmp_path, otlp_endpoint=endpoint, capture_text=True), {})
        serve_one(tracer, text='line\n"<b>\x1b 你')
        tracer.close()

    def ids_as_base64(fields):  # the one way in which OTLP's JSON differs from protobuf's
        return {
            k: base64.b64encode(bytes.fromhex(v)).decode() if k.endswith("Id") else v
            for k, v in fields.items()
        }

    (path,) = tmp_path.iterdir()
    stored = ParseDict(json.loads(path.read_text(), object_hook=ids_as_base64), ExportTraceServiceRequest())
    for span in received:
        span.ClearField("flags")
        span.ClearField("status")
    assert list(stored.resource_spans[0].scope_spans[0].spans) == received
    assert received[0].attributes[-1].value.array_value.values[0].string_value == 'line\n"<b>\x1b 你'


def test_the_directory_stays_bounded_and_keeps_the_newest_trace_and_other_files(tmp_path):
    (tmp_path / "mine.jsonl").write_text("{}\n")
    tracer = Tracer(Tracing(directory=tmp_path, max_megabytes=0.1), {})
    trace_ids = [serve_one(tracer) for _ in range(100)]
    tracer.close()
    assert 50_000 < sum(path.stat().st_size for path in tmp_path.glob("foredraft-*")) <= 100_000
    assert (bool(stored_spans(tmp_path, trace_ids[0])), bool(stored_spans(tmp_path, trace_ids[-1]))) == (
        False,
        True,
    )
    assert (tmp_path / "mine.jsonl").exists()


def test_an_unwritable_directory_drops_spans_and_recovers(tmp_path):
    (blocker := tmp_path / "traces").touch()
    tracer = Tracer(Tracing(directory=blocker), {})
    serve_one(tracer)
    wait_for(lambda: tracer.dropped_spans == 11)
    blocker.unlink()
    assert len(read_trace(blocker, serve_one(tracer))) == 11


def test_a_stuck_exporter_holds_a_bounded_number_of_spans():
    entered, release, exported = threading.Event(), threading.Event(), []

    class Stuck:
        def export(self, traces):
            entered.set()
            release.wait()
            exported.extend(traces)

    queue = ExportQueue(Stuck(), max_spans=4)
    queue.put(["span"])
    entered.wait()
    for _ in range(5):
        queue.put(["span"] * 2)
    release.set()
    queue.close()
    assert (len(exported), queue.dropped_spans) == (3, 6)


def test_counts_and_times_are_joined_in_either_order(tmp_path, monkeypatch):
    records = []
    reader = RoundReader(tmp_path, lambda step: records.extend(step.rounds))
    monkeypatch.setenv(ADDRESS_VARIABLE, reader.address)
    writer, times = StepWriter(), [Interval(1, 2), Interval(3, 4)]
    writer.send(StepTimes(0, times[0], None))
    writer.send(StepCounts(0, ["a"], [0], [1], [0], [1]))
    writer.send(StepCounts(1, ["a", "b"], [2, 0], [2, 0], [1, 0], [3, 0]))
    writer.send(StepTimes(1, times[1], None))
    wait_for(lambda: len(records) == 3)
    reader.close()
    assert [(r.request, r.batch_size, r.verify) for r in records] == [
        ("a", 1, times[0]),
        ("a", 2, times[1]),
        ("b", 2, times[1]),
    ]
