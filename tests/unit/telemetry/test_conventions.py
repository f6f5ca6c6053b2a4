"""OpenTelemetry's standard variables and headers, and the config's keys that win over them."""

import os

import pytest

from foredraft.cluster.config import Tracing, parse_config
from foredraft.cluster.config.live import live_settings, with_settings
from foredraft.telemetry.context import response_id_in, start_trace
from foredraft.telemetry.environment import Collector, collector_of, sampler_of
from foredraft.telemetry.export.otlp import OtlpExporter
from foredraft.telemetry.tags import baggage_with, read_tags
from foredraft.telemetry.tracing.gathered import RequestTrace
from foredraft.telemetry.tracing.spans import build_spans
from foredraft.telemetry.tracing.tracer import Tracer
from tests.support.collector import collector, grpc_collector
from tests.support.serving import stored_spans
from tests.unit.telemetry.known_request import SPANS_A_REQUEST, serve_request

SAMPLED = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01"}
UNSAMPLED = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-00"}
HTTP = "http/protobuf"


@pytest.fixture(autouse=True)
def set_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)

    def set_each(**values):
        for name, value in values.items():
            monkeypatch.setenv(f"OTEL_{name}", value)

    return set_each


@pytest.mark.parametrize(("protocol", "receiver"), [(HTTP, collector), ("grpc", grpc_collector)])
def test_the_variables_alone_send_a_whole_trace(set_variables, protocol, receiver):
    with receiver() as (endpoint, received):
        set_variables(
            EXPORTER_OTLP_ENDPOINT=endpoint,
            EXPORTER_OTLP_PROTOCOL=protocol,
            EXPORTER_OTLP_HEADERS="authorization=Bearer%20key",
            SERVICE_NAME="chat",
            RESOURCE_ATTRIBUTES="region=unknown_region,host.id=theirs",
        )
        tracer = Tracer(Tracing(directory=None), replica={"host.id": "ours"})
        serve_request(tracer, headers=SAMPLED | {"tracestate": "one=1,two=2"})
        tracer.close()
    assert len(received) == SPANS_A_REQUEST
    assert {span.trace_state for span in received} == {"one=1,two=2"}
    assert received.headers["authorization"] == "Bearer key"
    wanted = {"service.name": "chat", "region": "unknown_region", "host.id": "ours"}
    assert received.resource.items() >= wanted.items()


def test_traces_that_together_pass_grpcs_limit_on_a_message_all_arrive():
    trace = RequestTrace(start_trace({}, 1), {"foredraft.outputs": ["你" * 100_000]})
    with grpc_collector() as (endpoint, received):
        exporter = OtlpExporter(Collector(endpoint, "grpc"), {"service.name": "foredraft"})
        exporter.export([build_spans(trace, None) for _ in range(20)])
        exporter.close()
    assert len(received) == 20


@pytest.mark.parametrize(
    ("variables", "keys", "expected"),
    [
        ({}, {}, None),
        ({"ENDPOINT": "http://a:1/base/"}, {}, ("http://a:1/base/v1/traces", HTTP)),
        ({"ENDPOINT": "http://a:1", "TRACES_ENDPOINT": "http://b:2/in"}, {}, ("http://b:2/in", HTTP)),
        ({"ENDPOINT": "a:1", "PROTOCOL": HTTP, "TRACES_PROTOCOL": "grpc"}, {}, ("a:1", "grpc")),
        ({"ENDPOINT": "http://a:1", "PROTOCOL": "smoke"}, {}, ("http://a:1/v1/traces", HTTP)),
        ({"TRACES_ENDPOINT": "http://a:1"}, {"otlp_endpoint": "http://c:3"}, ("http://c:3/v1/traces", HTTP)),
        ({"ENDPOINT": "http://a:1"}, {"otlp_endpoint": None}, None),
        ({"PROTOCOL": "grpc"}, {"otlp_endpoint": "http://c:4317"}, ("http://c:4317", "grpc")),
        ({"PROTOCOL": "grpc"}, {"otlp_endpoint": "https://c"}, ("https://c/v1/traces", HTTP)),
        ({"ENDPOINT": "http://a:1", "PROTOCOL": HTTP}, {"otlp_protocol": "gRPC"}, ("http://a:1", "grpc")),
    ],
)
def test_the_collector_is_the_configs_or_else_the_variables(set_variables, variables, keys, expected):
    set_variables(**{f"EXPORTER_OTLP_{name}": value for name, value in variables.items()})
    assert collector_of(Tracing(**keys)) == (expected and Collector(*expected))


