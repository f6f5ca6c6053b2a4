"""The gateway's router by itself, told of replicas by stand-ins for Serve and for the pools."""

import asyncio
import contextlib
from collections import Counter
from dataclasses import asdict, replace
from types import SimpleNamespace

from foredraft.cluster.policies.capacity import Speed
from foredraft.deployments.gateway import routing

FAST = Speed(0.005, 0.0002, 1e-4, 200, 64)
SLOW = replace(FAST, token_seconds=0.05)


def test_a_replica_that_once_seemed_slow_is_tried_again_and_a_slow_pool_is_not(monkeypatch):
    pools = {"Target": {"warm": FAST, "cold": SLOW}, "Target_cpu": {"slow": SLOW}}
    clock = SimpleNamespace(monotonic=lambda: 0)

    async def application():
        running = {
            name: [{"replica_id": replica, "state": "RUNNING"} for replica in pool]
            for name, pool in pools.items()
        }
        return {
            "deployments": {
                name: {"target_num_replicas": len(each), "replicas": each} for name, each in running.items()
            }
        }

    async def ask_replicas(pool, method):
        return {name: {"max_batch": 64, "ongoing": 0, "speed": asdict(speed)} for name, speed in pool.items()}

    monkeypatch.setattr(routing, "ask_replicas", ask_replicas)
    monkeypatch.setattr(routing, "time", clock)
    router = routing.Router(pools, SimpleNamespace(application=application))

    async def burst(seconds):
        clock.monotonic = lambda: seconds
        await router._look()
        async with contextlib.AsyncExitStack() as held:
            tickets = [await held.enter_async_context(router.ticket({}, patience=0)) for _ in range(4)]
        return Counter(ticket.replica for ticket in tickets)

    assert asyncio.run(burst(5)) == {"warm": 4}
    assert asyncio.run(burst(12)) == {"warm": 2, "cold": 2}
    assert asyncio.run(burst(14)) == {"warm": 4}  # it has been measured again, and is still slow
