"""The Python client gives the same results and errors as a driver, over `ray://` and over HTTP."""

import asyncio
import json
import pickle
import secrets
import subprocess
import sys

import openai
import pytest

import foredraft
from tests.support.models import SMALL_TARGET
from tests.support.ray_client_server import RayClientServer
from tests.support.serving import BIN, read_trace

pytestmark = [pytest.mark.engine, pytest.mark.alone]

APP = "none"
GREEDY = {"max_tokens": 3, "temperature": 0}
ENDLESS = {"max_tokens": 1000, "ignore_eos": True}
CHAT = [{"role": "user", "content": "Say hello."}]
WAYS = ["driver", "ray://", "http"]
EXIT = "sys.exit()"
KILL = "os.kill(os.getpid(), 9)"  # Ray does not cancel the calls of a driver that ends like this


@pytest.fixture(scope="module")
def ray_client_server(cluster):
    with RayClientServer(cluster) as server:
        yield server


@pytest.fixture(scope="module")
def clients(cluster, ray_client_server):
    with (
        foredraft.Client(cluster.ray_address, APP) as driver,
        foredraft.Client(ray_client_server.address, APP) as remote,
        foredraft.Client(f"{cluster.url}/{APP}/v1/") as http,
    ):
        yield dict(zip(WAYS, (driver, remote, http), strict=True))


@pytest.fixture(params=WAYS)
def client(clients, request):
    return clients[request.param]


@pytest.fixture(scope="module")
def completion(cluster):
    """What OpenAI's own client gets."""
    with openai.OpenAI(base_url=f"{cluster.url}/{APP}/v1", api_key="unused") as reference:
        reply = reference.completions.create(model=SMALL_TARGET, prompt="One,", logprobs=2, **GREEDY)
    return reply.choices[0]


def test_a_completion_is_what_openais_client_gets(client, completion):
    reply = client.generate("One,", logprobs=2, **GREEDY)
    assert (reply.text, reply.finish_reason) == (completion.text, "length")
    assert [each.token for each in reply.logprobs] == completion.logprobs.tokens
    assert [each.logprob for each in reply.logprobs] == pytest.approx(completion.logprobs.token_logprobs)
    assert [top.token for top in reply.logprobs[0].top_logprobs] == list(completion.logprobs.top_logprobs[0])


def test_a_streamed_chat_has_the_logprobs_of_its_text(client):
    chunks = list(client.stream(CHAT, logprobs=True, top_logprobs=2, **GREEDY))
    logprobs = [each for chunk in chunks for each in chunk.logprobs]
    assert b"".join(each.utf8 for each in logprobs).decode() == "".join(chunk.text for chunk in chunks)
    assert [len(each.top_logprobs) for each in logprobs] == [2, 2, 2]
    assert chunks[-1].acceptance is not None


def test_extra_body_and_extra_headers_reach_the_engine(client):
    reply = client.generate(
        "Hi", extra_body={"max_tokens": 1}, extra_headers={"X-Request-Id": "mine"}, **GREEDY
    )
    assert reply.completion_tokens == 1
    assert "mine" in reply.raw["id"]


def test_the_models_and_the_status_are_the_applications(client):
    assert client.models() == [SMALL_TARGET]
    assert client.status()["app"] == APP


@pytest.mark.parametrize(("options", "status"), [({"temperature": -1}, 400), ({"model": "other"}, 404)])
def test_a_refusal_is_the_same_error_each_way(clients, options, status):
    messages = set()
    for client in clients.values():
        with pytest.raises(foredraft.RequestError) as whole:
            client.generate("Hi", **options)
        with pytest.raises(foredraft.RequestError) as streamed:
            list(client.stream("Hi", **options))
        assert whole.value.status == streamed.value.status == status
        assert whole.value.trace_id
        messages.add(str(whole.value))
    assert len(messages) == 1