def test_no_exporter_means_no_collector_of_the_variables(set_variables):
    set_variables(EXPORTER_OTLP_ENDPOINT="http://a:1", TRACES_EXPORTER="none")
    assert collector_of(Tracing()) is None


def test_a_disabled_sdk_writes_nothing_and_still_counts(set_variables, tmp_path):
    set_variables(SDK_DISABLED="TRUE")
    tracer = Tracer(Tracing(directory=tmp_path), replica={})
    serve_request(tracer)
    tracer.close()
    assert (list(tmp_path.iterdir()), tracer.totals.rounds) == ([], 3)


@pytest.mark.parametrize(
    ("sampler", "keys", "expected"),  # without a parent, with a sampled one, and with an unsampled one
    [
        (None, {}, [True, True, False]),
        ("always_off", {}, [False, False, False]),
        ("always_on", {}, [True, True, True]),
        ("parentbased_traceidratio", {}, [False, True, False]),
        ("always_off", {"sample_ratio": 1}, [True, True, False]),
        ("always_on", {"sample_ratio": 0}, [False, True, False]),
    ],
)
def test_a_given_sample_ratio_wins_over_the_samplers_variables(set_variables, sampler, keys, expected):
    if sampler:
        set_variables(TRACES_SAMPLER=sampler, TRACES_SAMPLER_ARG="0")
    chosen = sampler_of(Tracing(**keys))
    assert [start_trace(headers, chosen).sampled for headers in ({}, SAMPLED, UNSAMPLED)] == expected


def test_a_bad_variable_of_the_sdks_stops_no_gateway(set_variables, caplog):
    set_variables(ATTRIBUTE_COUNT_LIMIT="many")
    assert start_trace({}, sampler_of(Tracing())).sampled
    assert "OTEL_ATTRIBUTE_COUNT_LIMIT" in caplog.text


def test_a_live_change_can_give_a_key_and_leave_it_to_the_variables_again():
    left = parse_config({})
    given = parse_config({"tracing": {"sample_ratio": 1}})
    assert left.tracing.sample_ratio == left.model_dump()["tracing"]["sample_ratio"] == 1
    assert not with_settings(left, {"limits": {"stall_s": 5}}).tracing.is_given("sample_ratio")
    assert with_settings(left, live_settings(given)).tracing.is_given("sample_ratio")
    assert not with_settings(given, live_settings(left)).tracing.is_given("sample_ratio")


def test_a_long_tracestate_loses_its_long_entries_and_then_its_last():
    short = [f"k{index}={'v' * 97}" for index in range(7)]
    state = ",".join([f"long={'x' * 200}", *short])
    assert start_trace(SAMPLED | {"tracestate": state}, 1).trace_state == ",".join(short[:5])


def test_baggage_becomes_a_bounded_number_of_attributes_of_the_request(tmp_path):
    entries = ["team = caf%C3%A9%0A<b>;property", "no value", f"{'k' * 65}=1", f"long={'v' * 500}"]
    entries += [f"n{index}={index}" for index in range(30)]
    tracer = Tracer(Tracing(directory=tmp_path), replica={})
    trace_id = serve_request(tracer, headers={"baggage": ",".join(entries)})
    tracer.close()
    attributes = stored_spans(tmp_path, trace_id)[0].attributes
    tags = {key: value for key, value in attributes.items() if key.startswith("tag.")}
    assert (tags["tag.team"], tags["tag.long"], tags["tag.n13"]) == ("café\n<b>", "v" * 128, "13")
    assert (len(tags), attributes["dropped_tags"]) == (16, 18)


def test_tags_arrive_as_they_were_given_and_ahead_of_other_baggage():
    tags = {"team": "a,b; c=d+é%20", "tier": 2}
    header = baggage_with(tags, "team=theirs," + ",".join(f"n{index}=1" for index in range(20)))
    arrived, _ = read_tags({"baggage": header})
    assert list(arrived.items())[:3] == [("team", tags["team"]), ("tier", "2"), ("n0", "1")]


@pytest.mark.parametrize(
    ("start", "expected"),
    [
        (b'{"id":"cmpl-1","choices":[{"id":"other"}]}', "cmpl-1"),
        (b'event: response.created\ndata: {"response":{"id":"resp_1"}}', "resp_1"),
        (b": keep-alive\n\n", ""),
    ],
)
def test_a_response_id_is_read_from_the_start_of_a_reply(start, expected):
    assert response_id_in(start) == expected
