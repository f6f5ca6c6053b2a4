"""Drain the head node: stop every gateway, and return once their requests have finished.

Run it on the head, before Ray is stopped there. Ray's own drain would keep the service down for its whole
time limit, because it waits for the node to fall idle, and Serve's controller never leaves the head.
"""

import subprocess
import sysconfig
import time
from pathlib import Path

import ray
from ray import serve

from foredraft.deployments.connecting import join_cluster
from foredraft.deployments.messages import GATEWAY
from foredraft.deployments.ray_internals import HEAD_NODE_RESOURCE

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


def has_a_gateway() -> bool:
    """Whether any gateway may still hold a request. One that is starting waits for the next head."""
    for application in serve.status().applications.values():
        gateway = application.deployments.get(GATEWAY)
        if gateway is not None and any(state != "STARTING" for state in gateway.replica_states):
            return True
    return False


def main() -> None:
    with join_cluster("auto"):
        mark_as_draining(ray.get_runtime_context().gcs_address, head_node_id())
        while has_a_gateway():
            time.sleep(_POLL_SECONDS)


if __name__ == "__main__":
    main()
