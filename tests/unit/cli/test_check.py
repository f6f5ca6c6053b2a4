"""`foredraft check`, on copies of the trained checkpoints with one thing wrong."""

import json

import pytest
import yaml
from typer.testing import CliRunner

from foredraft.cli.main import app
from tests.support import published
from tests.support.pair_copy import PairCopy

NOT_DOWNLOADED = "nobody/never-downloaded"
YARN = {"rope_type": "yarn", "factor": 2, "original_max_position_embeddings": 128}

# Each has the method whose pair is copied, what is put wrong, and a part of the message that must result.
MISMATCHES = {
    # The drafter was made for another target.
    "vocabulary": (
        "draft_model",
        lambda pair: pair.edit_config(vocab_size=300),
        "vocabulary of 300 tokens does not match the target's 256; use",
    ),
    "tokenizer": (
        "draft_model",
        lambda pair: pair.swap_two_tokens(),
        "tokenizer differs from the target's in 2 ids",
    ),
    "hidden size": (
        "eagle3",
        lambda pair: pair.edit_config(hidden_size=128),
        "hidden size 128 does not match the target's 64; use a drafter",
    ),
    "an assistant's hidden size": (
        "gemma4_mtp",
        lambda pair: pair.edit_config(backbone_hidden_size=96),
        "hidden size 96 does not match",
    ),
    "an assistant without Gemma": (
        "gemma4_mtp",
        lambda pair: pair.edit_config("target", model_type="llama"),
        "reads a Gemma 4 cache",
    ),
    "a layer past the last": (
        "eagle3",
        lambda pair: pair.edit_config(eagle_aux_hidden_state_layer_ids=[1, 2, 5]),
        "layer ids [1, 2, 5] are not",
    ),
    "too few layer ids": (
        "dflash",
        lambda pair: pair.edit_config(aux_hidden_state_layer_ids=[1, 2]),
        "2 layer ids, but fc.weight takes 3",
    ),
    "mask token": ("dflash", lambda pair: pair.edit_config(mask_token_id=256), "mask_token_id is 256"),
    "a short context": (
        "eagle3",
        lambda pair: pair.edit_config(max_position_embeddings=256, rope_parameters=YARN),
        "max_model_len to 256, or use",
    ),
    # The configuration asks for more than the checkpoints can do.
    "past DFlash's block": (
        "dflash",
        lambda pair: pair.set_speculation(num_speculative_tokens=5),
        "a block of 5 was trained to draft; use 4",
    ),
    "past DSpark's block": (
        "dspark",
        lambda pair: pair.set_speculation(num_speculative_tokens=5),
        "a block of 4 was trained to draft; use 4",
    ),
    "past the drafter's context": (
        "draft_model",
        lambda pair: pair.set_speculation(max_model_len=2000),
        "past the drafter's context of 1,024",
    ),
    "the target's heads": (
        "mtp",
        lambda pair: pair.set_args(target={"tensor_parallel_size": 4}),
        "tensor_parallel_size 4; set that to 1 or 2",
    ),
    "the drafter's heads": (
        "eagle3",
        lambda pair: pair.edit_config(num_attention_heads=1).set_args(target={"tensor_parallel_size": 2}),
        "speculation.model: its 1 heads do not divide",
    ),
    "no confidence head": (
        "dspark",
        lambda pair: pair.edit_config(enable_confidence_head=False).set_speculation(
            enable_adaptive_verification=True
        ),
        "has no confidence head",
    ),
    "no MTP head": (
        "eagle3",
        lambda pair: pair.set_speculation(method="mtp", model=None),
        "has no MTP head; use eagle3",
    ),
    # A checkpoint is incomplete or damaged.
    "no v_proj": (
        "eagle3",
        lambda pair: pair.remove_tensors("v_proj"),
        "tensors are missing: layers.0.self_attn.v_proj",
    ),
    "no gate_proj": (
        "dflash",
        lambda pair: pair.remove_tensors("gate_proj"),
        "tensors are missing: layers.0.mlp.gate_proj",
    ),
    "no d2t": ("eagle3", lambda pair: pair.remove_tensors("d2t"), "tensors are missing: d2t;"),
    "part of a later layer": (
        "dflash",
        lambda pair: pair.remove_tensors("layers.1.mlp.down"),
        "missing: layers.1.mlp.down_proj;",
    ),
    "no fc": ("dflash", lambda pair: pair.remove_tensors("fc."), "missing: fc;"),
    "half a Markov head": (
        "dspark",
        lambda pair: pair.remove_tensors("markov_w2"),
        "missing: markov_head.markov_w2;",
    ),
    "no post_projection": (
        "gemma4_mtp",
        lambda pair: pair.remove_tensors("post_projection"),
        "missing: post_projection;",
    ),
    "a whole layer": ("draft_model", lambda pair: pair.remove_tensors("layers.3"), "missing: layers.3;"),
    "a stripped MTP head": (
        "mtp",
        lambda pair: pair.remove_tensors("mtp_layers", "target"),
        "has no MTP head among its tensors",
    ),
    "part of an MTP head": (
        "mtp",
        lambda pair: pair.remove_tensors("mtp_layers.0.mlp", "target"),
        "missing: model.mtp_layers.0.mlp.up_proj",
    ),
    "the target's lm_head": (
        "eagle3",
        lambda pair: pair.remove_tensors("lm_head", "target"),
        "model: tensors are missing: lm_head;",
    ),
    "weights cut short": (
        "eagle3",
        lambda pair: pair.cut_weights_short(),
        "is cut short or damaged; download it again",
    ),
    "a lost shard": ("eagle3", lambda pair: pair.lose_a_shard(), "model-2.safetensors is missing"),
    "a damaged config.json": ("eagle3", lambda pair: pair.damage_config(), "cannot read config.json"),
    # The method does not go with the checkpoint or the placement.
    "DSpark as dflash": (
        "dspark",
        lambda pair: pair.set_speculation(method="dflash"),
        "set `method: dspark`",
    ),
    "DFlash as draft_model": (
        "dflash",
        lambda pair: pair.set_speculation(method="draft_model"),
        "set `method: dflash`",
    ),
    "EAGLE-3 as eagle": ("eagle3", lambda pair: pair.set_speculation(method="eagle"), "set `method: eagle3`"),
    "medusa": ("eagle3", lambda pair: pair.set_speculation(method="medusa"), "no longer has it; use suffix"),
    "ngram with a model": (
        "draft_model",
        lambda pair: pair.set_speculation(method="ngram"),
        "takes no `model`",
    ),
    "dflash without a model": ("dflash", lambda pair: pair.set_speculation(model=None), "needs `model`"),
    "dspark without a model": (
        "dspark",
        lambda pair: pair.set_speculation(model=None),
        "or `subfolder`, its folder in the target",
    ),
    "a model and a subfolder": (
        "eagle3",
        lambda pair: pair.set_speculation(subfolder="eagle3"),
        "it cannot go with `model`",
    ),
    "an absent subfolder": (
        "eagle3",
        lambda pair: pair.set_speculation(model=None, subfolder="head"),
        "head' holds no config.json",
    ),
    "a drafter as the target": (
        "eagle3",
        lambda pair: pair.serve_drafter_as_target(),
        "is a drafter; move it to `speculation.model`, with `method: eagle3`",
    ),
    "a remote eagle": (
        "eagle3",
        lambda pair: pair.set_speculation(method="eagle").set_args(placement="disaggregated"),
        "use `placement: colocated`",
    ),
    "a remote assistant": (
        "gemma4_mtp",
        lambda pair: pair.set_speculation(method="mtp").set_args(placement="disaggregated"),
        "its assistant reads the target's KV cache",
    ),
}


