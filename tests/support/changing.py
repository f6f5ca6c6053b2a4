"""What an operator does to a running cluster: apply a config, drain a node, or lose Serve's controller."""

import subprocess

import psutil
import ray
from ray import serve

from tests.support.serving import BIN, wait_for


def apply(config, address, *options):
    """Run `foredraft apply`, and return the finished process."""
    command = [BIN / "foredraft", "apply", config, "--address", address, *options]
    return subprocess.run(command, capture_output=True, text=True, timeout=600)


def applied(config, address, *options):
    """Run `foredraft apply`, which must succeed, and return what it printed."""
    result = apply(config, address, *options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def drain(node_id, address, seconds=1200):
    """Tell Ray that a node will go in so many seconds, as a cloud's notice of preemption does."""
    options = {
        "--address": address,
        "--node-id": node_id,
        "--reason": "DRAIN_NODE_REASON_PREEMPTION",
        "--reason-message": "a test",
        "--deadline-remaining-seconds": str(seconds),
    }
    words = [word for option in options.items() for word in option]
    subprocess.run([BIN / "ray", "drain-node", *words], check=True, capture_output=True)


def _controller_pid():
    controller = ray.get_actor("SERVE_CONTROLLER_ACTOR", namespace="serve")
    try:
        return ray.get(controller.get_pid.remote(), timeout=120)
    except ray.exceptions.RayActorError:  # it is restarting
        return None


def kill_controller():
    """Kill the connected cluster's Serve controller, and wait until the next has recovered every replica."""

    def has_recovered():
        apps = serve.status().applications.values()
        states = {state for app in apps for pool in app.deployments.values() for state in pool.replica_states}
        return all(app.deployments for app in apps) and "RECOVERING" not in states

    killed = _controller_pid()
    psutil.Process(killed).kill()
    wait_for(lambda: _controller_pid() not in (killed, None), 120, "the next controller", pause=0.5)
    wait_for(has_recovered, 120, "the controller to recover", pause=0.5)
