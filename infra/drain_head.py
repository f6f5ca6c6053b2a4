"""Drain the head node: stop its gateways, and return once the requests that pass through it have finished.

Run it on the head, before Ray is stopped there. Ray's own drain would keep the service down for its whole
time limit, because it waits for the node to fall idle, and Serve's controller never leaves the head.
"""

import subprocess
import sysconfig
import time
from pathlib import Path

import ray

from foredraft.deployments.changing.running import read_details, read_instance
from foredraft.deployments.connecting import join_cluster
from foredraft.deployments.messages import GATEWAY
from foredraft.deployments.ray_internals import HEAD_NODE_RESOURCE, drain_proxy, is_serve_running

_POLL_SECONDS = 0.5
_LONGEST_PROXY_DRAIN_SECONDS = 600  # in case clients keep coming to the head


def head_node_id() -> str:
    """Return the id of the living head. A cluster that has lost a head still lists that one too."""
    (head,) = [node for node in ray.nodes() if node["Alive"] and HEAD_NODE_RESOURCE in node["Resources"]]
    return str(head["NodeID"])


def mark_as_draining(address: str, node_id: str) -> None:
    """Give the node a deadline of now. Serve then stops its replicas, each within its `limits.drain_s`."""
    command = [
        str(Path(sysconfig.get_path("scripts"), "ray")),
        "drain-node",
        f"--address={address}",
        f"--node-id={node_id}",
        "--reason=DRAIN_NODE_REASON_PREEMPTION",
        "--reason-message=The head is stopping.",
        "--deadline-remaining-seconds=0",
    ]
    subprocess.run(command, check=True)


def gateway_nodes() -> set[str | None]:
    """Return the nodes whose gateways may hold a request. One that is starting has none."""
    nodes = set()
    for name in read_instance().applications:
        gateways = read_details(name).deployment(GATEWAY).replicas
        nodes |= {replica.node_id for replica in gateways if replica.state != "STARTING"}
    return nodes


def is_drained(head: str, deadline: float) -> bool:
    """Whether no request passes through the head: through a gateway there, or its proxy to one elsewhere."""
    nodes = gateway_nodes()
    is_proxy_idle = nodes <= {head} or drain_proxy(head) or time.monotonic() > deadline
    return is_proxy_idle and head not in nodes


def main() -> None:
    with join_cluster("auto"):
        head = head_node_id()
        mark_as_draining(ray.get_runtime_context().gcs_address, head)
        deadline = time.monotonic() + _LONGEST_PROXY_DRAIN_SECONDS
        while is_serve_running() and not is_drained(head, deadline):
            time.sleep(_POLL_SECONDS)


if __name__ == "__main__":
    main()
