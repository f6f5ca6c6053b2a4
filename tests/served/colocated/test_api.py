"""The HTTP routes, the Python client and `foredraft bench`."""

import asyncio
import json
import subprocess
import time

import httpx
import openai
import pytest

import foredraft
from tests.support.models import SMALL_TARGET
from tests.support.serving import BIN, read_trace, wait_for
from tests.support.statuses import answered_status

pytestmark = [pytest.mark.engine, pytest.mark.alone]

ENDLESS = {"prompt": "Once", "max_tokens": 1000, "ignore_eos": True}
GREEDY = {"max_tokens": 12, "temperature": 0}
# A target measures these anew each second, so they go on changing after its last request has ended.
MEASURED_OVER_TIME = ("demand_tokens_per_second", "capacity")


def test_it_says_when_it_is_ready_with_a_request_that_works(cluster):
    def suggestions():
        return [line for line in cluster.log.splitlines() if f"curl {cluster.url}/suffix" in line]

    command = wait_for(suggestions)[0]
    url = command.partition("curl ")[2].split()[0]
    body = command.partition("-d '")[2].rstrip("'")
    reply = httpx.post(url, content=body, timeout=60).json()
    assert reply["choices"][0]["message"]["content"]


def test_the_models_route_lists_the_target(openai_client):
    assert [model.id for model in openai_client("ngram").models.list()] == [SMALL_TARGET]


def steady_status(read):
    """A status without the fields that time alone changes."""
    status = answered_status(read)
    for field in MEASURED_OVER_TIME:
        del status["targets"][0][field]
    return status


def test_http_and_the_client_give_the_same_status(cluster, our_client):
    status = steady_status(lambda: httpx.get(f"{cluster.url}/ngram/foredraft/status", timeout=30).json())
    assert steady_status(our_client("ngram").status) == status

    assert (status["ready"], status["method"], status["proposal_length"]) == (True, "ngram", 5)
    (target,) = status["targets"]
    assert (target["state"], target["hardware"], target["async_scheduling"]) == ("RUNNING", "cpu", True)


def assert_add_up(chunks, whole):
    assert "".join(chunk.text for chunk in chunks) == whole.text
    assert [token for chunk in chunks for token in chunk.token_ids] == whole.token_ids
    *earlier, last = chunks
    assert all(chunk.finish_reason is None for chunk in earlier)
    assert (last.finish_reason, last.acceptance) == (whole.finish_reason, whole.acceptance)


@pytest.mark.parametrize("prompt", ["One,", [5, 99]], ids=["text", "token ids"])
def test_a_streamed_completion_adds_up_to_the_whole_reply(our_client, prompt):
    client = our_client("draft_model")
    whole = client.generate(prompt, **GREEDY)
    assert_add_up(list(client.stream(prompt, **GREEDY)), whole)


def test_a_chat_streamed_with_asyncio_adds_up_to_the_whole_reply(cluster, our_client):
    chat = [{"role": "user", "content": "Say 你好 twice."}]

    async def stream():
        client = foredraft.AsyncClient(cluster.ray_address, "draft_model")
        return [chunk async for chunk in client.stream(chat, **GREEDY)]

    whole = our_client("draft_model").chat(chat, **GREEDY)
    assert_add_up(asyncio.run(stream()), whole)


def test_the_clients_raise_a_bad_requests_cause(openai_client, our_client):
    with pytest.raises(openai.NotFoundError, match="no-such-model"):
        openai_client("none").completions.create(model="no-such-model", prompt="Hi")
    client = our_client("none")
    with pytest.raises(foredraft.RequestError, match="1024"):
        client.generate("word " * 2000)
    with pytest.raises(foredraft.RequestError, match="temperature"):
        list(client.stream("Hi", temperature=-1))
    for not_a_prompt in (None, 5, {"role": "user"}):
        with pytest.raises(foredraft.RequestError, match="one text"):
            list(client.stream(not_a_prompt))


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        pytest.param("v1/completions", b'{"prompt": [99999999], "stream": true}', 400, id="unknown token"),
        pytest.param("v1/completions", b'{"prompt": ["a", "b"], "n": "1000"}', 400, id="too many sequences"),
        pytest.param("v1/completions", b"{", 400, id="malformed"),
        pytest.param("v1/completions", b" " * 32_000_001, 413, id="too large"),
        pytest.param("sleep", b"", 404, id="administrative route"),
    ],
)
def test_a_bad_http_request_gets_its_status_in_openais_shape(cluster, path, body, status):
    response = httpx.post(f"{cluster.url}/none/{path}", content=body, timeout=60)
    assert response.status_code == status
    assert response.json()["error"]["code"] == status


@pytest.mark.parametrize("app", [None, "other"])
def test_the_client_lists_the_applications_when_it_cannot_choose(our_client, app):
    with pytest.raises(foredraft.UnavailableError, match="'draft_model', 'ngram', 'none', 'suffix'"):
        our_client(app)


# Each of these abandons a request, and returns its trace id.


def leave_a_stream(url, client):
    with httpx.stream("POST", url, json=ENDLESS | {"stream": True}) as response:
        next(response.iter_lines())
    return response.headers["x-trace-id"]


def leave_a_whole_reply(url, client):
    trace_id = "c" * 32
    with pytest.raises(httpx.ReadTimeout):
        httpx.post(url, json=ENDLESS, headers={"traceparent": f"00-{trace_id}-{'d' * 16}-01"}, timeout=2)
    return trace_id


def leave_our_stream(url, client):
    stream = client.stream(**ENDLESS)
    chunk = next(stream)
    stream.close()
    return chunk.trace_id


@pytest.mark.parametrize("leave", [leave_a_stream, leave_a_whole_reply, leave_our_stream])
def test_the_engine_stops_when_the_client_leaves(cluster, our_client, leave):
    client = our_client("none")

    def target():
        return answered_status(client.status)["targets"][0]

    def has_stopped():
        committed = target()["committed"]
        time.sleep(1)
        return target()["committed"] == committed

    committed_before = target()["committed"]
    trace_id = leave(f"{cluster.url}/none/v1/completions", client)
    request, *_ = read_trace(cluster.folder / "traces", trace_id)
    wait_for(has_stopped)
    assert request.attributes["error.type"] == "cancelled"
    assert target()["committed"] - committed_before < 500
    assert target()["ongoing_requests"] == 0


def test_bench_reports_each_concurrency(cluster, tmp_path):
    prompts = tmp_path / "prompts.txt"
    prompts.write_text("Count to twenty.\nName five rivers.\n")
    options = ["-p", prompts, "-c", "1,2", "--max-tokens", "10", "--ignore-eos", "--json"]
    printed = subprocess.check_output([BIN / "foredraft", "bench", f"{cluster.url}/draft_model", *options])

    alone, paired = json.loads(printed)["results"]
    assert (alone["concurrency"], alone["requests"], alone["output_tokens"]) == (1, 2, 20)
    assert (paired["concurrency"], paired["requests"], paired["output_tokens"]) == (2, 4, 40)
    assert alone["mean_accepted_length"] > 1
    assert alone["mean_accepted_length"] == paired["mean_accepted_length"]
    assert alone["mean_accepted_length"] == pytest.approx(1 + 3 * alone["acceptance_rate"])
    for row in (alone, paired):
        assert row["ttft_ms"]["p50"] > 0
        assert row["tpot_ms"]["p50"] > 0