def test_an_unknown_route_prefix_is_an_unavailable_application(cluster):
    with pytest.raises(foredraft.UnavailableError, match="route prefix") as raised:
        foredraft.Client(f"{cluster.url}/other").generate("Hi")
    assert raised.value.status == 404


def how_it_ended(cluster, trace_id):
    request, *_ = read_trace(cluster.folder / "traces", trace_id)
    return request.attributes.get("error.type")


def test_a_stream_comes_in_pieces_and_closing_it_cancels_it(cluster, client):
    stream = client.stream("Once", **ENDLESS)
    chunk = next(stream)
    stream.close()
    assert how_it_ended(cluster, chunk.trace_id) == "cancelled"


def test_a_timeout_cancels_the_request(cluster, client):
    trace_id = secrets.token_hex(16)
    headers = {"traceparent": f"00-{trace_id}-{'d' * 16}-01"}
    with pytest.raises(foredraft.TimedOutError):
        client.generate("Once", timeout=1, extra_headers=headers, **ENDLESS)
    assert how_it_ended(cluster, trace_id) == "cancelled"


def test_a_batch_keeps_its_order_around_a_failed_item(client):
    results = client.batch([[5], [5, 6], [99_999_999], [5, 6, 7], CHAT], max_tokens=1)
    assert [result.prompt_tokens for result in (*results[:2], results[3])] == [1, 2, 3]
    assert isinstance(results[2], foredraft.RequestError)
    assert results[4].raw["object"] == "chat.completion"


def test_a_pickled_async_client_serves_one_event_loop_after_another(cluster, completion):
    client = pickle.loads(pickle.dumps(foredraft.AsyncClient(cluster.ray_address, APP)))
    for _ in range(2):
        assert asyncio.run(client.generate("One,", **GREEDY)).text == completion.text


def test_connecting_outlasts_some_lost_forks_of_rays_server_and_names_too_many(cluster):
    with RayClientServer(cluster, lost_forks=10 + 4) as server:
        with pytest.raises(foredraft.UnavailableError, match=r"could not start its process .* 10 tries"):
            foredraft.Client(server.address, APP)
        with foredraft.Client(server.address, APP) as client:
            assert client.models() == [SMALL_TARGET]


@pytest.mark.long
def test_an_unknown_application_is_the_same_error_over_ray_client(cluster, ray_client_server):
    for address in (cluster.ray_address, ray_client_server.address):
        with pytest.raises(
            foredraft.UnavailableError, match=r"^there is no application 'other'; pass one of"
        ):
            foredraft.Client(address, "other")


@pytest.mark.long
def test_the_status_command_works_over_ray_client(ray_client_server):
    command = [BIN / "foredraft", "status", "--address", ray_client_server.address, "--app", APP, "--json"]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (process.returncode, process.stderr) == (0, "")
    assert json.loads(process.stdout)["app"] == APP


@pytest.mark.long
def test_the_programs_own_ray_client_connection_is_used_and_left_open(ray_client_server, completion):
    program = f"""
import ray, foredraft
ray.init({ray_client_server.address!r})
with foredraft.Client(app={APP!r}) as client:
    print("".join(chunk.text for chunk in client.stream("One,", **{GREEDY})), end="")
assert ray.get(ray.put(1)) == 1
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True, timeout=120) == completion.text


@pytest.mark.long
@pytest.mark.parametrize(
    ("way", "ending"), [*((way, EXIT) for way in WAYS), ("ray://", KILL), ("http", KILL)]
)
def test_a_process_that_ends_frees_its_request(cluster, ray_client_server, way, ending):
    addresses = {
        "driver": cluster.ray_address,
        "ray://": ray_client_server.address,
        "http": f"{cluster.url}/{APP}",
    }
    program = f"""
import os, sys, foredraft
stream = foredraft.Client({addresses[way]!r}, {APP!r}).stream("Once", **{ENDLESS})
print(next(stream).trace_id, flush=True)
{ending}
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert process.stderr == ""
    assert how_it_ended(cluster, process.stdout.strip()) == "cancelled"
