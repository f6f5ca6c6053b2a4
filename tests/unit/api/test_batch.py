"""A batch keeps its order and its bound, waits out a full queue, and loses nothing to a failure."""

import asyncio
import itertools
import signal
import threading
import time

import pytest

import foredraft
from tests.support.serving import free_port, wait_for
from tests.unit.api.server import PATIENCE_SECONDS, Exchange

CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture(autouse=True)
def no_pauses_between_checks(monkeypatch):
    monkeypatch.setattr("foredraft.batch._CHECK_PAUSES", (0, 0, 0))


def numbered(count):
    return [str(number) for number in range(count)]


def test_results_keep_their_order_when_the_first_ends_last(server, client):
    others_ended = threading.Event()

    def answer(exchange):
        if exchange.fields.get("prompt") == "first":
            others_ended.wait(PATIENCE_SECONDS)
        exchange.echo()

    def note(event):
        events.append(event)
        if event.finished == 3:
            others_ended.set()

    server.answer = answer
    events = []
    first, tokens, chat, wrong = client.batch(iter(["first", [1, 2], CHAT, None]), progress=note)
    assert [first.text, tokens.text, chat.text] == ["first", "[1, 2]", str(CHAT)]
    assert isinstance(wrong, foredraft.RequestError)
    assert events[-1] == foredraft.BatchProgress(index=0, result=first, finished=4, failed=1, total=4)


def test_exactly_as_many_as_the_concurrency_are_in_flight(server, client):
    together = threading.Barrier(4, timeout=PATIENCE_SECONDS)
    in_flight = set()
    counts = []

    def answer(exchange):
        in_flight.add(exchange)
        counts.append(len(in_flight))
        together.wait()
        in_flight.remove(exchange)
        exchange.echo()

    server.answer = answer
    assert [result.text for result in client.batch(numbered(100), concurrency=4)] == numbered(100)
    assert max(counts) == 4


def test_a_full_queue_is_waited_out_for_as_long_as_it_asks(server, client):
    arrivals = []

    def answer(exchange):
        arrivals.append(time.monotonic())
        if len(arrivals) < 3:
            exchange.refuse(429, {"retry-after": "0.2"})
        else:
            exchange.echo()

    server.answer = answer
    assert client.batch(["a"])[0].text == "a"
    assert all(later - earlier >= 0.2 for earlier, later in itertools.pairwise(arrivals))


def test_a_run_of_failed_items_does_not_end_a_batch_whose_cluster_serves(server, client):
    server.answer = lambda exchange: (
        exchange.refuse(503) if exchange.fields["prompt"] == "bad" else exchange.echo()
    )
    *failed, last = client.batch(["bad"] * 9 + ["good"], concurrency=2, model="big")
    assert [str(error) for error in failed] == ["refused with 503"] * 9
    assert last.text == "good"
    assert {fields["model"] for _, _, fields in server.requests} == {"big"}


def test_a_batch_gives_up_on_a_frozen_cluster_and_keeps_what_it_has(server, client):
    server.answer = lambda exchange: (
        exchange.echo() if exchange.fields.get("prompt") == "0" else exchange.hang()
    )
    first, *rest = client.batch(numbered(3000), concurrency=4, timeout=0.3)
    assert first.text == "0"
    assert len(rest) == 2999
    assert all(isinstance(error, foredraft.UnavailableError) for error in rest)
    assert "gave up" in str(rest[-1])
    assert len(server.requests) < 20


@pytest.mark.parametrize(("model", "goes_on"), [(None, True), ("busy", True), ("lost", False)])
def test_a_queue_that_outlasts_the_timeout_ends_no_batch_of_a_ready_model(server, client, model, goes_on):
    def answer(exchange):
        if exchange.path == "/v1/models":
            exchange.reply({"data": [{"id": "busy"}]})
        elif exchange.fields["prompt"] == "last":
            exchange.echo()
        else:
            exchange.hang()

    server.answer = answer
    first, last = client.batch(["first", "last"], concurrency=1, timeout=0.3, model=model)
    assert isinstance(first, foredraft.TimedOutError)
    assert isinstance(last, foredraft.Generation) == goes_on


