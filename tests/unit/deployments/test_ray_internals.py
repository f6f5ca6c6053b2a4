"""What `ray_internals` relies on without a cluster. A failure here means that Ray has changed.

The rest is in `tests/served/colocated/test_ray_internals_on_a_cluster.py`.
"""

import subprocess
import sys
from types import SimpleNamespace

import pytest
from ray.util.metrics import Counter

from foredraft.deployments import ray_internals


def test_importing_it_loads_nothing_of_ray():
    program = "import sys, foredraft.deployments.ray_internals; assert 'ray' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_environment_names_the_cluster_when_the_caller_does_not(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
    assert ray_internals.find_cluster_address(None) == "127.0.0.1:1"
    assert ray_internals.find_cluster_address("auto") == "127.0.0.1:1"


def test_this_machine_is_detected_as_a_head_node_with_cores():
    machine = ray_internals.detect_machine_resources()
    assert machine.cpus >= 1
    assert machine.resources["CPU"] == machine.cpus
    assert ray_internals.HEAD_NODE_RESOURCE in machine.resources


def test_zero_reaches_a_counters_exporter_although_inc_refuses_it():
    recorded = []
    counter = Counter("foredraft_test", "A test.", ("side",))
    counter._metric = SimpleNamespace(record=lambda value, tags: recorded.append((value, tags)))  # a stand-in
    with pytest.raises(ValueError, match="must be >0"):
        counter.inc(0, {"side": "left"})
    ray_internals.add_to_counter(counter, 0, {"side": "left"})
    assert recorded == [(0, {"side": "left"})]
