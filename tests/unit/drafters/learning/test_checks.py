"""The blank drafter, and the checks of a pair that is to learn."""

import json
from pathlib import Path

import pytest

from foredraft.cluster.config import parse_config
from foredraft.drafters import training_packages
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.checkpoints.review import review
from foredraft.drafters.learning.settings import training_config
from tests.support.models import TRAINED
from tests.support.recipe_models import TARGETS

EAGLE3 = TRAINED["eagle3"]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def pair_of(model=EAGLE3.target, **changes):
    args = {"model": str(model), "speculation": "eagle3", "learning.directory": "d"}
    return Pair.open(parse_config(args | changes), Path())


def target_with(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_a_config_that_starts_from_nothing_passes_its_checks():
    findings = review(pair_of())
    assert (findings.problems, findings.skipped) == ([], {})
    assert {"drafter tensors", "layer ids", "trainable drafter", "frozen tensors"} <= set(findings.passed)


@pytest.mark.parametrize("name", TARGETS)
def test_every_recipes_target_gets_a_blank_that_takes_no_room_and_is_the_same_each_time(tmp_path, name):
    pair = pair_of(target_with(tmp_path, TARGETS[name]))
    blank = pair.drafter
    width = pair.target.number("hidden_size")
    assert blank.tensors["fc.weight"].shape == (width, 3 * width)
    assert width % blank.number("num_attention_heads") == 0
    assert blank.file("model.safetensors").stat().st_blocks < 1000
    assert pair_of(tmp_path).drafter.name == blank.name


def test_a_target_that_gives_no_shape_is_refused(tmp_path):
    (problem,) = review(pair_of(target_with(tmp_path, {"architectures": ["Odd"]}))).problems
    assert "no drafter can be made from nothing" in problem


def test_missing_packages_and_too_small_a_buffer_are_named(tmp_path, monkeypatch):
    (advice,) = review(pair_of(**{"learning.buffer_megabytes": 5})).advice
    assert "raise it to 17" in advice  # 16 requests of 2,048 tokens, with 4 hidden states of 64 values each
    monkeypatch.setattr(training_packages, "FOLDER", tmp_path)
    monkeypatch.setattr("sys.path", [])
    (problem,) = review(pair_of()).problems
    assert "run `make install`" in problem


def test_training_follows_the_rotary_overrides_that_vllm_gives_the_drafter():
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
    pair = pair_of(**{"target.engine_args.hf_overrides.rope_parameters": yarn})
    assert training_config(pair)["transformer_layer_config"]["rope_parameters"] == yarn
