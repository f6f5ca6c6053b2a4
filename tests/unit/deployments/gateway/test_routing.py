"""The gateway's router by itself, told of replicas by stand-ins for Serve and for the pools."""

import asyncio
import contextlib
from dataclasses import replace

import pytest

from foredraft.deployments.gateway.losses import Losses
from foredraft.deployments.messages import RefusalError
from tests.unit.deployments.gateway.stand_ins import (
    FAST,
    LONG_PROMPT,
    SLOW,
    StandInPool,
    burst,
    choice,
    holding,
    in_event_loop,
    router_of,
)
from tests.unit.deployments.stand_ins import StandInClock


@in_event_loop
async def test_a_lone_replica_gets_everything():
    router = await router_of(StandInPool(only=FAST))
    assert await burst(router, 3) == {"only": 3}
    assert router.status().requests_by_reason == {"only replica": 3}


@in_event_loop
async def test_a_burst_is_spread_over_equal_replicas_and_spares_a_slow_pool():
    router = await router_of(StandInPool(a=FAST, b=FAST), StandInPool(slow=SLOW))
    assert await burst(router, 6) == {"a": 3, "b": 3}
    assert router.places == 3 * 64


@in_event_loop
async def test_a_replica_that_once_seemed_slow_is_tried_again_and_a_slow_pool_is_not():
    clock = StandInClock(5)
    router = await router_of(StandInPool(warm=FAST, cold=SLOW), StandInPool(slow=SLOW), clock=clock)
    assert await burst(router, 4) == {"warm": 4}
    clock.now = 12
    await router.refresh()
    assert await burst(router, 4) == {"warm": 2, "cold": 2}
    clock.now = 14
    await router.refresh()
    assert await burst(router, 4) == {"warm": 4}  # it has been measured again, and is still slow


@in_event_loop
async def test_a_prompt_follows_its_prefix_unless_its_cache_salt_differs():
    pool = StandInPool(a=FAST, b=FAST)
    router = await router_of(pool)
    home = await choice(router, LONG_PROMPT)
    pool.ongoing[home] = 1
    await router.refresh()
    assert await choice(router, {"prompt": LONG_PROMPT["prompt"] + "What then?"}) == home
    assert router.status().last.startswith(f"cached prefix: {home}")
    assert await choice(router, LONG_PROMPT | {"cache_salt": "mine"}) != home


@in_event_loop
async def test_a_prompt_leaves_its_prefix_for_a_much_shorter_wait():
    pool = StandInPool(a=FAST, b=FAST)
    router = await router_of(pool)
    home = await choice(router, LONG_PROMPT)
    pool.ongoing[home] = 30
    await router.refresh()
    assert await choice(router, LONG_PROMPT) != home


@in_event_loop
async def test_a_prompt_delays_others_only_until_it_is_prefilled():
    router = await router_of(StandInPool(faster=replace(FAST, token_seconds=0.004), other=FAST))
    async with router.assign({"prompt": list(range(10_000))}, Losses()) as assignment:
        assert assignment.replica == "faster"
        assert await choice(router) == "other"
        assignment.mark_prefilled()
        assert await choice(router) == "faster"


@pytest.mark.parametrize(
    "request_fields",
    [
        {"prompt": [1, "a", None], "max_tokens": -1},
        {"prompt": {"a": 1}, "max_tokens": "many"},
        {"messages": [{"content": [{"type": "image_url"}]}, 7, {}], "max_completion_tokens": 10**400},
    ],
)
@in_event_loop
async def test_a_malformed_request_is_routed_and_left_for_the_target_to_refuse(request_fields):
    router = await router_of(StandInPool(a=FAST, b=FAST))
    assert await choice(router, request_fields) in ("a", "b")


@in_event_loop
async def test_a_client_that_leaves_is_not_its_targets_fault():
    router = await router_of(StandInPool(fast=FAST), StandInPool(slow=SLOW))
    with contextlib.suppress(asyncio.CancelledError):
        async with router.assign({}, Losses()):
            raise asyncio.CancelledError
    assert await choice(router) == "fast"


@in_event_loop
async def test_other_gateways_requests_count_and_our_own_count_once():
    pool = StandInPool(a=FAST, b=FAST)
    router = await router_of(pool)
    async with holding(router, 2):  # one on each
        pool.ongoing.update(a=1 + 4, b=1)
        await router.refresh()
        await router.refresh()
    assert await burst(router, 6) == {"a": 1, "b": 5}

    pool.ongoing.clear()
    await router.refresh()
    assert await burst(router, 6) == {"a": 3, "b": 3}


