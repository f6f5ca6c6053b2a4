"""Planning, and pairing targets with drafters."""

import json
import random
import struct
from collections import Counter

import pytest
import yaml
from typer.testing import CliRunner

from foredraft.cli.main import app
from foredraft.cli.plan import parse_nodes
from foredraft.cluster.config import parse_config
from foredraft.cluster.placement.hardware import MI300X, Node
from foredraft.cluster.placement.pools import deployment_specs
from foredraft.cluster.placement.seating import _Fleet, place
from foredraft.cluster.policies.pairing import assign_drafters

GIB = 1 << 30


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


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """Runs `foredraft plan` on checkpoints of 400 GiB and 2 GiB, of which only the headers exist."""
    monkeypatch.chdir(tmp_path)
    for name, gibibytes, layers in (("big", 400, 80), ("small", 2, 16)):
        (folder := tmp_path / name).mkdir()
        shape = {
            "num_hidden_layers": layers,
            "num_attention_heads": 64,
            "num_key_value_heads": 8,
            "hidden_size": 8192,
            "vocab_size": 131_072,
        }
        (folder / "config.json").write_text(json.dumps(shape))
        header = json.dumps(
            {"__metadata__": {}, "w": {"dtype": "BF16", "shape": [gibibytes, GIB // 2]}}
        ).encode()
        (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header)

    def run(args, *options, encoding="utf-8"):
        config = {"applications": [{"name": "llm", "import_path": "foredraft:build", "args": args}]}
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(config), encoding)
        return CliRunner().invoke(app, ["plan", "config.yaml", *options])

    return run


def test_plan_divides_each_gpus_memory(plan):
    result = plan(fleet_args(1, 4), "--nodes", "MI300X:1", "--json", encoding="utf-16")
    target, drafter = (each["memory_per_gpu"] for each in json.loads(result.stdout)["deployments"])
    assert (result.exit_code, target["weight_bytes"], drafter["weight_bytes"]) == (0, 100 * GIB, 2 * GIB)
    logits, token_counts = 2 * 1024 * 131_072 * 2, 1024 * 131_072 * 4
    activations = (16_384 + 1024) * (3 * 4 + 6) * 8192 * 2
    assert (target["kv_bytes"] / GIB, drafter["kv_bytes"] / GIB) == pytest.approx(
        (172.8 - 100 - 3, 86.4 - 2 - 3 - (logits + token_counts + activations) / GIB)
    )
    assert target["kv_tokens"] == target["kv_bytes"] // (80 * 2 * 128 * 2 * 2)


def test_plan_draws_what_goes_where(plan):
    rows = [
        line.split() for line in plan(fleet_args(3, 4), "--nodes", "mi300x:2,mi355x:1").stdout.splitlines()
    ]
    assert [row[2:] for row in rows[1:4]] == [
        ["T0"] * 4 + ["T1"] * 4,
        ["D0", *["T2"] * 4, *"..."],
        [*"........"],
    ]
    assert ["Target", "mi300x", "4", "3", "100.0", "GiB", "69.8", "GiB"] in [row[:8] for row in rows]


@pytest.mark.parametrize(
    ("args", "nodes", "reason"),
    [
        (fleet_args(1, 4), "mi355x:2", "there is no mi300x node"),
        (fleet_args(1, 16), "mi300x:4", "a replica cannot span nodes"),
        (fleet_args(2, 8), "mi300x:2", "only 1 fit on the 16 mi300x GPUs, of which the drafters take 1"),
        (fleet_args(1, 2), "mi300x:1", "200.0 GiB of weights a GPU leave no room"),
        (fleet_args(1, 4, gpus=0.02), "mi300x:1", "raise drafter.gpus"),
        (
            fleet_args(1, 4, target={"tensor_parallel_size": 4, "engine_args": {"max_model_len": "1M"}}),
            "mi300x",
            "less than one request",
        ),
        (fleet_args(1, 6), "mi300x:1", "64 heads do not divide by tensor_parallel_size 6"),
        (fleet_args(1, 4), "mi300:1", "did you mean 'mi300x'"),
        (fleet_args(1, 4), "mi300x:many", "expected KIND:COUNT"),
        (fleet_args(1, 4, speculation="ngram"), "mi300x:1", "use `placement: colocated`"),
    ],
)
def test_plan_fails_with_the_reason(plan, args, nodes, reason):
    result = plan(args, "--nodes", nodes)
    assert result.exit_code == 1
    assert reason in result.stderr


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
