"""Every recipe is a Serve config that Foredraft's checks and vLLM's own parser accept."""

import json
import os
from pathlib import Path
from unittest.mock import patch

import pytest
import yaml

from foredraft.cli.inputs.configs import read_config
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.checkpoints.review import review
from foredraft.engine.launch.options import drafter_options, target_options
from foredraft.engine.plugins import cpu_environment

ROOT = Path(__file__).parents[3]
RECIPES = sorted((ROOT / "deployments/recipes").glob("*.yaml"))
LAUNCHES = ROOT.parent / "shared/data/instinct-launches.jsonl"
each_recipe = pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)


def test_there_is_one_for_each_published_pair_and_two_examples():
    configs = [read_config(path) for path in RECIPES if not path.stem.startswith("example")]
    assert (len({(c.model, c.speculation.method) for c in configs}), len(RECIPES)) == (21, 23)


@each_recipe
def test_it_passes_the_offline_review(recipe):
    assert review(Pair.open(read_config(recipe), Path(), offline=True)).problems == []


@pytest.mark.engine
@each_recipe
def test_serve_and_vllm_accept_it(recipe):
    with patch.dict(os.environ, cpu_environment(1)):
        from ray.serve.schema import ServeDeploySchema
        from vllm import envs
        from vllm.reasoning import ReasoningParserManager
        from vllm.tool_parsers import ToolParserManager

        from foredraft.engine.launch.arguments import parse_arguments

        ServeDeploySchema.model_validate(yaml.safe_load(recipe.read_text()))
        pair = Pair.open(read_config(recipe), Path(), offline=True)
        arguments = parse_arguments(target_options(pair, on_cpu=False))
        drafting = parse_arguments(drafter_options(pair, on_cpu=False)) if pair.is_remote else arguments
        assert drafting.speculative_config.get("model") == pair.config.speculation.model
        assert pair.config.target.env.keys() <= envs.environment_variables.keys()
        assert arguments.reasoning_parser in ("", *ReasoningParserManager.list_registered())
        assert arguments.tool_call_parser in (None, *ToolParserManager.list_registered())


@pytest.mark.skipif(not LAUNCHES.exists(), reason="the published launches are not at hand")
def test_they_differ_from_the_published_launches_only_as_the_docs_say():
    configs = {
        (c.model, c.speculation.method): c for c in map(read_config, RECIPES) if c.placement == "colocated"
    }
    dropped = {"trust_remote_code", "chat_template", "tensor_parallel_size", "VLLM_USE_V2_MODEL_RUNNER"}

    def kept(options):
        return {key: value for key, value in options.items() if key not in dropped}

    for launch in map(json.loads, LAUNCHES.read_text().splitlines()):
        if published := launch["speculative_config"]:
            config = configs[launch["model"], launch["method"].removeprefix("native_")]
            assert (kept(config.target.engine_args), config.target.env) == (
                kept(launch["engine_args"]),
                kept(launch["env"]),
            )
            assert config.target.tensor_parallel_size == launch["engine_args"].get("tensor_parallel_size", 1)
            ours = config.speculation.model_dump()
            differing = {key for key in published if published[key] != ours[key]}
            assert differing <= ({"num_speculative_tokens"} if "block7" in (ours["model"] or "") else set())
