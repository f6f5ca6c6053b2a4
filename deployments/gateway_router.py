"""The Serve router by which a proxy chooses a gateway, and how it then calls that one.

It chooses as Serve's default does: the less busy of two, on its own node if that has any. It differs in
calling a gateway on its own node over gRPC, which halves what each streamed message costs. Serve's own switch
for that is a variable of the whole cluster, which an application cannot set. A gateway on another node is
left to that variable, since gRPC needs a random port that a firewall may not have open.

It relies on Serve reading the request's private `_by_reference` only after a replica has been chosen.

Serve pickles this module by value for its proxies, so it imports nothing of Foredraft's. Configs from
`serve build` name the class by this import path, so it must stay here.
"""

import os
import random

import ray
from ray.serve.request_router import LocalityMixin, PendingRequest, RequestRouter, RunningReplica

_GRPC_VARIABLE = "RAY_SERVE_PROXY_USE_GRPC"  # if it is set either way, it alone decides
_CHOICES = 2


class GatewayRouter(LocalityMixin, RequestRouter):
    """The router of the Gateway deployment. Serve takes none when HAProxy replaces its proxies."""

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Return one group of gateways, of which Serve takes the least busy. It asks again if that fails."""
        nearest_ids = self.apply_locality_routing(pending_request)
        nearest = [replica for replica in candidate_replicas if replica.replica_id in nearest_ids]
        chosen = random.sample(nearest, min(_CHOICES, len(nearest)))
        if pending_request is not None and pending_request.metadata.is_http_request:
            _choose_transport(pending_request, chosen)
        return [chosen] if chosen else []


def _choose_transport(request: PendingRequest, replicas: list[RunningReplica]) -> None:
    if _GRPC_VARIABLE not in os.environ:
        own_node = ray.get_runtime_context().get_node_id()
        request.metadata._by_reference = any(replica.node_id != own_node for replica in replicas)