def check(pair, *flags):
    config_file = pair.folder / "config.yaml"
    config_file.write_text(yaml.safe_dump(pair.args))
    return CliRunner().invoke(app, ["check", str(config_file), *flags])


@pytest.mark.parametrize(("method", "spoil", "message"), MISMATCHES.values(), ids=MISMATCHES)
def test_a_mismatch_fails_with_its_cause_and_its_fix(tmp_path, method, spoil, message):
    pair = PairCopy(tmp_path, method)
    spoil(pair)
    result = check(pair)
    assert result.exit_code == 1
    assert message in result.stdout


def test_every_mismatch_is_reported_at_once(tmp_path):
    pair = PairCopy(tmp_path, "dflash")
    pair.edit_config(vocab_size=300, target_hidden_size=32, block_size=3)
    pair.set_speculation(num_speculative_tokens=4)
    assert check(pair).stdout.count("problem ") >= 3


@pytest.mark.crashes_a_check
def test_a_check_that_crashes_says_what_happened_and_does_not_pass(tmp_path):
    pair = PairCopy(tmp_path, "dflash")
    pair.set_args(model=NOT_DOWNLOADED)  # so that vLLM is not asked
    pair.edit_config(block_size="five")

    result = check(pair, "--offline", "--json")

    report = json.loads(result.stdout)
    assert result.exit_code == 1
    assert report["ok"] is False
    assert report["problems"] == []
    assert report["crashed"]["block size"].startswith("ValueError: invalid literal for int()")
    assert "(dflash.py, line" in report["crashed"]["block size"]
    assert "block size" not in report["skipped"]


