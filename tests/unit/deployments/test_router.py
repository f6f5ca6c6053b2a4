"""The Serve router that carries out the gateway's choice, given stand-ins for Serve's replicas."""

import asyncio
from types import SimpleNamespace

from ray.serve.request_router import PendingRequest

from foredraft.deployments.router import NamedReplicaRouter


def pending(**arguments):
    return PendingRequest(args=[], kwargs=arguments, metadata=None, future=None)


def ranked_ids(replica_ids, request):
    replicas = [SimpleNamespace(replica_id=SimpleNamespace(unique_id=each)) for each in replica_ids]
    router = object.__new__(NamedReplicaRouter)  # Serve's constructor needs a cluster, and choosing does not
    ranks = asyncio.run(router.choose_replicas(replicas, request))
    return [[replica.replica_id.unique_id for replica in rank] for rank in ranks]


def test_the_named_replica_is_tried_first_and_then_two_of_any():
    request = pending(replica="c")
    named, fallbacks = ranked_ids(["a", "b", "c", "d"], request)
    assert named == ["c"]
    assert len(set(fallbacks)) == 2
    assert request.routing_context.should_backoff


def test_a_call_for_a_replica_that_has_gone_goes_to_another():
    assert ranked_ids(["a"], pending(replica="gone")) == [[], ["a"]]


def test_a_call_that_names_no_replica_goes_to_any():
    assert ranked_ids(["a"], pending()) == [[], ["a"]]
    assert ranked_ids(["a"], None) == [[], ["a"]]
