"""The client leaves a server that is dead or silent, and the server sees it leave."""

import asyncio
import socket
import time

import httpx
import httpx2
import pytest

import foredraft
from foredraft.threads import LoopThread
from foredraft.transports.endpoint import Endpoint
from tests.support.serving import free_port
from tests.unit.api.server import TRACE_ID, Exchange, event


def one_chunk_then_silence(exchange):
    exchange.begin_stream()
    exchange.send_events(event(text="a"))
    exchange.hang()


@pytest.mark.parametrize("timeout", [0.2, httpx.Timeout(None, read=0.2), httpx2.Timeout(None, read=0.2)])
def test_a_calls_timeout_cancels_its_request(server, client, timeout):
    server.answer = Exchange.hang
    with pytest.raises(TimeoutError, match=r"0\.2 s") as raised:
        client.generate("Hi", timeout=timeout)
    assert isinstance(raised.value, foredraft.UnavailableError)
    assert server.sees_hang_ups()


def test_the_clients_timeout_holds_unless_a_call_lifts_it(server):
    def slowly(exchange):
        time.sleep(0.3)
        exchange.reply({"ready": True})

    server.answer = slowly
    client = foredraft.Client(server.url, timeout=0.05)
    with pytest.raises(foredraft.TimedOutError):
        client.status()
    assert client.status(timeout=None) == {"ready": True}


def test_a_timeout_bounds_each_wait_and_not_the_whole_stream(server, client):
    def trickle(exchange):
        exchange.begin_stream()
        for _ in range(12):
            exchange.send_events(event(text="a"))
            time.sleep(0.05)
        exchange.hang()

    server.answer = trickle
    chunks = []
    with pytest.raises(foredraft.TimedOutError) as raised:
        chunks.extend(client.stream("Hi", timeout=0.5))
    assert (len(chunks), raised.value.trace_id) == (12, TRACE_ID)


def test_closing_a_stream_cancels_its_request(server, client):
    server.answer = one_chunk_then_silence
    stream = client.stream("Hi")
    assert next(stream).text == "a"
    stream.close()
    assert server.sees_hang_ups()


def test_cancelling_a_task_cancels_its_request(server):
    server.answer = one_chunk_then_silence
    client = foredraft.AsyncClient(server.url)

    async def read_until_cancelled():
        async for _ in client.stream("Hi"):
            asyncio.current_task().cancel()

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(read_until_cancelled())
    assert server.sees_hang_ups()


def test_a_url_where_nothing_listens_is_unavailable():
    with pytest.raises(foredraft.UnavailableError, match="cannot connect"):
        foredraft.Client(f"http://127.0.0.1:{free_port()}").generate("Hi")


def test_a_wait_ends_even_if_the_work_blocks_its_thread():
    async def blocking():
        time.sleep(5)  # noqa: ASYNC251
        yield "late"

    async def read():
        return [item async for item in LoopThread().iterate(blocking(), seconds=0.05)]

    with pytest.raises(foredraft.TimedOutError):
        asyncio.run(read())


def test_a_silent_ray_server_times_out_and_only_a_closed_one_counts_as_gone():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        endpoint = Endpoint(*listener.getsockname())
        with pytest.raises(foredraft.TimedOutError):
            endpoint.require_answer(0.05)
        assert not endpoint.is_closed()
    assert endpoint.is_closed()
    with pytest.raises(foredraft.UnavailableError, match="no Ray cluster at"):
        endpoint.require_answer(5)


@pytest.mark.parametrize("address", ["head", "ray://head", "head:port", "ftp://head:21", ":6379"])
def test_a_malformed_ray_address_names_the_forms(address):
    with pytest.raises(foredraft.UnavailableError, match="give host:port"):
        Endpoint.parse(address)
