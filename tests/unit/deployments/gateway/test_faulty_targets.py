"""The gateway's router and targets that fail or freeze, given stand-ins for Serve and the pools."""

import asyncio
import contextlib

import pytest

from foredraft.cluster.config import Limits
from foredraft.deployments.gateway import routing
from foredraft.deployments.gateway.assignment import NotTakenError, UnreachableError
from foredraft.deployments.gateway.losses import Losses
from foredraft.deployments.messages import Prefilled, RefusalError
from tests.unit.deployments.gateway.stand_ins import (
    FAST,
    LONG_PROMPT,
    SLOW,
    StandInPool,
    burst,
    choice,
    in_event_loop,
    lose,
    router_of,
)
from tests.unit.deployments.stand_ins import StandInClock


@pytest.fixture(autouse=True)
def _wait_without_sleeping(monkeypatch):
    monkeypatch.setattr(routing, "_WAIT_SECONDS", 0)


@pytest.fixture
def clock():
    return StandInClock()


class StandInReply:
    """A target's reply, which has the parts that a test puts in it."""

    def __init__(self):
        self.parts = asyncio.Queue()
        self.is_cancelled = False

    async def __anext__(self):
        return await self.parts.get()

    def cancel(self):
        self.is_cancelled = True


async def settled(awaitable):
    """A task that has got as far as it can."""
    task = asyncio.ensure_future(awaitable)
    for _ in range(5):
        await asyncio.sleep(0)
    return task


async def ongoing(router, reply=None):
    """The task of a request that waits for its reply."""

    async def read():
        async with router.assign({}, Losses()) as assignment:
            async for _ in assignment.receive(reply or StandInReply()):
                pass

    return await settled(read())


async def poll(router, clock, times=1, seconds=2):
    for _ in range(times):
        clock.now += seconds
        await router.refresh()
        await settled(asyncio.sleep(0))


@pytest.mark.parametrize("state", ["PENDING_MIGRATION", "UPDATING", "RECOVERING", None])
@in_event_loop
async def test_a_target_serves_on_whatever_else_serve_is_doing_with_it(clock, state):
    pool = StandInPool(only=FAST)
    router = await router_of(pool, clock=clock)
    request = await ongoing(router)
    pool.states["only"] = state
    if state is None:  # as while a config is being built
        pool.is_complete = False
        pool.wanted = 0
    await poll(router, clock, times=50)
    assert (router.can_serve, router.places, await choice(router)) == (True, 64, "only")
    assert (request.done(), pool.wakes) == (False, 0)


@in_event_loop
async def test_a_recovering_replica_that_was_still_loading_gets_nothing(clock):
    pool = StandInPool(old=SLOW)
    router = await router_of(pool, clock=clock)
    pool.states = {"old": "RECOVERING", "loading": "RECOVERING"}
    await poll(router, clock)
    assert await burst(router, 4) == {"old": 4}


@in_event_loop
async def test_a_target_that_an_incomplete_list_lacks_is_forgotten_once_it_stops_answering(clock):
    pool = StandInPool(only=FAST)
    router = await router_of(pool, clock=clock)
    request = await ongoing(router)
    pool.is_complete = False
    pool.speeds = {}
    await poll(router, clock, times=2)
    assert router.can_serve
    await poll(router, clock, times=2)
    assert not router.can_serve
    assert not request.done()  # the target may be draining


@in_event_loop
async def test_a_failed_target_is_shunned_even_by_its_cached_prompts_until_it_answers_a_poll(clock):
    pool = StandInPool(fast=FAST)
    router = await router_of(pool, StandInPool(slow=SLOW), clock=clock)
    assert await lose(router, LONG_PROMPT) == "fast"
    pool.silent.add("fast")
    await poll(router, clock)
    assert await choice(router, LONG_PROMPT) == "slow"
    pool.silent.clear()
    await poll(router, clock)
    assert await choice(router) == "fast"


@in_event_loop
async def test_the_only_target_gets_the_next_request_at_once_after_an_exception(clock):
    router = await router_of(StandInPool(only=FAST), clock=clock)
    await lose(router)
    assert (await settled(choice(router))).result() == "only"


