"""The Serve router that carries out the gateway's choice of a replica.

Configs from `serve build` name the class by this import path, so it must stay here.
"""

import random
from typing import Any

from ray.serve.request_router import RequestRouter


class NamedReplicaRouter(RequestRouter):
    """Sends a call to the replica that its `replica` argument names, and else to any that can take it."""

    async def choose_replicas(
        self, candidate_replicas: list[Any], pending_request: Any = None
    ) -> list[list[Any]]:
        named = pending_request and pending_request.kwargs.get("replica")
        if pending_request:
            pending_request.routing_context.should_backoff = True
        chosen = [replica for replica in candidate_replicas if replica.replica_id.unique_id == named]
        return [chosen, random.sample(candidate_replicas, min(len(candidate_replicas), 2))]
