"""Ask Serve's controller which drafters are still meant to serve.

A drafter that is stopping misses a poll just as one that is slow or is taking new settings does. Only the
controller can tell them apart. The fields have the names that they have in `ray.serve.schema`.
"""

import asyncio

import msgspec
from ray import serve

from foredraft.cluster.placement.pools import DRAFTER
from foredraft.deployments.ray_internals import fetch_serve_details

_ANSWER_SECONDS = 1


class _Replica(msgspec.Struct):
    replica_id: str
    state: str


class _Deployment(msgspec.Struct):
    replicas: list[_Replica] = []


class _Application(msgspec.Struct):
    deployments: dict[str, _Deployment] = {}


class _Instance(msgspec.Struct):
    applications: dict[str, _Application] = {}


async def fetch_roster() -> set[str] | None:
    """Return the ids of this application's drafters that are not stopping, or None if Serve cannot say.

    It cannot while its controller is away, nor while it builds a new config.
    """
    try:
        details = await asyncio.wait_for(fetch_serve_details(), _ANSWER_SECONDS)
    except TimeoutError:
        return None
    applications = msgspec.convert(details, _Instance).applications
    application = applications.get(serve.get_replica_context().app_name, _Application())
    if DRAFTER not in application.deployments:
        return None
    replicas = application.deployments[DRAFTER].replicas
    return {replica.replica_id for replica in replicas if replica.state != "STOPPING"}
