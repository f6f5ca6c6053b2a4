"""`foredraft bench` and its HTTP sender, against a stand-in for an OpenAI-compatible server."""

import json
import socket

import pytest
from typer.testing import CliRunner

from foredraft.cli.main import app
from tests.support.serving import free_port
from tests.unit.cli.loopback import stand_in_server

MODELS = "/v1/models"
CHAT = "/v1/chat/completions"

SPECULATION = {"num_spec_steps": 2, "num_draft_tokens": 8, "num_accepted_draft_tokens": 2}
EVENTS = [
    {"choices": [{"delta": {"role": "assistant", "content": ""}}]},
    {"choices": [{"delta": {"content": "Two\u2028lines"}}]},
    {"choices": [{"delta": {}, "finish_reason": "length"}]},
    {"choices": [], "usage": {"completion_tokens": 5}, "metrics": {"speculative_decoding": SPECULATION}},
]


def stream(events, prefix="data: ", newline="\n"):
    lines = [json.dumps(event, ensure_ascii=False) for event in events] + ["[DONE]"]
    return "".join(prefix + line + 2 * newline for line in lines).encode()


@pytest.fixture
def server():
    with stand_in_server() as stand_in:
        stand_in.answer_json(MODELS, {"data": [{"id": "tiny", "owned_by": "vllm"}]})
        stand_in.answers[CHAT] = lambda body: (200, stream(EVENTS))
        yield stand_in


def bench(url, *options):
    return CliRunner().invoke(app, ["bench", url, *options])


def chat_bodies(server):
    """What was sent after the warm-up."""
    return [request.body for request in server.received if request.path == CHAT][1:]


@pytest.mark.parametrize(("prefix", "newline"), [("data: ", "\n"), ("data:", "\r\n")])
def test_json_has_the_figures_of_each_concurrency(server, prefix, newline):
    server.answers[CHAT] = lambda body: (200, b": a comment\n\n" + stream(EVENTS, prefix, newline))
    report = json.loads(bench(server.url, "-c", "1,5", "--json").stdout)
    assert (report["url"], report["model"]) == (f"{server.url}/v1", "tiny")
    alone, crowd = report["results"]
    assert (alone["concurrency"], alone["requests"], alone["output_tokens"]) == (1, 8, 40)
    assert (crowd["concurrency"], crowd["requests"], crowd["output_tokens"]) == (5, 10, 50)
    assert (alone["mean_accepted_length"], alone["acceptance_rate"]) == (2, 0.25)
    assert alone["ttft_ms"].keys() == {"mean", "p50", "p95"}


def test_a_stream_may_end_right_after_its_last_events_data(server):
    cut_short = stream(EVENTS).removesuffix(b"\ndata: [DONE]\n\n")
    server.answers[CHAT] = lambda body: (200, cut_short)
    (result,) = json.loads(bench(server.url, "--json").stdout)["results"]
    assert (result["failed"], result["output_tokens"]) == (0, 40)


def test_the_table_has_a_row_for_each_concurrency(server):
    *_, row = bench(f"{server.url}{CHAT}", "-n", "3").stdout.splitlines()
    cells = row.split()
    assert cells[:2] == ["1", "3"]
    assert cells[-2:] == ["2.00", "25%"]


def test_each_request_to_vllm_has_a_salt_of_its_own(server):
    bench(server.url, "-n", "3")
    assert len({body["cache_salt"] for body in chat_bodies(server)}) == 3


def test_llama_cpp_is_told_not_to_cache_the_prompt(server):
    server.answer_json(MODELS, {"data": [{"id": "tiny", "owned_by": "llamacpp"}]})
    bench(server.url, "-n", "1")
    (body,) = chat_bodies(server)
    assert body["cache_prompt"] is False
    assert "cache_salt" not in body


def test_a_server_without_a_list_of_models_gets_just_the_fields_that_were_given(server):
    del server.answers[MODELS]
    bench(server.url, "-n", "1", "--model", "mine", "--ignore-eos", "--extra-body", '{"temperature": 1}')
    (body,) = chat_bodies(server)
    del body["messages"]
    assert body == {
        "model": "mine",
        "max_tokens": 128,
        "temperature": 1,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ((429, b'{"error": {"message": "the queue is full"}}'), "answered 429: the queue is full"),
        ((200, stream([{"error": "the engine died"}])), "the stream ended in an error: the engine died"),
        ((200, stream(EVENTS[:-1])), "the stream ended without a token count"),
        ((200, b"data: <html>\n\n"), "the reply is not an OpenAI event stream"),
    ],
)
def test_failed_requests_are_left_out_of_the_figures_and_explained(server, answer, cause):
    success = (200, stream(EVENTS))
    answers = iter([success, answer, success])  # the first is for the warm-up
    server.answers[CHAT] = lambda body: next(answers)
    result = bench(server.url, "-n", "2", "--json")
    (figures,) = json.loads(result.stdout)["results"]
    assert (figures["requests"], figures["failed"], figures["output_tokens"]) == (1, 1, 5)
    assert result.exit_code == 1
    assert cause in " ".join(result.stderr.split())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "cannot reach"),
        (["-c", "1,0"], "--concurrency takes numbers"),
        (["-p", "absent.txt"], "No such file"),
        (["--extra-body", "[1]"], "--extra-body takes a JSON object"),
    ],
)
def test_bench_fails_with_the_cause(options, message):
    result = bench(f"127.0.0.1:{free_port()}", *options)
    assert result.exit_code == 1
    assert message in result.output


def test_a_server_that_stays_silent_is_said_to_have_timed_out():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        _, port = silent.getsockname()
        result = bench(f"127.0.0.1:{port}", "--timeout", "0.05")
    assert "Timeout" in result.stderr
