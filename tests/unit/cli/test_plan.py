"""`foredraft plan`, on checkpoints of which only the headers exist."""

import json

import pytest
import yaml
from typer.testing import CliRunner

from foredraft.cli.main import app
from foredraft.cli.plan import parse_nodes
from tests.support import published

GIB = 1 << 30
HIDDEN_SIZE = 8192
VOCABULARY = 131_072


def fleet_args(targets, ranks, drafters=1, gpus=0.5, **more):
    return {
        "model": "big",
        "hardware": "mi300x",
        "placement": "disaggregated",
        "speculation": {"model": "small"},
        "target": {"tensor_parallel_size": ranks, "min_replicas": targets},
        "drafter": {"min_replicas": drafters, "gpus": gpus},
    } | more


def write_checkpoint(folder, gibibytes, layers):
    """Write a config, and a sparse weights file of this size."""
    shape = {
        "num_hidden_layers": layers,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "hidden_size": HIDDEN_SIZE,
        "vocab_size": VOCABULARY,
    }
    published.save(shape, folder, weight_bytes=gibibytes * GIB)


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """A function that runs `foredraft plan` in a folder with a target of 400 GiB and a drafter of 2 GiB."""
    monkeypatch.chdir(tmp_path)
    write_checkpoint(tmp_path / "big", gibibytes=400, layers=80)
    write_checkpoint(tmp_path / "small", gibibytes=2, layers=16)

    def run(args, *options, encoding="utf-8"):
        config = {"applications": [{"name": "llm", "import_path": "foredraft:build", "args": args}]}
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(config), encoding)
        return CliRunner().invoke(app, ["plan", "config.yaml", *options])

    return run


def test_described_nodes_are_numbered_within_their_kind():
    nodes = parse_nodes("MI300X:2, cpu, mi300x")
    assert [(node.name, node.gpus) for node in nodes] == [
        ("mi300x-0", 8),
        ("mi300x-1", 8),
        ("cpu-0", 0),
        ("mi300x-2", 8),
    ]


def test_plan_divides_each_gpus_memory(plan):
    result = plan(fleet_args(1, 4), "--nodes", "MI300X:1", "--json", encoding="utf-16")
    assert result.exit_code == 0
    target, drafter = [each["memory_per_gpu"] for each in json.loads(result.stdout)["deployments"]]
    assert target["weight_bytes"] == 100 * GIB
    assert drafter["weight_bytes"] == 2 * GIB

    usable_gib = 0.9 * 192
    overhead_gib = 3
    lookup_gib = 1024 * 2048 * 4 / GIB  # requests, the context of a model that states none, a token's id
    assert target["kv_bytes"] / GIB == pytest.approx(usable_gib - 100 - overhead_gib - lookup_gib)
    token_bytes = 80 * 2 * 128 * 2 * 2  # layers, KV heads of a rank, head size, key and value, bfloat16
    assert target["kv_tokens"] == target["kv_bytes"] // (16 * token_bytes) * 16  # in whole blocks
    assert list(target) == ["weight_bytes", "kv_bytes", "kv_tokens"]

    logits = 2 * 1024 * VOCABULARY * 2
    token_counts = 1024 * VOCABULARY * 4
    activations = (16_384 + 1024) * (3 * 4 + 6) * HIDDEN_SIZE * 2
    reserve_gib = (logits + token_counts + activations) / GIB
    assert drafter["kv_bytes"] / GIB == pytest.approx(usable_gib / 2 - 2 - overhead_gib - reserve_gib)


def test_plan_draws_what_goes_where(plan):
    result = plan(fleet_args(3, 4), "--nodes", "mi300x:2,mi355x:1")
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert lines[1:4] == [
        "mi300x-0 mi300x T0 T0 T0 T0 T1 T1 T1 T1",
        "mi300x-1 mi300x D0 T2 T2 T2 T2 . . .",
        "mi355x-0 mi355x . . . . . . . .",
    ]
    assert any(line.startswith("Target mi300x 4 3 100.0 GiB 69.8 GiB") for line in lines)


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
