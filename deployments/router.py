"""The Serve router that carries out the gateway's choice of a replica.

The gateway chooses among the replicas of all its pools, in `gateway/routing.py`. A Serve handle has no way to
call one given replica, so the gateway names it in an argument of the call, and this router reads that.

A call never goes to another replica than the one that it names. Only the gateway knows which of the others
are frozen, and it must know where each request is in order to move it. So a call that its replica cannot take
is cancelled, and the gateway chooses again. That relies on Serve ending a call with `CancelledError` once its
`PendingRequest.future` is cancelled.

Configs from `serve build` name the class by this import path, so it must stay here.
"""

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica


class NamedReplicaRouter(RequestRouter):
    """A router that sends a call to the replica which its `replica` argument names, or to any without one."""

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Return the groups of replicas that Serve should try in turn. It asks again if that fails."""
        if pending_request is None:
            return [candidate_replicas]
        context = pending_request.routing_context
        was_offered = context.should_backoff
        context.should_backoff = True  # Serve then pauses before it asks again

        wanted_id = pending_request.kwargs.get("replica")
        if wanted_id is None:
            return [candidate_replicas]
        named = [replica for replica in candidate_replicas if replica.replica_id.unique_id == wanted_id]
        if named and not was_offered:
            return [named]
        pending_request.future.cancel()
        return [candidate_replicas]  # Serve notices the cancellation only once it has some candidates