@in_event_loop
async def test_a_request_keeps_its_last_attempt_for_the_replacement_of_a_dead_target(clock):
    pool = StandInPool(dead=FAST)
    router = await router_of(pool, clock=clock)
    losses = Losses()
    for _ in range(2):
        assert await lose(router, losses=losses) == "dead"
        await poll(router, clock)
    last = await settled(choice(router, losses=losses))
    await poll(router, clock, times=3)
    assert not last.done()
    pool.speeds["replacement"] = SLOW
    await poll(router, clock)
    assert last.result() == "replacement"


@in_event_loop
async def test_a_request_that_two_engines_fail_to_begin_is_kept_from_a_third(clock):
    router = await router_of(StandInPool(a=FAST, b=FAST, c=FAST), clock=clock)
    losses = Losses()
    for _ in range(2):
        await lose(router, losses=losses)
        await poll(router, clock)
    with pytest.raises(RefusalError, match="Two engines failed"):
        await choice(router, losses=losses)


@in_event_loop
async def test_a_request_that_was_being_decoded_outlives_the_one_that_kills_two_engines(clock):
    router = await router_of(StandInPool(a=FAST, b=FAST, c=FAST), clock=clock)
    losses = Losses()
    with contextlib.suppress(ConnectionError):
        async with router.assign({}, losses) as first:
            first.mark_prefilled()
            raise ConnectionError
    await poll(router, clock)
    second = await lose(router, losses=losses)
    await poll(router, clock)
    assert {first.replica, second, await choice(router, losses=losses)} == {"a", "b", "c"}


@in_event_loop
async def test_a_request_is_not_blamed_for_an_engine_that_failed_along_with_its_own(clock):
    pool = StandInPool(a=FAST, b=FAST)
    router = await router_of(pool, clock=clock)
    losses = Losses()
    first = await lose(router, losses=losses)
    second = await settled(lose(router, losses=losses))
    assert await lose(router) != first  # another request finds that the other engine has died too
    await poll(router, clock)
    assert second.result() != first
    pool.speeds["replacement"] = FAST
    await poll(router, clock)
    assert await choice(router, losses=losses) == "replacement"


@in_event_loop
async def test_a_request_is_not_blamed_for_two_lost_nodes(clock):
    router = await router_of(StandInPool(a=FAST, b=FAST, c=FAST), clock=clock)
    losses = Losses()
    lost = {await lose(router, losses=losses, error=UnreachableError) for _ in range(2)}
    assert {*lost, await choice(router, losses=losses)} == {"a", "b", "c"}


@in_event_loop
async def test_a_call_that_is_never_taken_costs_no_attempt_and_waits_no_longer_than_the_limit(clock):
    router = await router_of(StandInPool(only=FAST), clock=clock)
    losses = Losses()
    for _ in range(16):
        await lose(router, losses=losses, error=NotTakenError)
        clock.now += 2
    with pytest.raises(RefusalError, match="for 30 seconds"):
        await choice(router, losses=losses)


@in_event_loop
async def test_a_stalled_target_gets_nothing_and_has_no_places_until_it_recovers(clock):
    pool = StandInPool(fast=FAST, slow=SLOW)
    router = await router_of(pool, clock=clock)
    await choice(router, LONG_PROMPT)
    pool.stalled = {"fast"}
    await poll(router, clock)
    assert (await choice(router, LONG_PROMPT), router.places) == ("slow", 64)

    pool.stalled = {"fast", "slow"}
    await poll(router, clock)
    waiting = await settled(choice(router))
    assert (waiting.done(), router.can_serve, router.places) == (False, False, 0)

    pool.stalled = {"slow"}
    await poll(router, clock)
    assert waiting.result() == "fast"


