"""The spans that a served request leaves agree with its reply."""

import asyncio
import time

import httpx
import pytest

import foredraft
from tests.support.serving import read_gateway_spans, read_trace, total, wait_for

pytestmark = [pytest.mark.engine, pytest.mark.alone]

REPETITIVE = "red green blue, " * 30  # more than one prefill chunk


def complete(cluster, app, headers=None, **body):
    """The reply to a completion request, and its spans."""
    body = {"prompt": REPETITIVE, "max_tokens": 14, "temperature": 0} | body
    response = httpx.post(f"{cluster.url}/{app}/v1/completions", json=body, headers=headers, timeout=60)
    return response.json(), read_trace(cluster.folder / "traces", response.headers["x-trace-id"])


def assert_rounds_follow_in_order(spans, request, prefill):
    """A round with a proposal is a draft and then a verify, and begins after the one before it has ended."""
    previous = prefill
    for span in spans:
        if span.name != "round" or not span.attributes["proposed"]:
            continue
        draft, verify = [child for child in spans if child.parent == span.id]
        assert (span.parent, draft.name, verify.name) == (request.id, "draft", "verify")
        assert (span.start, span.end) == (draft.start, verify.end)
        assert previous.end <= draft.start < draft.end <= verify.start < verify.end < request.end
        previous = span


@pytest.mark.parametrize("method", ["ngram", "suffix", "draft_model"])
def test_a_trace_counts_what_vllm_counts(cluster, method):
    began = time.time_ns()
    reply, spans = complete(cluster, method)
    counts = reply["metrics"]["speculative_decoding"]
    rounds = [span for span in spans if span.name == "round"]
    assert total(spans, "committed") == reply["usage"]["completion_tokens"] == 14
    assert total(rounds, "proposed") == counts["num_draft_tokens"]
    accepted = [span.attributes["accepted"] for span in rounds]
    histogram = [accepted.count(length) for length in range(counts["num_spec_tokens"] + 1)]
    assert histogram == counts["acceptance_histogram"]
    assert sum(accepted) > 0

    request, prefill = spans[:2]
    assert (request.name, prefill.name) == ("request", "prefill")
    assert (prefill.attributes["committed"], prefill.attributes["chunks"]) == (1, 2)
    assert request.attributes["gen_ai.usage.input_tokens"] == reply["usage"]["prompt_tokens"]
    assert began < request.start < prefill.start < prefill.end
    assert_rounds_follow_in_order(spans, request, prefill)
    assert "green" not in repr(spans)  # no text is captured by default


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
@pytest.mark.parametrize(
    "options",
    [{"max_tokens": 1}, {"stop": ["blue"]}, {"n": 2, "temperature": 1.0}, {"prompt": ["One, two,", "A, B,"]}],
    ids=["one token", "stop string", "two choices", "two prompts"],
)
def test_committed_sums_to_the_completion_tokens(cluster, method, options):
    reply, spans = complete(cluster, method, **options)
    assert total(spans, "committed") == reply["usage"]["completion_tokens"] > 0
    finish_reasons = [choice["finish_reason"] for choice in reply["choices"]]
    assert spans[0].attributes["gen_ai.response.finish_reasons"] == finish_reasons


def test_an_incoming_traceparent_is_continued(cluster):
    _, spans = complete(cluster, "none", {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01"}, max_tokens=2)
    assert spans == read_trace(cluster.folder / "traces", "a" * 32)
    assert [span.name for span in spans] == ["request", "prefill", "round", "verify"]
    assert spans[0].parent == "b" * 16


def test_concurrent_requests_share_steps_and_keep_their_own_traces(cluster):
    async def ask_all():
        client = foredraft.AsyncClient(cluster.ray_address, "none")
        return await asyncio.gather(
            *(client.generate("Once", max_tokens=20 + n, ignore_eos=True) for n in range(7))
        )

    traces = [read_trace(cluster.folder / "traces", reply.trace_id) for reply in asyncio.run(ask_all())]
    assert [total(spans, "committed") for spans in traces] == list(range(20, 27))
    assert max(span.attributes.get("batch_size", 0) for span in traces[0]) > 5  # Serve's own default limit


def test_the_gateways_spans_hang_under_the_request_and_carry_the_callers_state(cluster):
    headers = [
        ("traceparent", f"00-{'9' * 32}-{'b' * 16}-01"),
        ("tracestate", "one=1"),
        ("tracestate", "two=2"),
    ]
    headers += [("baggage", "team=search"), ("baggage", "tier=paid")]
    reply, spans = complete(cluster, "ngram", headers)
    gateway, queue, route = read_gateway_spans(cluster.folder / "traces", "9" * 32)
    request, prefill, *_ = spans
    assert (gateway.name, queue.name, route.name) == ("gateway", "queue", "route")
    assert (request.parent, gateway.parent, queue.parent) == ("b" * 16, request.id, gateway.id)
    assert {span.state for span in [*spans, gateway, queue, route]} == {"one=1,two=2"}
    assert route.attributes["reason"] == "only replica"

    attributes = request.attributes
    assert (attributes["tag.team"], attributes["tag.tier"]) == ("search", "paid")
    assert (attributes["gen_ai.response.id"], attributes["gen_ai.response.model"]) == (
        reply["id"],
        reply["model"],
    )
    # The target works out the arrival from a duration, so it is late only by a message's way.
    assert gateway.start <= request.start < prefill.start
    assert attributes["ttft_ns"] == prefill.end - request.start < gateway.attributes["ttft_ns"]


def test_a_clients_mistake_is_no_error_of_the_targets_or_of_the_gateways(cluster):
    _, (request,) = complete(cluster, "none", temperature=-1)
    assert (request.attributes["http.response.status_code"], request.is_error) == (400, False)
    assert not {"error.type", "slo"} & request.attributes.keys()

    for body, status in [(b"{", 400), (b'{"model": "other"}', 404), (bytes(33_000_000), 413)]:
        response = httpx.post(f"{cluster.url}/none/v1/completions", content=body, timeout=60)
        gateway, _, refusal = read_gateway_spans(cluster.folder / "traces", response.headers["x-trace-id"])
        assert response.status_code == refusal.attributes["http.response.status_code"] == status
        assert (gateway.parent, gateway.is_error, refusal.is_error) == (None, False, False)


@pytest.mark.parametrize("app", ["ngram", "suffix"], ids=["grpc", "http"])
def test_a_request_arrives_whole_in_a_real_collector_and_its_store(cluster, store, app):
    if store is None:
        pytest.skip("otel-tui and tmux are not installed")
    body = {"prompt": REPETITIVE, "max_tokens": 14, "temperature": 0}
    trace_id = httpx.post(f"{cluster.url}/{app}/v1/completions", json=body, timeout=60).headers["x-trace-id"]
    written = read_trace(cluster.folder / "traces", trace_id) + read_gateway_spans(
        cluster.folder / "traces", trace_id
    )

    def all_names():
        names = store.span_names(trace_id)
        return names if len(names) >= len(written) else None

    names = wait_for(all_names, 60, "all the spans")
    assert names[0] == "request"
    assert sorted(names) == sorted(span.name for span in written)
