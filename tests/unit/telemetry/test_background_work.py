"""A target's background threads outlive their failures, hold a bounded amount, and count what they lose."""

import gc
import logging
import socket
import threading
import weakref
from types import SimpleNamespace

import pytest

from foredraft.cluster.config import Tracing
from foredraft.deployments.target.request_timing import RequestTimer, TimedRequest
from foredraft.telemetry.channel import ADDRESS_VARIABLE, RoundReader, StepWriter
from foredraft.telemetry.context import start_trace
from foredraft.telemetry.export.queue import ExportQueue
from foredraft.telemetry.guard import Guard
from foredraft.telemetry.records import ENGINE_SHIFT, Interval, StepCounts, StepTimes, join
from foredraft.telemetry.tracing import tracer as tracer_module
from foredraft.telemetry.tracing.gathered import RequestTrace
from foredraft.telemetry.tracing.tracer import Tracer
from tests.support.collector import collector
from tests.support.serving import read_trace, stored_spans, wait_for
from tests.unit.telemetry.known_request import RECORDS, SPANS_A_REQUEST, serve_request

UNBUILT_SPANS = 1 + len(RECORDS)  # what a trace that is dropped before it is built counts for
NOWHERE = Tracing(directory=None)


@pytest.fixture
def tracer(tmp_path):
    tracer = Tracer(Tracing(directory=tmp_path), replica={})
    yield tracer
    tracer.close()


def begin_request(tracer):
    trace = RequestTrace(start_trace({}, 1), attributes={})
    choice = tracer.follow(trace, "r")
    tracer.on_rounds(RECORDS[:2])
    return trace, choice


def is_freed(reference):
    gc.collect(0)
    return reference() is None


def export_threads():
    return {thread for thread in threading.enumerate() if thread.name == "foredraft-export"}


def counts(step):
    return StepCounts(step, requests=["a"], proposed=[0], sampled=[1], had=[0], has=[1])


def times(step):
    return StepTimes(step, Interval(1, 2), draft=None)


def test_a_guard_counts_every_failure_logs_the_first_and_lets_an_exit_pass(caplog):
    guard = Guard(logging.getLogger("a test"), "Lost one")
    for _ in range(3):
        with guard:
            raise ValueError("the cause")
    with pytest.raises(SystemExit), guard:
        raise SystemExit
    assert guard.failures == 3
    assert caplog.messages == ["Lost one (1 so far)."]
    assert "the cause" in caplog.text


def test_a_trace_that_cannot_be_built_is_counted_and_the_next_is_exported(tracer, tmp_path):
    trace, choice = begin_request(tracer)
    tracer.on_rounds(RECORDS[2:])
    choice.rounds[0] = SimpleNamespace(committed=1)  # no round record
    tracer.end(trace)
    assert len(read_trace(tmp_path, serve_request(tracer))) == SPANS_A_REQUEST
    assert tracer.dropped_spans == UNBUILT_SPANS


@pytest.mark.parametrize(("bound", "value"), [("_MAX_ENDED_REQUESTS", 3), ("_MAX_ENDED_RECORDS", 12)])
def test_traces_past_the_bound_are_dropped_and_counted(tracer, tmp_path, monkeypatch, bound, value):
    monkeypatch.setattr(tracer_module, bound, value)
    # Each waits for the records of tokens that it never had.
    trace_ids = [serve_request(tracer, delivered=50) for _ in range(5)]
    assert tracer.dropped_spans == 2 * UNBUILT_SPANS
    assert tracer._choices == {}
    tracer.close()
    assert [bool(stored_spans(tmp_path, each)) for each in trace_ids] == [True, True, True, False, False]


def test_a_sequence_that_arrives_after_its_client_has_left_is_not_kept(tracer):
    timer = RequestTimer(on_arrival=lambda count: None, observers=[])
    trace = RequestTrace(start_trace({}, 1), attributes={})
    timed = TimedRequest(trace, on_first_token=lambda: None)
    timer.end(timed)
    tracer.end(trace)

    timer.add_sequence(timed, "r")
    references = [weakref.ref(timed), weakref.ref(tracer.follow(trace, "r"))]
    del timed
    assert all(map(is_freed, references))


def test_a_new_sample_ratio_keeps_the_exporter(tracer, tmp_path):
    read_trace(tmp_path, serve_request(tracer))
    tracer.reconfigure(Tracing(directory=tmp_path, sample_ratio=0.5))
    read_trace(tmp_path, serve_request(tracer))
    assert len(list(tmp_path.iterdir())) == 1


