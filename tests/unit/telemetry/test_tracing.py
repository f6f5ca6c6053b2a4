"""From a request's round records to its spans."""

import pytest

from foredraft.cluster.config import Tracing
from foredraft.telemetry.context import start_trace
from foredraft.telemetry.tracing.gathered import RequestTrace
from foredraft.telemetry.tracing.tracer import Tracer
from tests.support.serving import read_trace, stored_spans
from tests.unit.telemetry.known_request import RECORDS, serve_request


@pytest.fixture
def tracer(tmp_path):
    tracer = Tracer(Tracing(directory=tmp_path), replica={})
    yield tracer
    tracer.close()


def test_a_round_pairs_its_verify_with_the_draft_of_the_step_before(tracer, tmp_path):
    _request, *spans = read_trace(tmp_path, serve_request(tracer, delivered=5))
    assert [(span.name, span.start, span.end) for span in spans] == [
        ("prefill", 0, 60),
        ("round", 60, 160),
        ("draft", 60, 90),
        ("verify", 100, 160),
    ]


def test_tokens_past_a_stop_string_are_not_committed(tracer, tmp_path):
    spans = read_trace(tmp_path, serve_request(tracer, delivered=6))
    rounds = [span.attributes for span in spans if span.name == "round"]
    assert [attributes["accepted"] for attributes in rounds] == [3, 2]
    assert [attributes["committed"] for attributes in rounds] == [4, 1]


def test_a_trace_waits_for_late_records_and_closing_flushes_it(tracer, tmp_path):
    waiting = serve_request(tracer, delivered=50, records=RECORDS[:2])
    tracer.on_rounds(RECORDS[2:])

    # The tracer takes ended requests in order, so it has passed over the first once a second is written.
    later = RequestTrace(start_trace({}, sample_ratio=1), attributes={})
    tracer.end(later)
    read_trace(tmp_path, later.context.trace_id)
    assert stored_spans(tmp_path, waiting) == []

    tracer.close()
    names = [span.name for span in stored_spans(tmp_path, waiting)]
    assert names.count("round") == 3


def test_unsampled_requests_are_counted_but_not_written(tracer, tmp_path):
    serve_request(tracer, sample_ratio=0)
    tracer.close()
    assert tracer.totals.rounds == 3
    assert tracer.totals.accepted == 5
    assert list(tmp_path.iterdir()) == []
