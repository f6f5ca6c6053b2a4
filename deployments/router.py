"""The Serve router that carries out the gateway's choice of a replica.

The gateway chooses among the replicas of all its pools, in `gateway/routing.py`. A Serve handle has no way to
call one given replica, so the gateway names it in an argument of the call, and this router reads that.

Configs from `serve build` name the class by this import path, so it must stay here.
"""

import random

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

_FALLBACKS = 2  # of which Serve takes the one with the shorter queue


class NamedReplicaRouter(RequestRouter):
    """A router that sends a call to the replica which its `replica` argument names, or else to any."""

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Return the groups of replicas that Serve should try in turn: the named one, then random ones."""
        wanted_id = None
        if pending_request is not None:
            wanted_id = pending_request.kwargs.get("replica")
            # If no replica takes the call, Serve then pauses before it asks again.
            pending_request.routing_context.should_backoff = True
        named = [replica for replica in candidate_replicas if replica.replica_id.unique_id == wanted_id]
        fallbacks = random.sample(candidate_replicas, min(len(candidate_replicas), _FALLBACKS))
        return [named, fallbacks]
