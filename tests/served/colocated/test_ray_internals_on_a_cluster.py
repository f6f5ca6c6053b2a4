"""What `ray_internals` relies on in a running cluster. A failure here means that Ray has changed."""

import asyncio

import psutil
import pytest
import ray

from foredraft.deployments import ray_internals
from foredraft.deployments.connecting import join_cluster
from foredraft.deployments.gateway.serve_details import ApplicationDetails, InstanceDetails

pytestmark = [pytest.mark.engine, pytest.mark.alone]


@pytest.fixture(autouse=True)
def connected(cluster):
    join_cluster(cluster.ray_address)


def test_a_process_that_joined_did_not_start_the_cluster():
    assert not ray_internals.started_own_cluster()


def test_a_node_offers_what_was_detected_of_its_machine():
    (node,) = ray.nodes()
    machine = ray_internals.detect_machine_resources()
    assert machine.cpus == node["Resources"]["CPU"]
    assert machine.gpus == node["Resources"].get("GPU", 0)


def test_free_resources_are_listed_by_node_without_those_in_use():
    (node,) = ray.nodes()
    free = ray_internals.free_resources_by_node()
    assert list(free) == [node["NodeID"]]
    head = ray_internals.HEAD_NODE_RESOURCE  # the gateways hold a little of it
    assert 0 < free[node["NodeID"]][head] < node["Resources"][head]


def test_the_store_keeps_the_first_value_unless_told_to_overwrite():
    key = "foredraft/test"
    assert ray_internals.store_get(key) is None
    ray_internals.store_put(key, b"first", overwrite=False)
    ray_internals.store_put(key, b"second", overwrite=False)
    assert ray_internals.store_get(key) == b"first"
    ray_internals.store_put(key, b"third")
    assert ray_internals.store_get(key) == b"third"


def test_serves_details_have_the_http_address_and_agree_with_its_running_replicas(cluster):
    instance = InstanceDetails.model_validate(asyncio.run(ray_internals.fetch_serve_details()))
    assert instance.http_options.url == cluster.url
    application = ApplicationDetails.model_validate(instance.applications["none"])
    assert application.route_prefix == "/none"
    pool = application.deployments["Target"]
    assert pool.target_num_replicas == 1
    (replica,) = pool.running
    (node,) = ray.nodes()
    assert replica.node_id == node["NodeID"]
    assert psutil.pid_exists(replica.pid)

    running = asyncio.run(ray_internals.fetch_running_replicas("none"))
    assert running.keys() == {"Gateway", "Target"}
    expected = ray_internals.RunningReplica(
        replica.replica_id, replica.node_id, replica.node_ip, replica.actor_name
    )
    assert running["Target"] == [expected]
