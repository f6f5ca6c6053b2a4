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

pytestmark = [pytest.mark.engine, pytest.mark.alone]

ENDLESS = {"prompt": "Once", "max_tokens": 1000, "ignore_eos": True}


def test_it_says_when_it_is_ready_with_a_request_that_works(cluster):
    command = wait_for(
        lambda: next((line for line in cluster.log.splitlines() if f"curl {cluster.url}/suffix" in line), 0)
    )
    url, body = command.partition("curl ")[2].split()[0], command.partition("-d '")[2].rstrip("'")
    assert httpx.post(url, content=body, timeout=60).json()["choices"][0]["message"]["content"]


def test_models_and_status_describe_the_application(cluster, official, ours):
    assert [model.id for model in official("ngram").models.list()] == [SMALL_TARGET]

    def agreed():  # the status is live, so two readings may differ
        status = httpx.get(f"{cluster.url}/ngram/foredraft/status").json()
        return status == ours("ngram").status() and "rounds" in status["targets"][0] and status

    status = wait_for(agreed, what="both routes to give the same status", pause=0.5)
    assert (status["ready"], status["method"], status["proposal_length"]) == (True, "ngram", 5)
    (target,) = status["targets"]
    assert (target["state"], target["hardware"], target["async_scheduling"]) == ("RUNNING", "cpu", True)


def test_our_streams_add_up_to_our_whole_reply(cluster, ours):
    options, chat = {"max_tokens": 12, "temperature": 0}, [{"role": "user", "content": "Say 你好 twice."}]

    async def stream():
        return [
            chunk
            async for chunk in foredraft.AsyncClient(cluster.ray_address, "draft_model").stream(
                chat, **options
            )
        ]

    client = ours("draft_model")
    cases = [(client.chat(chat, **options), asyncio.run(stream()))]
    cases += [
        (client.generate(prompt, **options), list(client.stream(prompt, **options)))
        for prompt in ("One,", [5, 99])
    ]
    for whole, chunks in cases:
        assert "".join(chunk.text for chunk in chunks) == whole.text
        assert [token for chunk in chunks for token in chunk.token_ids] == whole.token_ids
        assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [whole.finish_reason]
        assert chunks[-1].acceptance == whole.acceptance


def test_bad_requests_are_refused_with_their_cause(cluster, official, ours):
    with pytest.raises(openai.NotFoundError, match="no-such-model"):
        official("none").completions.create(model="no-such-model", prompt="Hi")
    with pytest.raises(foredraft.RequestError, match="1024"):
        ours("none").generate("word " * 2000)
    with pytest.raises(foredraft.RequestError, match="temperature"):
        list(ours("none").stream("Hi", temperature=-1))
    for wrong in (None, 5, {"role": "user"}):
        with pytest.raises(foredraft.RequestError, match="one text"):
            list(ours("none").stream(wrong))
    for path, body, status in [
        ("v1/completions", b'{"prompt": [99999999], "stream": true}', 400),
        ("v1/completions", b'{"prompt": ["a", "b"], "n": "1000"}', 400),
        ("v1/completions", b"{", 400),
        ("v1/completions", b" " * 32_000_001, 413),
        ("sleep", b"", 404),
    ]:
        response = httpx.post(f"{cluster.url}/none/{path}", content=body, timeout=60)
        assert (response.status_code, response.json()["error"]["code"]) == (status, status)


@pytest.mark.parametrize("app", [None, "other"])
def test_the_client_lists_the_applications_when_it_cannot_choose(ours, app):
    with pytest.raises(foredraft.UnavailableError, match="'draft_model', 'ngram', 'none', 'suffix'"):
        ours(app)


def leave_a_stream(url, client):
    with httpx.stream("POST", url, json=ENDLESS | {"stream": True}) as response:
        next(response.iter_lines())
    return response.headers["x-trace-id"]


def leave_a_whole_reply(url, client):
    with pytest.raises(httpx.ReadTimeout):
        httpx.post(url, json=ENDLESS, headers={"traceparent": f"00-{'c' * 32}-{'d' * 16}-01"}, timeout=2)
    return "c" * 32


def leave_our_stream(url, client):
    stream = client.stream(**ENDLESS)
    chunk = next(stream)
    stream.close()
    return chunk.trace_id


@pytest.mark.parametrize("leave", [leave_a_stream, leave_a_whole_reply, leave_our_stream])
def test_the_engine_stops_when_the_client_leaves(cluster, ours, leave):
    client = ours("none")

    def committed():
        return client.status()["targets"][0]["committed"]

    def settled():
        seen = committed()
        time.sleep(1)
        return committed() == seen

    before = committed()
    request, *_ = read_trace(cluster.folder / "traces", leave(f"{cluster.url}/none/v1/completions", client))
    wait_for(settled)
    assert request.attributes["error.type"] == "cancelled"
    assert committed() - before < 500
    assert client.status()["targets"][0]["ongoing_requests"] == 0


def test_bench_reports_each_concurrency(cluster, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("Count to twenty.\nName five rivers.\n")
    options = ["-p", prompts, "-c", "1,2", "--max-tokens", "10", "--ignore-eos", "--json"]
    result = subprocess.run(
        [BIN / "foredraft", "bench", f"{cluster.url}/draft_model", *options], capture_output=True, check=True
    )
    rows = json.loads(result.stdout)["results"]
    assert [(row["concurrency"], row["requests"], row["output_tokens"]) for row in rows] == [
        (1, 2, 20),
        (2, 4, 40),
    ]
    assert (
        1
        < rows[0]["mean_accepted_length"]
        == rows[1]["mean_accepted_length"]
        == pytest.approx(1 + 3 * rows[0]["acceptance_rate"])
    )
    assert all(row["ttft_ms"]["p50"] > 0 and row["tpot_ms"]["p50"] > 0 for row in rows)
