"""Both ends of a line on real sockets. A local generator stands in for Serve's call."""

import asyncio
import shutil
import subprocess
import sys
import time
from dataclasses import replace

import pytest

from foredraft.deployments.gateway.lines import Lines
from foredraft.deployments.line import LineLostError
from foredraft.deployments.messages import Body, Head, Prefilled
from foredraft.deployments.target.replying import Replier
from tests.support.serving import free_port
from tests.support.source import ROOT
from tests.unit.deployments.gateway.stand_ins import in_event_loop

MINUTE_NS = 60 * 10**9
HEAD = Head(200, {"content-type": "text/event-stream"})


class StandInCall:
    def __init__(self, terms, answer):
        self.through_serve = []
        self._parts = Replier().reply(terms, answer)

    async def __anext__(self):
        self.through_serve.append(await anext(self._parts))
        return self.through_serve[-1]

    def cancel(self):
        pass


def lines_of_a_gateway():
    return Lines(node="here", node_host="127.0.0.2")


async def read_all(reply):
    parts = []
    while (part := await anext(reply, None)) is not None:
        parts.append(part)
    return parts


async def whole_reply(pause, received_ns):
    yield HEAD
    yield Prefilled()
    yield Body(b"x" * 3_000_000, [1, 2], 7)  # many reads long
    for number in range(100):  # many to a read
        yield Body(b"%d" % number, [number], 7)


@pytest.mark.parametrize("firewall", [None, "refuses", "accepts and hangs up"])
@in_event_loop
async def test_a_reply_arrives_whole_on_a_line_or_else_through_serve(firewall):
    lines = lines_of_a_gateway()
    address = await lines.address_for("here")
    if firewall:
        address = replace(address, port=free_port())
    if firewall == "accepts and hangs up":
        await asyncio.start_server(lambda reader, writer: writer.close(), address.host, address.port)
    with lines.expect(address, pause=lambda: 0) as reply:
        call = StandInCall(reply.terms, whole_reply)
        reply.follow(call)
        head, prefilled, *bodies = await read_all(reply)
    assert (head, type(prefilled)) == (HEAD, Prefilled)
    assert bodies == [part async for part in whole_reply(None, 0)][2:]
    assert len(call.through_serve) == (103 if firewall else 0)


@in_event_loop
async def test_a_targets_error_comes_as_itself():
    async def failing(pause, received_ns):
        yield HEAD
        raise ConnectionError("the engine has stopped")

    lines = lines_of_a_gateway()
    with lines.expect(await lines.address_for("here"), pause=lambda: 0) as reply:
        reply.follow(StandInCall(reply.terms, failing))
        with pytest.raises(ConnectionError, match="the engine has stopped"):
            await read_all(reply)


@in_event_loop
async def test_a_broken_line_ends_even_a_silent_request_and_is_not_blamed_on_the_engine():
    has_ended = asyncio.Event()

    async def silent(pause, received_ns):
        try:
            yield HEAD
            await asyncio.Event().wait()
        finally:
            has_ended.set()

    lines = lines_of_a_gateway()
    with lines.expect(await lines.address_for("here"), pause=lambda: 0) as reply:
        reply.follow(StandInCall(reply.terms, silent))
        await anext(reply)
        reply.hang_up()
        with pytest.raises(LineLostError):
            await asyncio.wait_for(anext(reply), 10)
    assert has_ended.is_set()


@pytest.mark.parametrize("has_begun", [True, False])
@in_event_loop
async def test_a_reply_that_the_gateway_gives_up_ends_without_an_error_on_the_target(has_begun):
    async def endless(pause, received_ns):
        assert has_begun
        while True:
            yield Body(b"")
            await asyncio.sleep(0.01)

    lines = lines_of_a_gateway()
    with lines.expect(await lines.address_for("here"), pause=lambda: 0) as reply:
        target = asyncio.create_task(read_all(StandInCall(reply.terms, endless)))
        if has_begun:
            await anext(reply)
    assert await asyncio.wait_for(target, 10) == []


