"""The Serve router that carries out the gateway's choice, given stand-ins for Serve's replicas."""

import asyncio
from concurrent.futures import Future
from types import SimpleNamespace

from ray.serve.request_router import PendingRequest

from foredraft.deployments.router import NamedReplicaRouter


def pending(**arguments):
    return PendingRequest(args=[], kwargs=arguments, metadata=None, future=Future())


def ranked_ids(replica_ids, request):
    replicas = [SimpleNamespace(replica_id=SimpleNamespace(unique_id=each)) for each in replica_ids]
    router = object.__new__(NamedReplicaRouter)  # Serve's constructor needs a cluster, and choosing does not
    ranks = asyncio.run(router.choose_replicas(replicas, request))
    return [[replica.replica_id.unique_id for replica in rank] for rank in ranks]


def test_the_named_replica_alone_is_offered_the_call_and_only_once():
    request = pending(replica="c")
    assert ranked_ids(["a", "b", "c", "d"], request) == [["c"]]
    assert not request.future.cancelled()
    ranked_ids(["a", "b", "c", "d"], request)
    assert request.future.cancelled()


def test_a_call_for_a_replica_that_has_gone_is_cancelled():
    request = pending(replica="gone")
    ranked_ids(["a"], request)
    assert request.future.cancelled()


def test_a_call_that_names_no_replica_goes_to_any():
    assert ranked_ids(["a"], pending()) == [["a"]]
    assert ranked_ids(["a"], None) == [["a"]]
