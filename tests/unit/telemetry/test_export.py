"""Spans on their way to files and to a collector."""

import base64
import json
import threading

from google.protobuf.json_format import ParseDict
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from foredraft.cluster.config import Tracing
from foredraft.telemetry.analysis.reading import TraceFiles
from foredraft.telemetry.analysis.requests import read_requests
from foredraft.telemetry.context import start_trace
from foredraft.telemetry.export.directory import make_room
from foredraft.telemetry.export.files import FileExporter
from foredraft.telemetry.export.queue import ExportQueue
from foredraft.telemetry.tracing.gathered import RequestTrace
from foredraft.telemetry.tracing.spans import build_spans
from foredraft.telemetry.tracing.tracer import Tracer
from tests.support.collector import collector
from tests.support.serving import read_trace, wait_for
from tests.unit.telemetry.known_request import SPANS_A_REQUEST, serve_request


def with_ids_in_base64(fields):
    """Undo the one way in which OTLP's JSON differs from protobuf's."""
    for key in ("traceId", "spanId", "parentSpanId"):
        if key in fields:
            fields[key] = base64.b64encode(bytes.fromhex(fields[key])).decode()
    return fields


def test_files_and_otlp_carry_the_same_spans(tmp_path):
    awkward_text = 'line\n"<b>\x1b 你'
    with collector() as (endpoint, received):
        tracer = Tracer(Tracing(directory=tmp_path, otlp_endpoint=endpoint, capture_text=True), replica={})
        serve_request(tracer, text=awkward_text)
        tracer.close()

    (path,) = tmp_path.iterdir()
    document = json.loads(path.read_bytes(), object_hook=with_ids_in_base64)
    stored = ParseDict(document, ExportTraceServiceRequest())
    for span in received:  # the SDK fills these in where a file leaves them at their defaults
        span.ClearField("flags")
        span.ClearField("status")
    assert list(stored.resource_spans[0].scope_spans[0].spans) == received

    request_attributes = {attribute.key: attribute.value for attribute in received[0].attributes}
    (output,) = request_attributes["foredraft.outputs"].array_value.values
    assert output.string_value == awkward_text


def test_a_full_directory_packs_its_oldest_files_and_only_then_deletes_them(tmp_path):
    (tmp_path / "mine.jsonl").write_text("{}\n")

    def serve_through_replicas(count):
        """Three at a time, each of which makes room among the others' files."""
        tracers = [Tracer(Tracing(directory=tmp_path, max_megabytes=0.2), replica={}) for _ in range(3)]
        trace_ids = [serve_request(tracers[index % 3], delivered=0) for index in range(count)]
        for tracer in tracers:
            tracer.close()
        assert sum(path.stat().st_size for path in tmp_path.glob("foredraft-*")) <= 200_000
        return trace_ids

    def held():
        files = TraceFiles(tmp_path)
        trace_ids = [request.trace_id for request in read_requests(files.spans())]
        assert not files.notes
        return trace_ids

    first = serve_through_replicas(150)
    assert list(tmp_path.glob("*.jsonl.gz"))
    assert sorted(held()) == sorted(first)

    later = serve_through_replicas(450)
    assert first[0] not in held()
    assert later[-1] in held()
    assert sum(path.stat().st_size for path in tmp_path.glob("foredraft-*.jsonl")) > 35_000
    assert (tmp_path / "mine.jsonl").exists()


def test_a_file_that_is_packed_after_it_was_listed_is_still_read(tmp_path):
    tracer = Tracer(Tracing(directory=tmp_path), replica={})
    serve_request(tracer)
    tracer.close()
    files = TraceFiles(tmp_path)
    make_room(tmp_path, max_bytes=files.paths[0].stat().st_size - 1, spared=tmp_path)
    assert [path.suffix for path in tmp_path.iterdir()] == [".gz"]
    assert sum(len(spans) for _, spans in files.spans()) == SPANS_A_REQUEST


def test_a_replica_whose_file_was_packed_goes_on_in_another_so_that_nothing_is_overwritten(tmp_path):
    exporter = FileExporter(tmp_path, 10**8, {"service.name": "foredraft"})
    for _ in range(2):
        exporter.export([build_spans(RequestTrace(start_trace({}, 1), {}), None)] * 20)
        size = sum(path.stat().st_size for path in tmp_path.iterdir())
        make_room(tmp_path, max_bytes=size - 1, spared=tmp_path)
    assert [path.suffix for path in tmp_path.iterdir()] == [".gz", ".gz"]


def test_an_unwritable_directory_drops_spans_and_recovers(tmp_path):
    directory = tmp_path / "traces"
    directory.touch()  # a file is in the way
    tracer = Tracer(Tracing(directory=directory), replica={})
    serve_request(tracer)
    wait_for(lambda: tracer.dropped_spans == SPANS_A_REQUEST)

    directory.unlink()
    assert len(read_trace(directory, serve_request(tracer))) == SPANS_A_REQUEST


class StuckExporter:
    """A stand-in for an exporter that does not return until it is released."""

    def __init__(self):
        self.entered = threading.Event()
        self.released = threading.Event()
        self.traces = []

    def export(self, traces):
        self.entered.set()
        self.released.wait()
        self.traces.extend(traces)


def test_a_stuck_exporter_holds_a_bounded_number_of_spans():
    exporter = StuckExporter()
    queue = ExportQueue(exporter, max_spans=4)
    queue.put(["first"])
    exporter.entered.wait()
    for name in "abcde":
        queue.put([name, name])
    exporter.released.set()
    queue.close()

    assert exporter.traces == [["first"], ["a", "a"], ["b", "b"]]
    assert queue.dropped_spans == 6
