"""`foredraft plan`, on checkpoints of which only the headers exist."""

import json
import struct

import pytest
import yaml
from typer.testing import CliRunner

from foredraft.cli.main import app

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
