"""Replicas that were planned before their nodes joined, on a real Ray cluster that starts as a bare head.

Each replica is a stand-in: an actor that loads nothing, and has the options that ours would have.
The tests share the cluster and run in this order. Each leaves its GPUs in use, and the last drains the head.
"""

import asyncio
import os
import subprocess
import sys
from dataclasses import dataclass, field

import pytest
import ray
from ray import serve
from ray.cluster_utils import Cluster

from foredraft.cluster.config import parse_config
from foredraft.cluster.config.gateways import Gateways
from foredraft.cluster.placement.gateways import GatewayBounds
from foredraft.cluster.placement.hardware import ACCELERATOR_LABEL, HARDWARE_LABEL
from foredraft.cluster.placement.pools import deployment_specs
from foredraft.cluster.placement.seating import place
from foredraft.deployments.startup.actor_options import actor_options
from foredraft.deployments.startup.nodes import running_cluster
from foredraft.deployments.startup.serve_options import gateway_deployment
from tests.support import kuberay
from tests.support.raycluster import ray_cluster
from tests.support.serving import wait_for
from tests.support.source import ROOT

pytestmark = [pytest.mark.engine, pytest.mark.alone]

SECONDS = 120


@dataclass
class Scene:
    cluster: Cluster
    early: dict  # options that were made when the head was alone, by the config's hardware
    replicas: list = field(default_factory=list)  # an actor lives for as long as its handle
    nodes: list = field(default_factory=list)


@pytest.fixture(scope="module")
def scene():
    with ray_cluster([], num_cpus=0, include_dashboard=False) as cluster:
        ray.init(cluster.address, log_to_driver=False)
        yield Scene(cluster, {kind: whole_node_options(kind) for kind in ("auto", "mi300x")})


def options_now(arguments):
    """Each deployment's actor options, as the builder makes them for the nodes that have joined."""
    nodes = running_cluster()
    specs = deployment_specs(parse_config(arguments), nodes)
    order = place(specs, nodes).order
    return {spec.name: actor_options(spec, order.get(spec.name, [])) for spec in specs}


def whole_node_options(hardware):
    return options_now({"model": "any", "hardware": hardware, "target": {"tensor_parallel_size": 8}})[
        "Target"
    ]


def start(scene, options):
    """Start a stand-in as Serve starts a replica, and return a reference to the id of its node."""

    class Replica:
        def node(self):
            return ray.get_runtime_context().get_node_id()

    replica = ray.remote(Replica).options(scheduling_strategy="SPREAD", **options).remote()
    scene.replicas.append(replica)
    return replica.node.remote()


def join(scene, labels):
    """Add a node of 8 GPUs, and return its id."""
    node = scene.cluster.add_node(num_cpus=0, num_gpus=8, labels=labels, object_store_memory=80 << 20)
    scene.nodes.append(node)
    return node.node_id


def waiting(scene, count):
    """The autoscaler's view of the replicas that have no node, once there are this many."""

    def requests():
        found = kuberay.waiting_requests(scene.cluster.address)
        return found if sum(each.count for each in found) == count else None

    return wait_for(requests, SECONDS, f"{count} replicas to wait", pause=0.2)


def test_the_rayservice_grows_from_no_pods_and_its_replicas_take_them(scene):
    landed = {name: start(scene, options) for name, options in options_now(kuberay.ARGUMENTS).items()}
    requests = waiting(scene, 3)
    assert kuberay.pods_to_add(requests) == {"mi300x": 1, "mi355x": 1}

    for each in requests:  # as if the pools were at their bounds
        each.count = 31 if each.request.resources_bundle["GPU"] == 1 else 2
    assert kuberay.pods_to_add(requests) == {"mi300x": 4, "mi355x": 4}

    pods = {name: join(scene, group["labels"]) for name, group in kuberay.GROUPS.items()}
    assert {name: ray.get(node, timeout=SECONDS) for name, node in landed.items()} == {
        "Target-mi300x": pods["mi300x"],
        "Target-mi355x": pods["mi355x"],
        "Drafter": pods["mi300x"],
    }


def test_a_waiting_replica_takes_the_node_of_its_kind_however_that_is_declared(scene):
    on_any_gpu = start(scene, scene.early["auto"])
    assert kuberay.pods_to_add(waiting(scene, 1)).total() == 1
    on_mi300x = start(scene, scene.early["mi300x"])
    on_cuda = start(scene, whole_node_options("cuda"))
    waiting(scene, 3)

    other = join(scene, {ACCELERATOR_LABEL: "AMD-Instinct-MI325X-OAM"})
    assert ray.get(on_any_gpu, timeout=SECONDS) == other

    relabelled = join(scene, {ACCELERATOR_LABEL: "AMD-Instinct-MI300X-HF", HARDWARE_LABEL: "cuda"})
    assert ray.get(on_cuda, timeout=SECONDS) == relabelled
    labelled = join(scene, {HARDWARE_LABEL: "MI300X"})
    assert ray.get(on_mi300x, timeout=SECONDS) == labelled


def test_a_replica_whose_planned_nodes_are_full_or_gone_gets_a_new_pod(scene):
    options = whole_node_options("mi300x")
    assert "!in(" in options["label_selector"]["ray.io/node-id"]
    scene.cluster.remove_node(scene.nodes[-1])
    landed = start(scene, options)
    assert kuberay.pods_to_add(waiting(scene, 1)) == {"mi300x": 1}

    detected = join(scene, {ACCELERATOR_LABEL: "AMD-Instinct-MI300X-HF"})
    assert ray.get(landed, timeout=SECONDS) == detected


def test_the_hook_of_a_stopping_head_returns_once_the_gateway_has_answered(scene, tmp_path):
    release = tmp_path / "release"

    class StandInGateway:
        def reconfigure(self, settings):
            pass

        async def __call__(self):
            yield "begun"
            while not release.exists():  # noqa: ASYNC110
                await asyncio.sleep(0.1)
            yield "finished"

    def gateway_states():
        return serve.status().applications["default"].deployments["Gateway"].replica_states

    serve.start(proxy_location="Disabled")
    deployment = gateway_deployment(StandInGateway, Gateways(), GatewayBounds(1, 1), {}, drain_seconds=600)
    gateway = serve.run(deployment.bind())
    reply = gateway.options(stream=True).remote()
    assert next(reply) == "begun"

    environment = os.environ | {"RAY_ADDRESS": scene.cluster.address}
    hook = subprocess.Popen([sys.executable, ROOT / "infra/drain_head.py"], env=environment)
    wait_for(lambda: "STOPPING" in gateway_states() or hook.poll() is not None, SECONDS, pause=0.2)
    with pytest.raises(subprocess.TimeoutExpired):
        hook.wait(2)
    release.touch()
    assert list(reply) == ["finished"]
    assert hook.wait(SECONDS) == 0
