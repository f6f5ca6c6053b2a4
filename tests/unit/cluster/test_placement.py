"""Planning, and pairing targets with drafters."""

import random
from collections import Counter

from foredraft.cli.plan import parse_nodes
from foredraft.cluster.config import parse_config
from foredraft.cluster.placement.hardware import MI300X, Node
from foredraft.cluster.placement.pools import deployment_specs
from foredraft.cluster.placement.seating import _Fleet, place
from foredraft.cluster.policies.pairing import assign_drafters


def fleet_args(targets, ranks, drafters=1, gpus=0.5, **more):
    return {
        "model": "big",
        "hardware": "mi300x",
        "placement": "disaggregated",
        "speculation": {"model": "small"},
        "target": {"tensor_parallel_size": ranks, "min_replicas": targets},
        "drafter": {"min_replicas": drafters, "gpus": gpus},
    } | more


def seats(args, nodes):
    plan = place(deployment_specs(parse_config(args), nodes), nodes)
    return Counter((seat.deployment, seat.node.name) for seat in plan.seats), plan.problems


def test_drafters_pack_onto_one_node_and_leave_the_targets_their_groups():
    where, problems = seats(fleet_args(3, 4, drafters=7), parse_nodes("mi300x:2"))
    assert (where, problems) == (
        {("Target", "mi300x-0"): 2, ("Target", "mi300x-1"): 1, ("Drafter", "mi300x-1"): 7},
        [],
    )


def test_drafters_take_gpus_that_no_group_could_use():
    nodes = [Node(name, name, MI300X, gpus, 64) for name, gpus in (("a", 6), ("b", 8))]
    where, problems = seats(fleet_args(3, 4, drafters=2, gpus=1), nodes)
    assert (where["Drafter", "a"], problems) == (2, [])


def test_targets_that_all_fit_beside_the_drafter_go_there():
    where, _ = seats(fleet_args(2, 2), parse_nodes("mi300x:3"))
    assert len({node for _, node in where}) == 1


def test_each_kind_gets_a_pool_and_drafters_may_sit_on_another():
    args = fleet_args(1, 8, hardware=["mi355x", "mi300x"]) | {"drafter": {"hardware": "mi300x"}}
    where, problems = seats(args, parse_nodes("mi300x:2,mi355x:1"))
    assert (set(where), problems) == (
        {("Target-mi355x", "mi355x-0"), ("Target-mi300x", "mi300x-0"), ("Drafter", "mi300x-1")},
        [],
    )


def test_a_plan_that_fits_comes_out_the_same_in_whatever_order_ray_starts_the_replicas():
    rng, fitted = random.Random(0), 0
    for _ in range(600):
        nodes = [
            Node(str(i), str(i), MI300X, rng.choice([2, 4, 6, 8, 8]), 64) for i in range(rng.randint(1, 4))
        ]
        args = fleet_args(
            rng.randint(1, 5),
            rng.choice([1, 2, 3, 4, 8]),
            rng.randint(1, 10),
            rng.choice([0.25, 0.4, 0.5, 1]),
        )
        wanted = deployment_specs(parse_config(args), nodes)
        if (plan := place(wanted, nodes)).problems:
            continue
        replicas, fleet = (
            [demand for demand in wanted for _ in range(demand.pool.min_replicas)],
            _Fleet(nodes),
        )
        rng.shuffle(replicas)
        landed = Counter((d.name, fleet.take(plan.order[d.name], d.gpus)[0]) for d in replicas)
        assert landed == Counter((seat.deployment, seat.node) for seat in plan.seats)
        fitted += 1
    assert fitted > 100


def test_a_target_prefers_a_drafter_on_its_own_node():
    assert assign_drafters({"t1": "a", "t2": "b"}, {"d1": "b", "d2": "a"}, {"t1": "d1", "t2": "d2"}) == {
        "t1": "d2",
        "t2": "d1",
    }


def test_a_new_drafter_takes_its_share_and_no_other_target_moves():
    targets = {f"t{i}": "a" for i in range(7)}
    before = assign_drafters(targets, {"d1": "b", "d2": "b"}, {})
    after = assign_drafters(targets, {"d0": "b", "d1": "b", "d2": "b"}, before)
    assert sorted(Counter(after.values()).values()) == [2, 2, 3]
    assert [after[target] for target in targets if after[target] != before[target]] == ["d0", "d0"]


def test_pairing_is_even_and_settles_at_once():
    rng = random.Random(0)
    for _ in range(300):
        targets, drafters = (
            {f"{kind}{i}": rng.choice("abc") for i in range(rng.randint(1, 9))} for kind in "td"
        )
        chosen = assign_drafters(targets, drafters, {target: f"d{rng.randrange(12)}" for target in targets})
        loads = [list(chosen.values()).count(drafter) for drafter in drafters]
        assert (chosen.keys(), max(loads) - min(loads) <= 1) == (targets.keys(), True)
        assert assign_drafters(targets, drafters, chosen) == chosen