def test_an_async_callback_is_awaited_or_else_refused(server, client):
    saved = []

    async def save(event):
        await asyncio.sleep(0)
        saved.append(event.result.text)

    asyncio.run(foredraft.AsyncClient(server.url).batch(numbered(3), progress=save))
    assert sorted(saved) == numbered(3)
    with pytest.raises(foredraft.RequestError, match="progress: got an async function"):
        client.batch(["a"], progress=save)


@pytest.mark.parametrize("is_async", [False, True])
def test_the_error_of_a_callback_holds_the_results_so_far(server, client, is_async):
    def save(event):
        raise OSError("the disk is full")

    def run():
        if is_async:
            asyncio.run(foredraft.AsyncClient(server.url).batch(["a"], progress=save))
        else:
            client.batch(["a"], progress=save)

    with pytest.raises(OSError, match="the disk is full") as raised:
        run()
    assert [result.text for result in raised.value.results] == ["a"]


def test_an_async_batch_gives_up_where_nothing_listens():
    client = foredraft.AsyncClient(f"http://127.0.0.1:{free_port()}")
    results = asyncio.run(client.batch(numbered(1000)))
    assert "cannot connect" in str(results[0])
    assert "gave up" in str(results[-1])


def test_ctrl_c_cancels_what_is_in_flight_and_hands_over_the_rest(server, client):
    def press_ctrl_c():
        wait_for(lambda: len(server.requests) == 3)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    server.answer = lambda exchange: exchange.echo() if exchange.fields["prompt"] == "0" else exchange.hang()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=press_ctrl_c).start()
    try:
        with pytest.raises(KeyboardInterrupt) as raised:
            client.batch(numbered(5), concurrency=2)
    finally:
        signal.signal(signal.SIGINT, previous)
    first, *rest = raised.value.results
    assert first.text == "0"
    assert ["interrupted" in str(error) for error in rest] == [True] * 4
    assert server.sees_hang_ups(2)


def test_cancelling_an_async_batch_cancels_what_is_in_flight(server):
    server.answer = Exchange.hang
    client = foredraft.AsyncClient(server.url)

    async def cancel_it():
        batch = asyncio.create_task(client.batch(numbered(9), concurrency=3))
        await asyncio.to_thread(wait_for, lambda: len(server.requests) == 3)
        batch.cancel()
        return await asyncio.to_thread(server.sees_hang_ups, 3)

    assert asyncio.run(cancel_it())


def test_a_blocking_batch_works_inside_an_event_loop_and_its_callback_may_use_the_client(client):
    async def notebook_cell():
        return client.batch(["a"], progress=lambda event: client.generate("b"))

    assert asyncio.run(notebook_cell())[0].text == "a"


@pytest.mark.parametrize(
    ("progress", "is_terminal", "is_shown"),
    [(None, "0", False), (None, "1", True), (True, "0", True), (False, "1", False)],
)
def test_the_bar_is_on_stderr_by_default_only_in_a_terminal(
    client, capsys, monkeypatch, progress, is_terminal, is_shown
):
    monkeypatch.setenv("TTY_COMPATIBLE", is_terminal)
    client.batch(["a", "b", None], progress=progress)
    printed = capsys.readouterr()
    assert ("3/3" in printed.err and "1 failed" in printed.err) == is_shown
    assert printed.out == ""


def test_an_empty_batch_is_an_empty_list(client):
    assert client.batch([]) == []


@pytest.mark.parametrize(
    "arguments",
    [{"prompts": "one text"}, {"concurrency": 0}, {"progress": "yes"}, {"n": 2}, {"timeout": "1"}],
)
def test_a_mistake_that_would_fail_every_item_is_raised(client, arguments):
    with pytest.raises(foredraft.RequestError, match=next(iter(arguments))):
        client.batch(**{"prompts": ["a"], **arguments})
