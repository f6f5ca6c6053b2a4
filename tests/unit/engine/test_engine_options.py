"""A configuration means, to vLLM's own parser, what it says."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest

from foredraft.cluster.config import DEFAULT_DRAFTER, DEFAULT_REVISIONS, DEFAULT_TARGET, parse_config
from foredraft.cluster.config.speculation import Speculation
from foredraft.cluster.errors import DeployError
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.engine.launch.options import drafter_options, target_options
from foredraft.engine.plugins import cpu_environment
from tests.support.models import TRAINED

pytestmark = pytest.mark.engine

TARGET_COMMIT = DEFAULT_REVISIONS[DEFAULT_TARGET]
DRAFTER_COMMIT = DEFAULT_REVISIONS[DEFAULT_DRAFTER]


def pair_of(args):
    return Pair.open(parse_config(args), Path(), offline=True)


@pytest.fixture(scope="module")
def parse():
    """What vLLM's parser makes of a configuration's target, or with `drafter_options` of its drafter."""
    with patch.dict(os.environ, cpu_environment(1)):
        from foredraft.engine.launch.arguments import parse_arguments

        def parse(args, options=target_options, on_cpu=False):
            return parse_arguments(options(pair_of(args), on_cpu))

        yield parse


def test_a_gpu_target_keeps_vllms_graphs_scheduler_and_memory_defaults(parse):
    arguments = parse({"model": "org/big", "target": {"tensor_parallel_size": 4}})
    assert arguments.enforce_eager is False
    assert arguments.async_scheduling is None
    assert arguments.kv_cache_memory_bytes is None
    assert arguments.tensor_parallel_size == 4
    assert arguments.distributed_executor_backend == "mp"
    assert arguments.speculative_config == {"method": "suffix", "num_speculative_tokens": 7}


def test_engine_args_take_every_form_of_option(parse):
    engine_args = {
        "--max-model-len": "2k",
        "enable-prefix-caching": "false",
        "served_model_name": ["a", "b"],
        "hf_overrides": {"rope_theta": 5},
        "compilation_config.cudagraph_mode": "NONE",
    }
    arguments = parse({"target": {"engine_args": engine_args}}, on_cpu=True)
    assert arguments.max_model_len == 2000
    assert arguments.enable_prefix_caching is False
    assert arguments.served_model_name == ["a", "b"]
    assert arguments.hf_overrides == {"rope_theta": 5}
    assert arguments.compilation_config.cudagraph_mode.name == "NONE"


@pytest.mark.parametrize(
    ("engine_args", "message"),
    [
        ({"max_modle_len": 9}, "did you mean 'max_model_len'"),
        ({"dtype": "huge"}, "huge"),
        ({"enforce_eager": "x"}, "true or false"),
    ],
)
def test_a_bad_engine_arg_is_named(parse, engine_args, message):
    with pytest.raises(DeployError, match=message):
        parse({"target": {"engine_args": engine_args}})


@pytest.mark.parametrize("trusted", [False, True])
def test_remote_code_runs_only_where_the_config_says_so(parse, trusted):
    args = {"preset": "kimi-k2.5", "placement": "disaggregated", "speculation": {"model": "org/eagle3"}}
    if trusted:
        args["target"] = {"engine_args": {"trust_remote_code": True}}
    assert parse(args).trust_remote_code is trusted
    assert parse(args, drafter_options).trust_remote_code is trusted


@pytest.mark.parametrize(
    ("args", "revisions"),
    [
        ({}, (TARGET_COMMIT, DRAFTER_COMMIT)),
        ({"target": {"engine_args": {"revision": "a"}}, "speculation": {"revision": "b"}}, ("a", "b")),
        ({"speculation": {"model": "org/small"}}, (TARGET_COMMIT, None)),
        ({"model": "org/big", "speculation": {"model": DEFAULT_DRAFTER}}, (None, DRAFTER_COMMIT)),
        ({"target": {"engine_args": {"tokenizer": "org/words"}}}, (None, DRAFTER_COMMIT)),
        ({"target": {"engine_args": {"hf-config-path": "org/sizes"}}}, (None, DRAFTER_COMMIT)),
    ],
)
def test_only_the_default_checkpoints_are_held_at_a_commit_and_the_config_wins(parse, args, revisions):
    target = parse(args)
    drafter = parse(args | {"placement": "disaggregated"}, drafter_options)
    for engine in (target, drafter):
        assert (engine.revision, engine.speculative_config.get("revision")) == revisions


def test_the_speculation_keys_are_vllms(parse):
    from vllm.config import SpeculativeConfig

    theirs = {field.name for field in dataclasses.fields(SpeculativeConfig) if field.init}
    internal = {
        "target_model_config",
        "target_parallel_config",
        "draft_model_config",
        "draft_parallel_config",
    }
    lossy = {name for name in theirs if name.startswith(("synthetic_", "fly_"))}
    ours = Speculation.passed_on | set(Speculation.model_fields)
    assert ours == theirs - internal - lossy - {"tensor_parallel_size"}


@pytest.mark.parametrize("is_drafter", [False, True], ids=["target", "drafter"])
def test_a_gpu_replica_loads_nothing_that_could_start_hip_before_vllm_has_set_its_environment(is_drafter):
    code = f"""
