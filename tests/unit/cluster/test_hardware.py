"""Telling which kind of hardware a node has."""

import pytest

from foredraft.cluster.config import parse_config
from foredraft.cluster.placement.auto_hardware import describe_auto_hardware
from foredraft.cluster.placement.hardware import (
    ACCELERATOR_LABEL,
    CPU,
    CUDA,
    HARDWARE_LABEL,
    MI300X,
    MI355X,
    OTHER_GPU,
    Node,
    identify,
    resolve,
    selectors,
)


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


def test_auto_on_a_head_alone_waits_for_a_gpu_unless_the_head_offers_cores():
    reserved_head = Node("0", "head", CPU, gpus=0, cpus=0)
    with_cores = Node("1", "other", CPU, gpus=0, cpus=4)
    with_gpus = Node("2", "other", MI300X, gpus=8, cpus=4)
    auto = parse_config({})

    assert resolve("auto", [reserved_head]) == OTHER_GPU
    assert "waits for a node with any GPU" in describe_auto_hardware(auto, [reserved_head])
    assert resolve("auto", [reserved_head, with_cores]) == CPU
    assert "even if GPU nodes join later" in describe_auto_hardware(auto, [with_cores])
    assert describe_auto_hardware(auto, [reserved_head, with_gpus]) is None
    assert describe_auto_hardware(parse_config({"hardware": "cpu"}), [with_cores]) is None


def is_selected(selector, labels):
    for label, condition in selector.items():
        operator, _, values = condition.removesuffix(")").partition("(")
        if (labels.get(label) in values.split(",")) != (operator == "in"):
            return False
    return True


@pytest.mark.engine  # Ray is slow to import
def test_a_node_that_joins_later_is_selected_for_the_kind_that_a_plan_would_give_it():
    from ray._private.accelerators.amd_gpu import amd_product_dict
    from ray.util.accelerators import accelerators

    named = [
        card for name, card in vars(accelerators).items() if name.startswith(("AMD", "INTEL_MAX", "NVIDIA"))
    ]
    for card in [*named, *amd_product_dict.values()]:
        for label in ("", "mi300x", "MI355X", "cuda", "cpu", "unknown"):
            labels = {ACCELERATOR_LABEL: card, HARDWARE_LABEL: label}
            for kind in (MI300X, MI355X, CUDA):
                selected = any(is_selected(selector, labels) for selector in selectors(kind))
                assert selected == (identify({"GPU": 8}, labels) == kind), (labels, kind)
