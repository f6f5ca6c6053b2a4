"""Every recipe is a Serve config that Foredraft's review and vLLM's own parser accept.

The checkpoints are the stand-ins of `tests/support/recipe_models.py`, so nothing here needs the network.
"""

import json
import os
from unittest.mock import patch

import pytest
import yaml

from foredraft.cli.inputs.configs import read_config
from foredraft.cli.plan import parse_nodes
from foredraft.deployments.startup.planning import make_plan
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.checkpoints.review import review
from foredraft.engine.launch.options import drafter_options, target_options
from foredraft.engine.plugins import cpu_environment
from tests.support import recipe_models
from tests.support.source import ROOT

RECIPES = sorted((ROOT / "deployments/recipes").glob("*.yaml"))
EXAMPLES = [path for path in RECIPES if path.stem.startswith("example")]
PUBLISHED_PAIRS = [path for path in RECIPES if path not in EXAMPLES]
LAUNCHES = ROOT.parent / "shared/data/instinct-launches.jsonl"

each_recipe = pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand-ins")
    recipe_models.save_all(folder)
    return folder


def configs_by_target_and_method():
    configs = [read_config(path) for path in PUBLISHED_PAIRS]
    return {(config.model, config.speculation.method): config for config in configs}


def test_there_is_one_for_each_published_pair_and_two_examples():
    assert len(PUBLISHED_PAIRS) == 21
    assert len(configs_by_target_and_method()) == 21
    assert len(EXAMPLES) == 2


@each_recipe
def test_it_passes_the_review_with_nothing_skipped(recipe, stand_ins):
    findings = review(Pair.open(read_config(recipe), stand_ins, offline=True))
    assert findings.problems == []
    assert findings.skipped == {}  # as checks are for a checkpoint that has no stand-in
    assert findings.advice == []


@each_recipe
def test_it_plans(recipe, stand_ins):
    plan = make_plan(read_config(recipe), parse_nodes("mi300x:8,mi355x:8"), stand_ins)
    assert plan.problems == []
    assert plan.notes == []
    assert list(plan.memory) == [spec.name for spec in plan.specs]


@pytest.mark.engine
@each_recipe
def test_serve_and_vllm_accept_it(recipe, stand_ins):
    pair = Pair.open(read_config(recipe), stand_ins, offline=True)
    drafter_name = pair.config.speculation.model
    drafter_folder = str(stand_ins / drafter_name) if drafter_name else None

    with patch.dict(os.environ, cpu_environment(1)):
        from ray.serve.schema import ServeDeploySchema
        from vllm import envs
        from vllm.reasoning import ReasoningParserManager
        from vllm.tool_parsers import ToolParserManager

        from foredraft.engine.launch.arguments import parse_arguments

        ServeDeploySchema.model_validate(yaml.safe_load(recipe.read_text()))
        target = parse_arguments(target_options(pair, on_cpu=False))
        drafting = parse_arguments(drafter_options(pair, on_cpu=False)) if pair.is_remote else target

        assert drafting.speculative_config.get("model") == drafter_folder
        assert pair.config.target.env.keys() <= envs.environment_variables.keys()
        assert target.reasoning_parser in ("", *ReasoningParserManager.list_registered())
        assert target.tool_call_parser in (None, *ToolParserManager.list_registered())


def comparable(options):
    """The options without those that docs/methods.md lists as different, or that have a key of their own."""
    left_out = {"trust_remote_code", "chat_template", "VLLM_USE_V2_MODEL_RUNNER", "tensor_parallel_size"}
    return {name: value for name, value in options.items() if name not in left_out}


@pytest.mark.skipif(not LAUNCHES.exists(), reason="the published launches are not at hand")
def test_they_differ_from_the_published_launches_only_as_the_docs_say():
    configs = configs_by_target_and_method()
    launches = [json.loads(line) for line in LAUNCHES.read_text().splitlines()]
    speculative_launches = [launch for launch in launches if launch["speculative_config"]]
    assert len(speculative_launches) == len(configs)

    for launch in speculative_launches:
        config = configs[launch["model"], launch["method"].removeprefix("native_")]
        assert comparable(config.target.engine_args) == comparable(launch["engine_args"])
        assert config.target.env == comparable(launch["env"])
        assert config.target.tensor_parallel_size == launch["engine_args"].get("tensor_parallel_size", 1)

        speculation = config.speculation.model_dump()
        differing = {key for key, value in launch["speculative_config"].items() if speculation[key] != value}
        if config.speculation.model == "deepseek-ai/dspark_qwen3_8b_block7":
            differing.discard("num_speculative_tokens")
        assert differing == set()
