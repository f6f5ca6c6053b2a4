"""What the client sends to a URL, and how long it lives."""

import asyncio
import multiprocessing
import pickle
import subprocess
import sys
import threading

import pytest

import foredraft
from tests.support.serving import wait_for
from tests.unit.api.server import Exchange


@pytest.mark.parametrize(
    ("ending", "prefix"), [("", ""), ("/", ""), ("/v1", ""), ("/llm/", "/llm"), ("/a/b/v1/", "/a/b")]
)
def test_a_url_may_have_a_prefix_and_end_in_v1(server, ending, prefix):
    server.answer = lambda exchange: exchange.reply({"data": [{"id": "big"}, {"id": "small"}]})
    client = foredraft.Client(server.url + ending)
    assert client.models() == ["big", "small"]
    assert client.status() == {"data": [{"id": "big"}, {"id": "small"}]}
    assert [path for path, _, _ in server.requests] == [f"{prefix}/v1/models", f"{prefix}/foredraft/status"]


@pytest.mark.parametrize("address", ["http://", "http://127.0.0.1:port", "http://127.0.0.1:70000"])
def test_a_malformed_url_is_refused_at_once(address):
    with pytest.raises(foredraft.RequestError, match="address"):
        foredraft.Client(address)


def test_the_api_key_defaults_to_the_environments(server, monkeypatch):
    foredraft.Client(server.url).generate("Hi")
    monkeypatch.setenv("FOREDRAFT_API_KEY", "theirs\n")
    foredraft.Client(server.url).generate("Hi")
    foredraft.Client(server.url, api_key="mine").generate("Hi")
    sent = [headers["authorization"] for _, headers, _ in server.requests]
    assert sent == [None, "Bearer theirs", "Bearer mine"]


def test_tags_of_the_client_and_of_the_call_go_in_the_baggage_and_not_in_the_body(server):
    client = foredraft.Client(server.url, tags={"team": "search", "tier": "free"})
    client.generate("Hi", tags={"tier": 2, "note": "a, é"}, extra_headers={"Baggage": "team=x,theirs=1"})
    ((_, headers, fields),) = server.requests
    assert headers["baggage"] == "team=search,tier=2,note=a%2C%20%C3%A9,theirs=1"
    assert "tags" not in fields


@pytest.mark.parametrize(
    ("tags", "message"),
    [
        (["team"], "got a list"),
        ({"my team": "a"}, "'my team' is no key"),
        ({"team": None}, "the value of team is a NoneType"),
        ({"team": "a" * 129}, "has 129 characters"),
        ({"team": "\ud800"}, "surrogates"),
        ({f"k{index}": 1 for index in range(17)}, "got 17"),
        ({f"k{index}": "你" * 128 for index in range(16)}, "over 8192 bytes"),
    ],
)
def test_a_tag_that_would_not_arrive_whole_is_refused_at_once(server, client, tags, message):
    with pytest.raises(foredraft.RequestError, match=f"tags: .*{message}"):
        client.generate("Hi", tags=tags)
    with pytest.raises(foredraft.RequestError, match=f"tags: .*{message}"):
        foredraft.Client(server.url, tags=tags)
    assert not server.requests


def test_extra_body_is_merged_last_and_the_clients_own_options_are_not_sent(server, client):
    extra_body = {"top_k": 3, "seed": 2, "return_token_ids": False}
    client.generate("Hi", seed=1, timeout=9, extra_body=extra_body, extra_headers={"X-Request-Id": "r"})
    ((_, headers, fields),) = server.requests
    assert fields == {"prompt": "Hi", "max_tokens": None, "stream": False, **extra_body}
    assert headers["x-request-id"] == "r"


def test_a_calls_model_replaces_the_clients(server):
    client = foredraft.Client(server.url, model="big")
    client.generate("Hi")
    client.generate("Hi", model="small")
    assert [fields["model"] for _, _, fields in server.requests] == ["big", "small"]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"extra_body": {"n": 2}}, "n=1"),
        ({"extra_body": {"stream": True}}, "stream"),
        ({"extra_body": "top_k=3"}, "extra_body"),
        ({"extra_headers": {"a": "line\nbreak"}}, "extra_headers"),
        ({"extra_headers": {"a b": "c"}}, "extra_headers"),
        ({"timeout": "5"}, "timeout"),
        ({"timeout": -1}, "timeout"),
    ],
)
def test_an_option_that_cannot_work_is_refused_unsent(server, client, options, named):
    with pytest.raises(foredraft.RequestError, match=named):
        client.generate("Hi", **options)
    assert server.requests == []


def test_a_url_needs_no_ray_and_an_unclosed_client_exits_quietly(server):
    program = f"""
import sys, foredraft
client = foredraft.Client({server.url!r})
assert client.generate("Hi").text == "Hi"
assert "ray" not in sys.modules
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert (process.returncode, process.stderr) == (0, "")


def test_an_async_client_serves_one_event_loop_after_another(server):
    client = foredraft.AsyncClient(server.url)
    assert [asyncio.run(client.generate(prompt)).text for prompt in "ab"] == ["a", "b"]


def test_a_forked_child_can_use_its_parents_client(client):
    client.generate("parent")
    child = multiprocessing.get_context("fork").Process(target=client.generate, args=["child"], daemon=True)
    child.start()
    child.join(20)
    assert child.exitcode == 0


def test_closing_cancels_what_is_in_flight_and_refuses_later_calls(server):
    server.answer = Exchange.hang

    async def close_during_a_call():
        async with foredraft.AsyncClient(server.url) as client:
            call = asyncio.create_task(client.generate("Hi"))
            await asyncio.to_thread(wait_for, lambda: server.requests)  # which a blocked loop would not reach
        for attempt in (call, client.generate("Hi")):
            with pytest.raises(foredraft.UnavailableError, match="closed"):
                await attempt

    asyncio.run(close_during_a_call())
    assert server.sees_hang_ups()


def test_a_dropped_client_leaves_no_thread(server, client):
    client.generate("Hi")
    before = set(threading.enumerate())
    for _ in range(3):
        foredraft.Client(server.url).generate("Hi")
    wait_for(lambda: set(threading.enumerate()) <= before, what="the threads to end")


class Translator(foredraft.Client):
    def __init__(self, url, language):
        super().__init__(url, model="big")
        self.language = language


def test_a_pickled_subclass_keeps_its_attributes_and_gets_a_connection_of_its_own(server):
    with Translator(server.url, "French") as original:
        copy = pickle.loads(pickle.dumps(original))
    assert (type(copy), copy.language) == (Translator, "French")
    assert copy.generate("a").text == "a"
    assert [fields["model"] for _, _, fields in server.requests] == ["big"]