def test_a_setting_of_vllm_that_cannot_take_effect_is_noted_in_the_text_and_the_json(tmp_path):
    pair = PairCopy(tmp_path, "dflash").set_args(model=NOT_DOWNLOADED, target={"env": {"VLLM_API_KEY": "a"}})
    assert "note     target.env.VLLM_API_KEY: " in check(pair, "--offline").stdout
    report = json.loads(check(pair, "--offline", "--json").stdout)
    assert report["ok"]
    assert "FOREDRAFT_API_KEY" in report["advice"][0]


@pytest.mark.parametrize(("own_key", "is_noted"), [("", True), ("a", False)])
def test_a_key_for_vllm_in_the_shell_is_noted_if_the_api_has_none(tmp_path, monkeypatch, own_key, is_noted):
    monkeypatch.setenv("VLLM_API_KEY", "a")
    monkeypatch.setenv("FOREDRAFT_API_KEY", own_key)
    pair = PairCopy(tmp_path, "dflash").set_args(model=NOT_DOWNLOADED)
    assert ("VLLM_API_KEY: it guards nothing" in check(pair, "--offline").stdout) == is_noted


def test_offline_it_says_what_it_skipped(tmp_path):
    pair = PairCopy(tmp_path, "dflash").set_args(model=NOT_DOWNLOADED)
    report = json.loads(check(pair, "--offline", "--json").stdout)
    assert report["ok"]
    assert report["skipped"]["hidden size"] == "nobody/never-downloaded is not downloaded"


def test_offline_it_still_checks_what_is_here(tmp_path):
    pair = PairCopy(tmp_path, "dflash").set_args(model=NOT_DOWNLOADED)
    pair.set_speculation(num_speculative_tokens=9)
    assert "was trained to draft" in check(pair, "--offline").stdout


@pytest.mark.engine
def test_the_json_lists_each_engine_even_without_weights(tmp_path):
    arguments = published.pair_arguments(tmp_path, "dense", "dflash")
    arguments |= {"hardware": ["mi355x", "cuda"], "placement": "disaggregated"}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(arguments))

    result = CliRunner().invoke(app, ["check", str(tmp_path / "config.yaml"), "--json"])

    report = json.loads(result.stdout)
    assert result.exit_code == 1
    assert len(report["problems"]) == 2
    assert all("holds no weights" in problem for problem in report["problems"])
    assert [(engine["deployment"], engine["hardware"]) for engine in report["engines"]] == [
        ("Target-mi355x", "mi355x"),
        ("Target-cuda", "cuda"),
        ("Drafter", "mi355x"),
    ]
    assert all(0 < engine["full_graphs"] <= 200 for engine in report["engines"])
    target = report["engines"][0]
    assert (target["lookup"], target["lengths"], target["lengths_reason"]) == (True, "per request", None)
    assert target["longest_proposal"] == 23
