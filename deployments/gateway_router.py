"""The Serve router by which a proxy chooses a gateway, and how it then calls that one.

It chooses as Serve's default does: the less busy of two, on its own node if that has any. It differs in
calling a gateway on its own node over gRPC, which halves what each streamed message costs. Serve's own switch
for that is a variable of the whole cluster, which an application cannot set. A gateway on another node is
left to that variable, since gRPC needs a random port that a firewall may not have open.

It relies on Serve reading the request's private `_by_reference` only after a replica has been chosen, and
its limit on a gRPC message only when it first calls a replica.

Serve pickles this module by value for its proxies, so it imports nothing of Foredraft's. Configs from
`serve build` name the class by this import path, so it must stay here.
"""

import os
import random

import ray
from ray.serve.request_router import LocalityMixin, PendingRequest, RequestRouter, RunningReplica

_GRPC_VARIABLE = "RAY_SERVE_PROXY_USE_GRPC"  # if it is set either way, it alone decides
_LIMIT_NAME = "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH"  # of a variable, and of the constant that it sets
_MOST_MESSAGE_BYTES = 2**31 - 1  # all that gRPC allows
_CHOICES = 2


class GatewayRouter(LocalityMixin, RequestRouter):
    """The router of the Gateway deployment. Serve takes none when HAProxy replaces its proxies."""

    def initialize_state(self, **options: object) -> None:
        """Let this process take replies of any size. Serve's default of 4 MiB would fail a larger one.

        Serve joins whatever a gateway has ready into one message, so sending in slices would not help.
        """
        from ray.serve._private.request_router import replica_wrapper

        if _LIMIT_NAME not in os.environ:
            setattr(replica_wrapper, _LIMIT_NAME, _MOST_MESSAGE_BYTES)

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
