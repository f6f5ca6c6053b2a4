"""The nodes that an application will run on.

`serve run IMPORT_PATH` builds the application before it connects to Ray, so this finds the cluster that it is
about to join or start. It learns that command's options from Click's context.
"""

import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import click
import ray

from foredraft.cluster.placement.hardware import Node, identify
from foredraft.deployments import ray_internals
from foredraft.deployments.connecting import join_cluster


def under_serve_run() -> bool:
    """Whether this process is the `serve run` command."""
    context = click.get_current_context(silent=True)
    return context is not None and "config_or_import_path" in context.params and context.command.name == "run"


def brings_its_own_environment() -> bool:
    """Whether `serve run` will give the replicas files or variables that the builder does not have."""
    return any(_serve_run_option(name) for name in ("runtime_env", "runtime_env_json", "working_dir"))


@contextmanager
def joined_cluster(address: str | None = None) -> Iterator[list[Node] | None]:
    """Stay connected to the live cluster, and yield its nodes. Yields None if Ray would start a new one."""
    if not ray.is_initialized():
        address = _address_to_join(address)
        if address is None:
            yield None
            return
    with join_cluster(address):
        yield _connected_nodes()


def running_cluster(address: str | None = None) -> list[Node] | None:
    """The live cluster's nodes, or None if Ray would start a new one."""
    with joined_cluster(address) as nodes:
        return nodes


def unused(nodes: list[Node]) -> list[Node]:
    """Each node of the connected cluster, less what is running on it."""
    free_by_node = ray_internals.free_resources_by_node()
    remainders: list[Node] = []
    for node in nodes:
        free = free_by_node.get(node.id, {})
        remainders.append(replace(node, gpus=_whole(free, "GPU"), cpus=_whole(free, "CPU")))
    return remainders


def this_machine() -> Node:
    """The node that Ray would start here. It has no id yet."""
    machine = ray_internals.detect_machine_resources()
    hardware = identify(machine.resources, machine.labels)
    return Node(id="", name=socket.gethostname(), hardware=hardware, gpus=machine.gpus, cpus=machine.cpus)


def _serve_run_option(name: str) -> str | None:
    if not under_serve_run():
        return None
    value: str | None = click.get_current_context().params.get(name)
    return value


def _address_to_join(address: str | None) -> str | None:
    """The address of the cluster that is meant, or None if Ray would start a new one."""
    if address is None:
        address = _serve_run_option("address")
    if address is None or address == "auto":
        address = ray_internals.find_cluster_address(address)
    return None if address == "local" else address


def _connected_nodes() -> list[Node]:
    nodes: list[Node] = []
    for entry in ray.nodes():
        if not entry["Alive"]:
            continue
        resources = entry["Resources"]
        node = Node(
            id=entry["NodeID"],
            name=entry["NodeName"],
            hardware=identify(resources, entry.get("Labels") or {}),
            gpus=_whole(resources, "GPU"),
            cpus=_whole(resources, "CPU"),
        )
        nodes.append(node)
    return sorted(nodes, key=lambda node: (node.name, node.id))


def _whole(resources: Mapping[str, float], name: str) -> int:
    return int(resources.get(name, 0))