@pytest.mark.parametrize("has_a_line", [True, False])
@in_event_loop
async def test_the_target_learns_when_the_request_arrived_by_its_own_clock(has_a_line):
    async def tell_age(pause, received_ns):
        yield Body(b"%d" % round((time.time_ns() - received_ns) / MINUTE_NS))

    ages = iter([5 * MINUTE_NS, 7 * MINUTE_NS])  # as the call leaves, and as its target connects
    lines = lines_of_a_gateway()
    address = await lines.address_for("here") if has_a_line else None
    with lines.expect(address, pause=lambda: 0, age_ns=lambda: next(ages)) as reply:
        reply.follow(StandInCall(reply.terms, tell_age))
        assert [part.data for part in await read_all(reply)] == [b"7" if has_a_line else b"5"]


@in_event_loop
async def test_the_target_follows_the_gateways_pause():
    async def until_told(pause, received_ns):
        while pause() != 0.25:
            yield Body(b"")
            await asyncio.sleep(0.001)

    pauses = iter([0, 0, 0])
    lines = lines_of_a_gateway()
    with lines.expect(await lines.address_for("here"), pause=lambda: next(pauses, 0.25)) as reply:
        reply.follow(StandInCall(reply.terms, until_told))
        assert len(await asyncio.wait_for(read_all(reply), 10)) >= 3


@pytest.mark.parametrize(
    "sent", [b"GET / HTTP/1.1\r\n\r\n", b"\0\0\0\1?", b"\0\0\0\x14\x92\0\xc4\x10" + bytes(16)], ids=repr
)
@in_event_loop
async def test_a_peer_without_a_ticket_is_cut_off_and_disturbs_no_reply(sent):
    lines = lines_of_a_gateway()
    address = await lines.address_for("here")
    with lines.expect(address, pause=lambda: 0) as reply:
        reader, writer = await asyncio.open_connection(address.host, address.port)
        writer.write(sent)
        assert await asyncio.wait_for(reader.read(), 5) in (b"", b"\0\0\0\2\x91\4")  # nothing, or `End`
        reply.follow(StandInCall(reply.terms, whole_reply))
        assert len(await read_all(reply)) == 103


@in_event_loop
async def test_only_a_target_on_another_node_gets_the_nodes_address_and_none_under_tls(monkeypatch):
    lines = lines_of_a_gateway()
    assert [(await lines.address_for(node)).host for node in ("here", "there")] == ["127.0.0.1", "127.0.0.2"]
    monkeypatch.setenv("RAY_USE_TLS", "1")
    assert await lines_of_a_gateway().address_for("there") is None


async def cut_off_from_the_gateway():
    """Run in a network of its own, whose only interface goes down as a lost node's does: without a word."""
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)  # noqa: ASYNC221

    async def silent(pause, received_ns):
        yield HEAD
        await asyncio.Event().wait()

    lines = lines_of_a_gateway()
    with lines.expect(await lines.address_for("there"), pause=lambda: 0) as reply:
        reply.follow(StandInCall(reply.terms, silent))
        await anext(reply)
        subprocess.run(["ip", "link", "set", "lo", "down"], check=True)  # noqa: ASYNC221
        began = time.monotonic()
        with pytest.raises(LineLostError):
            await asyncio.wait_for(anext(reply), 60)
        print(round(time.monotonic() - began))


@pytest.mark.long
@pytest.mark.alone
def test_a_target_drops_the_request_of_a_gateway_whose_node_is_lost():
    own_network = ["unshare", "--map-root-user", "--net"]
    if not shutil.which("ip") or subprocess.run([*own_network, "true"]).returncode:
        pytest.skip("it needs `ip`, and the right to make a network namespace")
    program = f"import asyncio, {__name__} as tests; asyncio.run(tests.cut_off_from_the_gateway())"
    seconds = subprocess.check_output([*own_network, sys.executable, "-c", program], cwd=ROOT)
    assert 25 <= int(seconds) <= 40
