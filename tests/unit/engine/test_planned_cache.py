"""`foredraft plan` agrees with what vLLM's own models and functions make of the same target on an MI300X."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from foredraft.cli.plan import parse_nodes
from foredraft.cluster.config import parse_config
from foredraft.deployments.startup.planning import make_plan
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.checkpoints.shares import stage_weights
from foredraft.engine.launch.target_memory import target_sharding
from foredraft.engine.plugins import PLATFORM_VARIABLE, cpu_environment
from tests.support import published
from tests.support.cache_cases import CASES
from tests.support.source import ROOT

pytestmark = pytest.mark.engine

REQUEST_TOKENS = 20_000


def request_tokens(name):
    context = CASES[name].engine_args.get("max_model_len", 0)
    return context if context > 0 else REQUEST_TOKENS


@pytest.fixture(scope="module")
def configs(tmp_path_factory):
    return {
        name: parse_config(case.arguments(tmp_path_factory.mktemp("case"))) for name, case in CASES.items()
    }


@pytest.fixture(scope="module")
def in_vllm(configs, tmp_path_factory):
    """A function that returns vLLM's figures for a case. One process works them all out."""
    environment = os.environ | cpu_environment(1)
    environment |= {PLATFORM_VARIABLE: "mi300x", "HF_HUB_OFFLINE": "1", "VLLM_LOGGING_LEVEL": "ERROR"}
    environment["VLLM_CACHE_ROOT"] = str(tmp_path_factory.mktemp("vllm"))
    questions = [(Pair.open(config, Path()), request_tokens(name)) for name, config in configs.items()]
    printed = subprocess.check_output(
        [sys.executable, "-m", "tests.support.vllm_cache"],
        input=pickle.dumps(questions),
        env=environment,
        cwd=ROOT,
        timeout=600,
    )
    answers = dict(zip(configs, json.loads(printed.splitlines()[-1]), strict=True))

    def figures(name):
        assert "error" not in answers[name], answers[name]["error"]
        return answers[name]

    return figures


def planned(config):
    plan = make_plan(config, parse_nodes("mi300x"), Path())
    assert plan.problems == []
    assert not [note for note in plan.notes if "no account" in note]
    return plan.memory["Target"]


@pytest.mark.parametrize("name", CASES)
def test_kv_tokens_are_the_size_that_vllm_logs(name, configs, in_vllm):
    assert planned(configs[name]).kv_tokens == in_vllm(name)["kv_tokens"]


@pytest.mark.parametrize("name", CASES)
def test_vllms_cache_manager_holds_the_requests_that_fit_and_few_more(name, configs, in_vllm):
    held = in_vllm(name)["requests"] * CASES[name].engine_args.get("data_parallel_size", 1)
    fit = planned(configs[name]).requests_that_fit(request_tokens(name))
    assert 0.85 * held - 2 <= fit <= held  # the plan leaves room for a prompt, and for each next state


@pytest.mark.parametrize(
    "name",
    [
        "dense",
        "float32",
        "fewer heads than ranks",
        "latent",
        "qwen3-next",
        "three stages",
        "stages that the operator cuts",
        "stages of windowed layers",
        "data parallel",
        "data parallel experts",
    ],
)
def test_each_stages_weights_are_the_parameters_that_vllm_makes(name, in_vllm, tmp_path):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    arguments = CASES[name].arguments(tmp_path)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(arguments["model"]))
    shapes = {key: list(weight.shape) for key, weight in model.named_parameters()}
    published.write_zeros(Path(arguments["model"], "model.safetensors"), shapes)

    pair = Pair.open(parse_config(arguments), Path())
    weights = stage_weights(pair, target_sharding(pair))
    assert weights == pytest.approx(in_vllm(name)["weight_bytes"], rel=0.001)
