"""How `lora_modules` is read, and what the review refuses in it."""

import json

import pytest

from foredraft.cluster.config import parse_config
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.checkpoints.review import review
from foredraft.engine.launch.options import target_options
from tests.support.models import CHECKPOINTS

TARGET = str(CHECKPOINTS / "target")


def pair_with(base, **engine_args):
    target = {"engine_args": {"enable_lora": True, **engine_args}}
    return Pair.open(parse_config({"model": TARGET, "speculation": "none", "target": target}), base)


@pytest.mark.parametrize(
    ("engine_args", "message"),
    [
        ({"lora_modules": ["a=x"], "enable_lora": False}, "needs `enable_lora: true`"),
        ({"lora_modules": ["a=x", {"name": "a", "path": "y"}]}, "2 adapters are named 'a'"),
        ({"lora_modules": [f"{TARGET}=x"]}, "has the name of the model itself"),
        ({"lora_modules": "b=x", "served_model_name": ["a", "b"]}, "'b' has the name of the model itself"),
        ({"lora_modules": "a=x,b=y"}, "cannot be 'a=x,b=y'; write a list"),
        ({"lora_modules": ["a=x", "y"]}, "write a list"),
        ({"lora_modules": ["=x"]}, "write a list"),
        ({"lora_modules": {"a": "x"}}, "write a list"),
    ],
)
def test_the_review_refuses(tmp_path, engine_args, message):
    (problem,) = review(pair_with(tmp_path, **engine_args)).problems
    assert problem.startswith("target.engine_args: lora_modules")
    assert message in problem


def test_the_review_warns_of_adapters_that_would_take_turns(tmp_path):
    findings = review(pair_with(tmp_path, lora_modules=["a=x", "b=y"]))
    assert findings.problems == []
    assert "set `max_loras: 2`" in findings.advice[0]
    assert review(pair_with(tmp_path, lora_modules=["a=x", "b=y"], max_loras=1)).advice == []


@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize(
    "entry", ["a=tuned/a", {"name": "a", "path": "tuned/a"}, '{"name": "a", "path": "tuned/a"}']
)
def test_a_relative_folder_is_taken_from_the_base(tmp_path, entry, as_list):
    (tmp_path / "tuned/a").mkdir(parents=True)
    pair = pair_with(tmp_path, lora_modules=[entry] if as_list else entry)
    assert target_options(pair, on_cpu=True)["lora_modules"] == [{"name": "a", "path": f"{tmp_path}/tuned/a"}]


def test_a_hub_name_and_other_keys_reach_vllm_as_they_are(tmp_path):
    entry = {"name": "a", "path": "someone/tuned", "is_3d_lora_weight": True}
    pair = pair_with(tmp_path, lora_modules=[entry, json.dumps(entry | {"name": "b"})])
    assert target_options(pair, on_cpu=False)["lora_modules"] == [entry, entry | {"name": "b"}]