import sys
from pathlib import Path
from foredraft.cluster.config import parse_config
from foredraft.cluster.placement.pools import deployment_specs
from foredraft.deployments.target import deployment as target
from foredraft.deployments import drafter, replica
from foredraft.deployments.launch import Launch
import foredraft.engine.launch.drafting

speculation = {{"model": {TRAINED["eagle3"].drafter!r}}}
arguments = {{"model": {TRAINED["eagle3"].target!r}, "hardware": "mi300x", "placement": "disaggregated"}}
hidden = {{"env": {{"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}}}}
config = parse_config(arguments | {{"speculation": speculation, "target": hidden, "drafter": hidden}})
spec = deployment_specs(config, [])[{is_drafter}]
try:
    replica.prepare_replica(Launch(config, spec, Path(), [spec], nodes=[]), secret=b"")
except ValueError as error:
    print(error, sorted({{"torch", "triton"}} & set(sys.modules)))
"""
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert "but PyTorch sees 0" in printed
    assert printed.endswith(" []\n")


@pytest.mark.parametrize(
    ("drafter", "backend"),
    [
        ({"hardware": "mi355x"}, "ROCM_ATTN"),
        ({"hardware": "cuda"}, None),
        ({"hardware": "cpu"}, None),
        ({"engine_args": {"attention_backend": "TRITON_ATTN"}}, "TRITON_ATTN"),
    ],
)
def test_a_drafter_follows_its_targets_attention_backend_only_on_the_same_makers_gpus(drafter, backend):
    engine_args = {
        "attention_backend": "ROCM_ATTN",
        "max_model_len": "2k",
        "hf_overrides.rope_parameters.factor": 4,
    }
    target = {"engine_args": engine_args}
    pair = pair_of({"hardware": "mi300x", "placement": "disaggregated", "target": target, "drafter": drafter})
    options = drafter_options(pair, on_cpu=drafter.get("hardware") == "cpu")
    assert options.get("attention_backend") == backend
    assert options["max_model_len"] == "2k"
    assert options["hf_overrides"]["rope_parameters"] == {"factor": 4}


def test_installing_foredraft_leaves_other_uses_of_vllm_alone():
    code = """
import sys
from importlib.metadata import entry_points
groups = ("vllm.platform_plugins", "vllm.general_plugins")
results = [entry_points(group=group)["foredraft"].load()() for group in groups]
assert results == [None, None] and not {"vllm", "torch", "ray"} & set(sys.modules)
"""
    env = {name: value for name, value in os.environ.items() if not name.startswith("FOREDRAFT_")}
    assert subprocess.run([sys.executable, "-c", code], env=env).returncode == 0