def test_each_trace_goes_where_the_config_says_and_no_thread_is_left(tmp_path):
    threads_before = export_threads()
    tracer = Tracer(Tracing(directory=tmp_path / "first"), replica={})
    first = serve_request(tracer)
    read_trace(tmp_path / "first", first)
    with collector() as (endpoint, received):
        tracer.reconfigure(Tracing(directory=tmp_path / "second", otlp_endpoint=endpoint))
        second = serve_request(tracer)
        read_trace(tmp_path / "second", second)
        tracer.reconfigure(NOWHERE)
    assert {span.trace_id.hex() for span in received} == {second}
    assert not stored_spans(tmp_path / "first", second)
    assert export_threads() <= threads_before
    tracer.close()


def test_turning_tracing_off_under_a_request_keeps_nothing_of_it(tracer):
    trace, _ = begin_request(tracer)
    tracer.reconfigure(NOWHERE)
    tracer.end(trace)
    wait_for(lambda: tracer._choices == {})
    assert tracer._followed == {}


def test_turning_tracing_on_under_a_request_exports_no_half_trace(tmp_path):
    tracer = Tracer(NOWHERE, replica={})
    trace, _ = begin_request(tracer)
    tracer.reconfigure(Tracing(directory=tmp_path))
    tracer.end(trace)
    later = serve_request(tracer)
    tracer.close()
    assert not stored_spans(tmp_path, trace.context.trace_id)
    assert stored_spans(tmp_path, later)


@pytest.mark.parametrize("settings", [[True, False], [False, True], [True, False, True], [True, True]])
def test_a_trace_has_text_only_if_that_was_captured_all_along(tracer, tmp_path, settings):
    first, *later = [Tracing(directory=tmp_path, capture_text=is_on) for is_on in settings]
    tracer.reconfigure(first)
    trace, _ = begin_request(tracer)
    for config in later:
        tracer.reconfigure(config)
    tracer.end(trace)
    request, *_ = read_trace(tmp_path, trace.context.trace_id)
    assert ("outputs" in request.attributes) == all(settings)


def test_spans_that_a_replaced_exporter_dropped_stay_counted(tmp_path):
    (tmp_path / "a file").touch()
    tracer = Tracer(Tracing(directory=tmp_path / "a file"), replica={})
    serve_request(tracer)
    wait_for(lambda: tracer.dropped_spans)
    tracer.reconfigure(NOWHERE)
    assert tracer.dropped_spans == SPANS_A_REQUEST
    tracer.close()


def test_a_closed_queue_counts_what_it_gives_up_and_closes_its_exporter():
    entered = threading.Event()
    released = threading.Event()
    closed = threading.Event()

    class StuckExporter:
        def export(self, traces):
            entered.set()
            released.wait()

        def close(self):
            closed.set()

    queue = ExportQueue(StuckExporter())
    queue.put(["exported"])
    assert entered.wait(20)
    queue.put(["queued"] * 2)
    queue.close(timeout=0)
    queue.put(["late"] * 3)
    assert queue.dropped_spans == 5
    released.set()
    assert closed.wait(20)


def test_an_observer_that_fails_costs_the_others_nothing():
    seen = []
    broken = SimpleNamespace(on_step=lambda step: 1 / 0)
    timer = RequestTimer(lambda count: None, [broken, SimpleNamespace(on_step=seen.append)])
    timer.on_step(join(counts(0), times(0)))
    assert len(seen) == 1


def test_the_reader_outlives_failures_and_knows_each_engines_step_without_its_times(tmp_path, monkeypatch):
    accept = RoundReader._accept
    errors = [OSError("too many open files")]

    def fail_once(reader, selector):
        if errors:
            raise errors.pop()
        accept(reader, selector)

    monkeypatch.setattr(RoundReader, "_accept", fail_once)
    reader = RoundReader(tmp_path, on_step=lambda step: 1 / 0)
    monkeypatch.setenv(ADDRESS_VARIABLE, reader.address)
    with socket.socket(socket.AF_UNIX) as garbler:
        garbler.connect(reader.address)
        garbler.sendall(b"\0\0\0\3bad")
    writer = StepWriter()
    of_the_second_engine = (1 << ENGINE_SHIFT) + 7
    for report in (counts(0), times(0), counts(1), counts(of_the_second_engine)):
        writer.send(report)

    wait_for(lambda: reader.latest_steps == {0: 1, 1: of_the_second_engine})
    wait_for(lambda: len(reader._buffers) == 1)  # the garbler's has gone
    reader.close()
