"""Stand-ins for Serve and for the pools, and short ways to send requests through a router that has them."""

import asyncio
import contextlib
from collections import Counter
from dataclasses import replace
from functools import wraps

from foredraft.cluster.config import Limits
from foredraft.cluster.policies.capacity import Speed
from foredraft.deployments.gateway.losses import Losses
from foredraft.deployments.gateway.routing import Router
from foredraft.deployments.gateway.serve_details import ApplicationDetails, DeploymentDetails, ReplicaDetails
from foredraft.deployments.messages import TargetLoad
from tests.unit.deployments.stand_ins import StandInClock

FAST = Speed(
    token_seconds=0.005,
    token_seconds_per_request=0.0002,
    prefill_token_seconds=1e-4,
    output_tokens=200,
    max_batch=64,
)
SLOW = replace(FAST, token_seconds=0.05)
LONG_PROMPT = {"prompt": "A long story. " * 200}


class StandInPool:
    """A pool whose running replicas have the given speeds. Without any, it has scaled to zero."""

    def __init__(self, **speeds):
        self.speeds = speeds
        self.states = {}  # of the replicas that are not RUNNING; with None, Serve does not list it
        self.is_complete = True
        self.silent = set()
        self.stalled = set()
        self.ongoing = Counter()  # what each replica reports
        self.wanted = len(speeds)
        self.names = {}  # that each replica serves
        self.wakes = 0

    async def loads(self):
        return {
            replica: TargetLoad(
                replica,
                self.ongoing[replica],
                speed.max_batch,
                speed,
                replica in self.stalled,
                self.names.get(replica, ()),
            )
            for replica, speed in self.speeds.items()
            if replica not in self.silent
        }

    def wake(self):
        self.wakes += 1

    def details(self):
        states = dict.fromkeys(self.speeds, "RUNNING") | self.states
        replicas = [ReplicaDetails(replica_id=name, state=state) for name, state in states.items() if state]
        return DeploymentDetails(
            target_num_replicas=self.wanted, replicas=replicas, is_complete=self.is_complete
        )


async def router_of(*pools, clock=None):
    """A router that has polled these pools once."""
    by_name = {f"Target-{index}": pool for index, pool in enumerate(pools)}

    async def application():
        return ApplicationDetails(deployments={name: pool.details() for name, pool in by_name.items()})

    router = Router(by_name, application, Limits(target_wait_s=30), clock or StandInClock())
    await router.refresh()
    return router


@contextlib.asynccontextmanager
async def holding(router, count, request=None):
    """Keep this many requests in flight, and give their assignments."""
    async with contextlib.AsyncExitStack() as held:
        yield [await held.enter_async_context(router.assign(request or {}, Losses())) for _ in range(count)]


async def burst(router, count):
    """How many of some simultaneous requests each replica gets."""
    async with holding(router, count) as assignments:
        return Counter(assignment.replica for assignment in assignments)


async def choice(router, request=None, losses=None):
    async with router.assign(request or {}, losses or Losses()) as assignment:
        return assignment.replica


async def lose(router, request=None, losses=None, error=ConnectionError):
    """Send a request whose target fails, and return that target."""
    with contextlib.suppress(error):
        async with router.assign(request or {}, losses or Losses()) as assignment:
            raise error
    return assignment.replica


def in_event_loop(test):
    @wraps(test)
    def run(**arguments):
        asyncio.run(test(**arguments))

    return run