@in_event_loop
async def test_a_silent_target_gets_no_new_requests_after_three_polls_and_loses_its_own_after_the_limit(
    clock,
):
    pool = StandInPool(frozen=FAST)
    router = await router_of(pool, StandInPool(other=SLOW), clock=clock)
    reply = StandInReply()
    request = await ongoing(router, reply)
    pool.silent.add("frozen")
    await poll(router, clock, times=2)
    assert await choice(router) == "frozen"
    await poll(router, clock)
    assert (await choice(router), router.places, router.silent_ids) == ("other", 64, ["frozen"])

    router.limits = Limits(stall_s=20)
    await poll(router, clock, times=6)
    assert not request.done()
    await poll(router, clock)
    assert isinstance(request.exception(), UnreachableError)
    assert reply.is_cancelled

    pool.silent.clear()
    await poll(router, clock)
    assert await choice(router) == "frozen"


@in_event_loop
async def test_a_target_that_misses_polls_but_streams_keeps_its_requests(clock):
    pool = StandInPool(busy=FAST)
    router = await router_of(pool, StandInPool(other=SLOW), clock=clock)
    reply = StandInReply()
    request = await ongoing(router, reply)
    pool.silent.add("busy")
    for _ in range(3):
        reply.parts.put_nowait(Prefilled())
        await poll(router, clock, times=20)
    assert not request.done()


@in_event_loop
async def test_polls_that_no_target_answers_condemn_none(clock):
    pool = StandInPool(a=FAST, b=SLOW)
    router = await router_of(pool, clock=clock)
    request = await ongoing(router)
    pool.silent = {"a", "b"}
    await poll(router, clock, times=100)
    pool.silent = {"a"}  # the other is the first to be heard again
    await poll(router, clock)
    assert (request.done(), router.places) == (False, 128)


@in_event_loop
async def test_the_time_for_which_the_gateway_was_frozen_is_not_a_targets_silence(clock):
    pool = StandInPool(a=FAST, b=SLOW)
    router = await router_of(pool, clock=clock)
    request = await ongoing(router)
    pool.silent = {"a"}
    await poll(router, clock, seconds=600)
    await poll(router, clock, times=3)
    assert not request.done()


@in_event_loop
async def test_a_draining_target_is_left_to_finish(clock):
    pool = StandInPool(draining=FAST)
    router = await router_of(pool, StandInPool(other=SLOW), clock=clock)
    request = await ongoing(router)
    pool.silent.add("draining")
    await poll(router, clock, times=4, seconds=0.25)  # Serve's handles learn of it before its details show it
    pool.states["draining"] = "STOPPING"
    await poll(router, clock, times=100)
    assert not request.done()


@in_event_loop
async def test_the_requests_of_a_lone_frozen_target_move_to_its_replacement_while_serve_drains_it(clock):
    pool = StandInPool(frozen=FAST)
    router = await router_of(pool, clock=clock)
    request = await ongoing(router)
    pool.silent.add("frozen")
    await poll(router, clock, times=45)
    pool.states["frozen"] = "STOPPING"
    await poll(router, clock, times=10)
    assert not request.done()
    pool.speeds["replacement"] = FAST
    await poll(router, clock, times=3)
    assert isinstance(request.exception(), UnreachableError)


@in_event_loop
async def test_an_unanswered_call_is_withdrawn_once_its_replica_is_gone_and_its_pool_is_empty(clock):
    pool = StandInPool(chosen=FAST)
    router = await router_of(pool, clock=clock)
    request = await ongoing(router)
    pool.speeds = {}
    pool.states["chosen"] = "STOPPING"  # it may yet answer as it drains
    await poll(router, clock)
    assert not request.done()
    pool.states = {}
    await poll(router, clock)
    assert isinstance(request.exception(), NotTakenError)


@in_event_loop
async def test_a_call_that_serves_router_cancels_is_told_from_one_whose_client_leaves():
    class CancelledReply(StandInReply):
        async def __anext__(self):
            raise asyncio.CancelledError

    router = await router_of(StandInPool(only=FAST))
    assert isinstance((await ongoing(router, CancelledReply())).exception(), NotTakenError)

    reply = StandInReply()
    request = await ongoing(router, reply)
    request.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await request
    assert reply.is_cancelled
