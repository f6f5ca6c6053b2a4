"""Which node each replica goes to."""

import random
from collections import Counter

from foredraft.cluster.config import parse_config
from foredraft.cluster.placement.free_gpus import FreeGpus
from foredraft.cluster.placement.hardware import MI300X, MI355X, Node
from foredraft.cluster.placement.pools import deployment_specs
from foredraft.cluster.placement.seating import place


def node(name, gpus=8, hardware=MI300X):
    return Node(id=name, name=name, hardware=hardware, gpus=gpus, cpus=64)


def fleet_args(*, targets, ranks, drafters=1, drafter_gpus=0.5):
    return {
        "model": "big",
        "hardware": "mi300x",
        "placement": "disaggregated",
        "speculation": {"model": "small"},
        "target": {"tensor_parallel_size": ranks, "min_replicas": targets},
        "drafter": {"min_replicas": drafters, "gpus": drafter_gpus},
    }


def count_replicas(plan):
    """Return the number of replicas by deployment and node."""
    return Counter((seat.deployment, seat.node.name) for seat in plan.seats)


def placed(args, nodes):
    """Return the replicas by deployment and node, in a plan that must fit."""
    plan = place(deployment_specs(parse_config(args), nodes), nodes)
    assert plan.problems == []
    return count_replicas(plan)


def test_drafters_pack_onto_one_node_and_leave_the_targets_their_groups():
    replicas = placed(fleet_args(targets=3, ranks=4, drafters=7), [node("a"), node("b")])
    assert replicas == {("Target", "a"): 2, ("Target", "b"): 1, ("Drafter", "b"): 7}


def test_drafters_take_gpus_that_no_target_could_use():
    args = fleet_args(targets=3, ranks=4, drafters=2, drafter_gpus=1)
    replicas = placed(args, [node("small", gpus=6), node("large", gpus=8)])
    assert replicas["Drafter", "small"] == 2


def test_targets_that_all_fit_beside_the_drafter_go_there():
    replicas = placed(fleet_args(targets=2, ranks=2), [node("a"), node("b"), node("c")])
    assert replicas == {("Target", "c"): 2, ("Drafter", "c"): 1}


def test_each_kind_gets_a_pool_and_drafters_may_run_on_another_than_the_first():
    args = fleet_args(targets=1, ranks=8)
    args["hardware"] = ["mi355x", "mi300x"]
    args["drafter"] = {"hardware": "mi300x"}
    replicas = placed(args, [node("a"), node("b"), node("c", hardware=MI355X)])
    assert replicas == {("Target-mi355x", "c"): 1, ("Target-mi300x", "a"): 1, ("Drafter", "b"): 1}


def start_in_random_order(specs, plan, nodes, rng):
    """Return where the replicas land if each takes the first node with room, as they do in Ray."""
    replicas = []
    for spec in specs:
        replicas += [spec] * spec.pool.min_replicas
    rng.shuffle(replicas)
    free = FreeGpus(nodes)
    landed = Counter()
    for spec in replicas:
        allocation = free.take(plan.order[spec.name], spec.gpus)
        landed[spec.name, allocation.node.name] += 1
    return landed


def test_a_plan_that_fits_comes_out_the_same_in_whatever_order_ray_starts_the_replicas():
    rng = random.Random(0)
    plans_that_fit = 0
    for _ in range(600):
        nodes = [node(str(index), gpus=rng.choice([2, 4, 6, 8, 8])) for index in range(rng.randint(1, 4))]
        args = fleet_args(
            targets=rng.randint(1, 5),
            ranks=rng.choice([1, 2, 3, 4, 8]),
            drafters=rng.randint(1, 10),
            drafter_gpus=rng.choice([0.25, 0.4, 0.5, 1]),
        )
        specs = deployment_specs(parse_config(args), nodes)
        plan = place(specs, nodes)
        if plan.problems:
            continue
        assert start_in_random_order(specs, plan, nodes, rng) == count_replicas(plan)
        plans_that_fit += 1
    assert plans_that_fit > 100