@in_event_loop
async def test_a_request_wakes_a_pool_at_zero_and_waits_for_its_replica():
    pool = StandInPool()
    router = await router_of(pool)
    waiting = asyncio.create_task(choice(router))
    await asyncio.sleep(0)
    assert (pool.wakes, waiting.done()) == (1, False)
    pool.speeds["woken"] = FAST
    await router.refresh()
    assert await waiting == "woken"


@in_event_loop
async def test_a_request_gives_up_waiting_with_a_503():
    clock = StandInClock()
    router = await router_of(StandInPool(), clock=clock)
    waiting = asyncio.create_task(choice(router))
    await asyncio.sleep(0)
    clock.now = 31
    with pytest.raises(RefusalError, match="for 30 seconds") as caught:
        await waiting
    assert caught.value.status == 503


@in_event_loop
async def test_pools_at_zero_are_woken_one_at_a_time_and_only_under_load():
    clock = StandInClock()
    first = StandInPool()
    second = StandInPool()
    router = await router_of(StandInPool(only=FAST), first, second, clock=clock)
    await burst(router, 4)
    assert (first.wakes, second.wakes) == (0, 0)
    await burst(router, 60)
    assert (first.wakes, second.wakes) == (1, 0)

    first.wanted = 1  # but no replica comes up
    clock.now = 121
    await router.refresh()
    await burst(router, 60)
    assert (first.wakes, second.wakes) == (1, 1)


@in_event_loop
async def test_a_refused_client_is_told_to_wait_one_or_two_replies():
    router = await router_of(StandInPool(only=SLOW))  # 200 tokens take 10 seconds
    delays = {router.retry_seconds() for _ in range(50)}
    assert len(delays) > 1
    assert all(10 <= delay <= 20 for delay in delays)


@in_event_loop
async def test_no_second_pool_is_woken_while_another_gateways_is_coming_up():
    clock = StandInClock()
    first = StandInPool()
    second = StandInPool()
    router = await router_of(StandInPool(only=FAST), first, second, clock=clock)
    first.wanted = 1
    await router.refresh()
    await burst(router, 60)
    assert second.wakes == 0
    clock.now = 121
    await burst(router, 60)
    assert second.wakes == 1


def story(number):
    return {"prompt": f"Story {number}. " * 100}


@in_event_loop
async def test_gateways_that_have_heard_nothing_of_each_other_agree_on_a_new_prompts_home():
    routers = [await router_of(StandInPool(a=FAST, b=FAST, c=FAST)) for _ in range(2)]
    homes = []
    for router in routers:
        router.note_other_gateways(1, {}, [])
        homes.append([await choice(router, story(number)) for number in range(30)])
    assert homes[0] == homes[1]
    assert set(homes[0]) == {"a", "b", "c"}


@in_event_loop
async def test_a_conversation_follows_the_prompt_that_another_gateway_has_reported():
    first, second = [await router_of(StandInPool(a=FAST, b=FAST)) for _ in range(2)]
    for number in range(10):
        busy, idle = ("a", "b") if number % 2 else ("b", "a")
        first.note_other_gateways(1, {busy: 60}, [])
        opening = [{"role": "user", "content": story(number)["prompt"]}]
        assert await choice(first, {"messages": opening}) == idle

        second.note_other_gateways(1, {}, first.take_sent_prompts())
        assert await choice(second, {"messages": [*opening, {"role": "user", "content": "Go on."}]}) == idle


@in_event_loop
async def test_one_adapters_prompt_is_not_taken_as_cached_for_another():
    router = await router_of(StandInPool(a=FAST, b=FAST))
    router.base_names = ["base", "alias"]
    for model in ("base", "sql", "alias", "sql"):
        await choice(router, LONG_PROMPT | {"model": model})
    assert router.status().requests_by_reason == {"shortest wait": 2, "cached prefix": 2}


@in_event_loop
async def test_during_a_rollout_a_new_adapter_goes_to_the_targets_that_have_it():
    pool = StandInPool(old=FAST, new=SLOW)
    pool.names = {"old": ("base",), "new": ("base", "sql")}
    router = await router_of(pool)
    assert await choice(router, {"model": "base"}) == "old"
    assert await choice(router, {"model": "sql"}) == "new"
