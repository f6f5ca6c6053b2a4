"""Telling which kind of hardware a node has."""

import pytest

from foredraft.cluster.placement.hardware import CPU, Node, identify, resolve


@pytest.mark.parametrize(
    ("resources", "labels", "kind"),
    [
        ({"CPU": 8}, {"foredraft/hardware": "mi300x"}, "cpu"),
        ({"GPU": 8, "accelerator_type:AMD-Instinct-MI300X-HF": 1}, {}, "mi300x"),
        ({"GPU": 8}, {"ray.io/accelerator-type": "AMD-Instinct-MI355X-OAM"}, "mi355x"),
        ({"GPU": 8}, {"foredraft/hardware": "mi300x"}, "mi300x"),
        ({"GPU": 1, "accelerator_type:H100": 1}, {}, "cuda"),
        ({"GPU": 4, "accelerator_type:AMD-Instinct-MI250X": 1}, {}, "gpu"),
    ],
)
def test_auto_picks_what_a_node_has(resources, labels, kind):
    head = Node("0", "head", CPU, gpus=0, cpus=4)
    worker = Node("1", "worker", identify(resources, labels), gpus=8, cpus=4)
    assert resolve("auto", [head, worker]).name == kind
