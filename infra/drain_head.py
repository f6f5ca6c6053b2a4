"""Drain the head node: stop its gateways, and return once their requests have finished.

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
from foredraft.deployments.ray_internals import HEAD_NODE_RESOURCE, is_serve_running

_POLL_SECONDS = 0.5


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


def has_a_gateway(node_id: str) -> bool:
    """Whether a gateway on this node may still hold a request. One that is starting has none."""
    for name in read_instance().applications:
        for replica in read_details(name).deployment(GATEWAY).replicas:
            if replica.node_id == node_id and replica.state != "STARTING":
                return True
    return False


def main() -> None:
    with join_cluster("auto"):
        head = head_node_id()
        mark_as_draining(ray.get_runtime_context().gcs_address, head)
        while is_serve_running() and has_a_gateway(head):
            time.sleep(_POLL_SECONDS)


if __name__ == "__main__":
    main()
