"""`foredraft check`, on the trained checkpoints and on copies of them with one thing wrong."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from safetensors.numpy import save_file
from typer.testing import CliRunner

import foredraft
from foredraft.cli.main import app
from foredraft.cluster.config import parse_config
from foredraft.cluster.config.speculation import METHOD_NAMES
from foredraft.drafters.checkpoints.drafter_config import stated_layers
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.checkpoints.review import review
from foredraft.drafters.methods import METHODS, longest_proposal
from tests.support import published

CHECKPOINTS = Path(__file__).parents[2] / "checkpoints"
PAIRS = {
    "mtp": ("mtp", None),
    "gemma4_mtp": ("gemma4", "gemma4_assistant"),
    "draft_model": ("target", "target"),
    **{method: ("target", method) for method in ("eagle3", "dflash", "dspark")},
}


class Case:
    def __init__(self, folder, method):
        self.folder = folder
        for copy, name in zip(("target", "drafter"), PAIRS[method], strict=True):
            if name:
                shutil.copytree(CHECKPOINTS / name, folder / copy)
        self.speculation = {"method": method, "model": name and str(folder / "drafter")}
        self.args = {"model": str(folder / "target"), "hardware": "cpu", "speculation": self.speculation}

    def edit(self, which="drafter", **changes):
        path = self.folder / which / "config.json"
        config = json.loads(path.read_text())
        nested = config.get("transformer_layer_config") or config.get("text_config") or config
        for key, value in changes.items():
            (config if key in config else nested)[key] = value
        path.write_text(json.dumps(config))

    def remove(self, part, which="drafter"):
        path = self.folder / which / "model.safetensors"
        data = path.read_bytes()
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        kept = {name: entry for name, entry in header.items() if part not in name and "shape" in entry}
        save_file({name: np.zeros(entry["shape"], np.float16) for name, entry in kept.items()}, path)

    def swap_tokens(self):
        path = self.folder / "drafter/tokenizer.json"
        tokenizer = json.loads(path.read_text())
        ids = tokenizer["model"]["vocab"]
        ids["a"], ids["b"] = ids["b"], ids["a"]
        path.write_text(json.dumps(tokenizer))

    def truncate(self):
        path = self.folder / "drafter/model.safetensors"
        path.write_bytes(path.read_bytes()[:-100])

    def lose_a_shard(self):
        index = {"weight_map": {"lm_head.weight": "model.safetensors", "x": "model-2.safetensors"}}
        (self.folder / "target/model.safetensors.index.json").write_text(json.dumps(index))

    def review(self):
        """The checks of headers alone, which need no vLLM."""
        return review(Pair.open(parse_config(self.args), Path()))

    def check(self, *flags):
        (self.folder / "config.yaml").write_text(yaml.safe_dump(self.args))
        return CliRunner().invoke(app, ["check", str(self.folder / "config.yaml"), *flags])


def test_every_named_method_has_a_module():
    assert set(METHOD_NAMES) == set(METHODS)


@pytest.mark.parametrize("method", PAIRS)
def test_a_matching_pair_passes_with_nothing_skipped(tmp_path, method):
    case = Case(tmp_path, method)
    case.args |= {"target": {"tensor_parallel_size": 2}}
    case.args |= {} if method == "gemma4_mtp" else {"placement": "disaggregated"}
    found = case.review()
    assert (found.problems, found.skipped, found.advice) == ([], {}, [])


@pytest.mark.parametrize(
    ("settings", "layers"),
    [
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 17, 32]}}, [2, 18, 33]),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [2, 18, 33]}}, [2, 18, 33]),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 2, 3]}}, [1, 2, 3]),
        ({"eagle_aux_hidden_state_layer_ids": [1, 17, 32]}, [1, 17, 32]),
    ],
)
def test_the_default_layers_are_known_by_either_way_of_counting(tmp_path, settings, layers):
    arguments = published.pair_arguments(tmp_path, "dense", "eagle3")
    drafter = published.drafter_for(published.QWEN3_8B, "eagle3") | settings
    published.save(drafter, arguments["speculation"]["model"])
    assert stated_layers(Pair.open(parse_config(arguments), Path())) == layers


@pytest.mark.parametrize(
    ("kind", "settings", "longest"),
    [("inkling2", {"block_size": 4}, 3), ("mistral_large_4", {"depth": 5}, 5)],
)
def test_a_dspark_inside_its_target_drafts_its_own_block(tmp_path, kind, settings, longest):
    target = published.save(published.QWEN3_8B | {"model_type": kind, "mtp_config": settings}, tmp_path)
    config = parse_config({"model": target, "speculation": {"method": "dspark"}})
    assert longest_proposal(Pair.open(config, Path())) == longest


def test_a_target_with_eagle_in_its_name_is_no_drafter(tmp_path):
    case = Case(tmp_path, "draft_model")
    case.edit("target", architectures=["Eagle2_5_VLForConditionalGeneration"])
    assert case.review().problems == []


YARN = {"rope_type": "yarn", "factor": 2, "original_max_position_embeddings": 128}
MISMATCHES = [
    (
        "draft_model",
        lambda c: c.edit(vocab_size=300),
        "vocabulary of 300 tokens does not match the target's 256; use",
    ),
    ("draft_model", Case.swap_tokens, "tokenizer differs from the target's in 2 ids"),
    (
        "eagle3",
        lambda c: c.edit(hidden_size=128),
        "hidden size 128 does not match the target's 64; use a drafter",
    ),
    ("gemma4_mtp", lambda c: c.edit(backbone_hidden_size=96), "hidden size 96 does not match"),
    ("gemma4_mtp", lambda c: c.edit("target", model_type="llama"), "reads a Gemma 4 cache"),
    ("eagle3", lambda c: c.edit(eagle_aux_hidden_state_layer_ids=[1, 2, 5]), "layer ids [1, 2, 5] are not"),
    ("dflash", lambda c: c.edit(aux_hidden_state_layer_ids=[1, 2]), "2 layer ids, but fc.weight takes 3"),
    (
        "dflash",
        lambda c: c.speculation.update(num_speculative_tokens=5),
        "a block of 5 was trained to draft; use 4",
    ),
    (
        "dspark",
        lambda c: c.speculation.update(num_speculative_tokens=5),
        "a block of 4 was trained to draft; use 4",
    ),
    ("dflash", lambda c: c.edit(mask_token_id=256), "mask_token_id is 256"),
    (
        "eagle3",
        lambda c: c.edit(max_position_embeddings=256, rope_parameters=YARN),
        "max_model_len to 256, or use",
    ),
    (
        "draft_model",
        lambda c: c.speculation.update(max_model_len=2000),
        "past the drafter's context of 1,024",
    ),
    ("eagle3", lambda c: c.remove("v_proj"), "tensors are missing: layers.0.self_attn.v_proj"),
    ("dflash", lambda c: c.remove("gate_proj"), "tensors are missing: layers.0.mlp.gate_proj"),
    ("mtp", lambda c: c.remove("mtp_layers", "target"), "has no MTP head among its tensors"),
    ("eagle3", lambda c: c.speculation.update(method="mtp", model=None), "has no MTP head; use eagle3"),
    (
        "mtp",
        lambda c: c.args.update(target={"tensor_parallel_size": 4}),
        "tensor_parallel_size 4; set that to 1 or 2",
    ),
    (
        "eagle3",
        lambda c: (c.edit(num_attention_heads=1), c.args.update(target={"tensor_parallel_size": 2})),
        "speculation.model: its 1 heads do not divide",
    ),
    ("eagle3", lambda c: c.remove("d2t"), "tensors are missing: d2t;"),
    ("dflash", lambda c: c.remove("layers.1.mlp.down"), "missing: layers.1.mlp.down_proj;"),
    ("dflash", lambda c: c.remove("fc."), "missing: fc;"),
    ("dspark", lambda c: c.remove("markov_w2"), "missing: markov_head.markov_w2;"),
    ("gemma4_mtp", lambda c: c.remove("post_projection"), "missing: post_projection;"),
    ("draft_model", lambda c: c.remove("layers.3"), "missing: layers.3;"),
    ("mtp", lambda c: c.remove("mtp_layers.0.mlp", "target"), "missing: model.mtp_layers.0.mlp.up_proj"),
    ("eagle3", lambda c: c.remove("lm_head", "target"), "model: tensors are missing: lm_head;"),
    ("eagle3", Case.truncate, "is cut short or damaged; download it again"),
    ("eagle3", Case.lose_a_shard, "model-2.safetensors is missing"),
    ("eagle3", lambda c: (c.folder / "drafter/config.json").write_text("{"), "cannot read config.json"),
    ("dspark", lambda c: c.speculation.update(method="dflash"), "set `method: dspark`"),
    ("dflash", lambda c: c.speculation.update(method="draft_model"), "set `method: dflash`"),
    ("dflash", lambda c: c.speculation.update(model=None), "needs `model`"),
    ("eagle3", lambda c: c.speculation.update(subfolder="eagle3"), "it cannot go with `model`"),
    ("eagle3", lambda c: c.speculation.update(model=None, subfolder="head"), "head' holds no config.json"),
    ("dspark", lambda c: c.speculation.update(model=None), "or `subfolder`, its folder in the target"),
    ("eagle3", lambda c: c.speculation.update(method="eagle"), "set `method: eagle3`"),
    ("eagle3", lambda c: c.speculation.update(method="medusa"), "no longer has it; use suffix"),
    (
        "eagle3",
        lambda c: (c.speculation.update(method="eagle"), c.args.update(placement="disaggregated")),
        "use `placement: colocated`",
    ),
    (
        "eagle3",
        lambda c: c.args.update(model=c.speculation["model"], speculation="suffix"),
        "is a drafter; move it to `speculation.model`, with `method: eagle3`",
    ),
    ("draft_model", lambda c: c.speculation.update(method="ngram"), "takes no `model`"),
    (
        "gemma4_mtp",
        lambda c: (c.speculation.update(method="mtp"), c.args.update(placement="disaggregated")),
        "its assistant reads the target's KV cache",
    ),
    (
        "dspark",
        lambda c: (
            c.edit(enable_confidence_head=False),
            c.speculation.update(enable_adaptive_verification=True),
        ),
        "has no confidence head",
    ),
]


@pytest.mark.parametrize(
    ("method", "spoil", "message"), MISMATCHES, ids=[case[2][:30] for case in MISMATCHES]
)
def test_a_mismatch_fails_with_its_cause_and_its_fix(tmp_path, method, spoil, message):
    spoil(case := Case(tmp_path, method))
    result = case.check()
    assert result.exit_code == 1
    assert message in result.stdout


def test_every_mismatch_is_reported_at_once(tmp_path):
    case = Case(tmp_path, "dflash")
    case.edit(vocab_size=300, target_hidden_size=32, block_size=3)
    case.speculation["num_speculative_tokens"] = 4
    assert case.check().stdout.count("problem ") >= 3


def test_a_short_drafter_that_cuts_no_request_is_only_noted(tmp_path):
    case = Case(tmp_path, "draft_model")
    case.edit(max_position_embeddings=256)
    found = case.review()
    assert found.problems == []
    assert "context of 256 tokens is less than the target's 1,024" in found.advice[0]


@pytest.mark.crashes_a_check
def test_a_check_that_crashes_says_what_happened_and_does_not_pass(tmp_path):
    case = Case(tmp_path, "dflash")
    case.args["model"] = "nobody/never-downloaded"  # so that vLLM is not asked
    case.edit(block_size="five")
    result = case.check("--offline", "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["ok"], report["problems"]) == (1, False, [])
    assert report["crashed"]["block size"].startswith("ValueError: invalid literal for int()")
    assert "(dflash.py, line" in report["crashed"]["block size"]
    assert "block size" not in report["skipped"]


def test_offline_it_checks_what_is_here_and_says_what_it_skipped(tmp_path):
    case = Case(tmp_path, "dflash")
    case.args["model"] = "nobody/never-downloaded"
    report = json.loads(case.check("--offline", "--json").stdout)
    assert report["ok"]
    assert report["skipped"]["hidden size"] == "nobody/never-downloaded is not downloaded"
    case.speculation["num_speculative_tokens"] = 9
    assert "was trained to draft" in case.check("--offline").stdout


@pytest.mark.engine
def test_building_the_application_refuses_a_remote_gemma_assistant():
    speculation = {"model": "google/gemma-4-31B-it-assistant"}
    with pytest.raises(foredraft.DeployError, match="KV cache"):
        foredraft.build({"preset": "gemma-4-31b", "placement": "disaggregated", "speculation": speculation})
