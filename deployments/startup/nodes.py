"""The nodes that an application will run on.

`serve run IMPORT_PATH` builds the application before it connects to Ray, so this finds the cluster that
it is about to join or start. Relies on Ray's private address lookup and resource detection.
"""

import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import click
import ray
from ray._private.resource_and_label_spec import ResourceAndLabelSpec
from ray._private.services import get_ray_address_from_environment
from ray._private.state import available_resources_per_node

from foredraft.cluster.placement.hardware import Node, identify


def under_serve_run() -> bool:
    context = click.get_current_context(silent=True)
    return context is not None and "config_or_import_path" in context.params and context.command.name == "run"


def brings_its_own_environment() -> bool:
    """Whether `serve run` will give the replicas files or variables that the builder does not have."""
    if not under_serve_run():
        return False
    options = click.get_current_context().params
    return any(options.get(name) for name in ("runtime_env", "runtime_env_json", "working_dir"))


def _connected_nodes() -> list[Node]:
    nodes = []
    for node in ray.nodes():
        if node["Alive"]:
            resources = node["Resources"]
            hardware = identify(resources, node.get("Labels") or {})
            gpus, cpus = int(resources.get("GPU", 0)), int(resources.get("CPU", 0))
            nodes.append(Node(node["NodeID"], node["NodeName"], hardware, gpus, cpus))
    return sorted(nodes, key=lambda node: (node.name, node.id))


@contextmanager
def joined_cluster(address: str | None = None) -> Iterator[list[Node] | None]:
    """The live cluster's nodes while connected to it, or None if Ray would start a new one."""
    if ray.is_initialized():
        yield _connected_nodes()
        return
    if address is None and under_serve_run():
        address = click.get_current_context().params.get("address")
    if address in (None, "auto"):
        address = get_ray_address_from_environment(address, None)
    if address in (None, "local"):
        yield None
        return
    with ray.init(address, logging_level=logging.ERROR, log_to_driver=False):
        yield _connected_nodes()


def running_cluster(address: str | None = None) -> list[Node] | None:
    """The live cluster's nodes, or None if Ray would start a new one."""
    with joined_cluster(address) as nodes:
        return nodes


def unused(nodes: list[Node]) -> list[Node]:
    """Each node of the connected cluster, less what is running on it."""
    free = available_resources_per_node()
    return [
        replace(node, gpus=int(left.get("GPU", 0)), cpus=int(left.get("CPU", 0)))
        for node in nodes
        for left in [free.get(node.id, {})]
    ]


def this_machine() -> Node:
    spec = ResourceAndLabelSpec().resolve(is_head=True, node_ip_address="127.0.0.1")
    hardware = identify(spec.to_resource_dict(), spec.labels or {})
    return Node("", socket.gethostname(), hardware, int(spec.num_gpus or 0), int(spec.num_cpus))
