"""A configuration means, to vLLM's own parser, what it says."""

import dataclasses
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import yaml

from foredraft.cluster.config import DEFAULT_DRAFTER, DEFAULT_REVISIONS, DEFAULT_TARGET, parse_config
from foredraft.cluster.config.http_options import (
    CORS_OPTIONS,
    PARTLY_MET_OPTIONS,
    TARGET_OPTIONS,
    UNMET_OPTIONS,
    cors_of,
)
from foredraft.cluster.config.speculation import Speculation
from foredraft.cluster.errors import DeployError
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.engine.launch.options import drafter_options, target_options
from foredraft.engine.plugins import cpu_environment
from tests.support.models import TRAINED
from tests.support.source import ROOT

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


@pytest.fixture(scope="module")
def vllms_parser(parse):
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    return make_arg_parser(FlexibleArgumentParser())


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
    ours = Speculation.passed_on | set(Speculation.model_fields) - {"lookup"}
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


def test_every_option_of_vllms_front_end_takes_effect_or_gets_a_warning_or_is_refused(vllms_parser):
    from vllm.engine.arg_utils import AsyncEngineArgs

    options = vars(vllms_parser.parse_args([])).keys() - {"model_tag"}
    of_the_engine = {field.name for field in dataclasses.fields(AsyncEngineArgs)}
    listed = [*CORS_OPTIONS, *TARGET_OPTIONS, *UNMET_OPTIONS, *PARTLY_MET_OPTIONS]
    assert len(listed) == len(set(listed))
    assert set(listed) <= options

    for option in options - of_the_engine - set(listed):
        with pytest.raises(DeployError, match=f"{option} cannot be set here"):
            parse_config({"target": {"engine_args": {option: "x"}}})


def test_options_that_cannot_take_effect_change_nothing_for_vllm(parse):
    given = dict.fromkeys(UNMET_OPTIONS, 7) | {"profiler_config.profiler": "torch", "no_grpc": True}
    assert parse({"target": {"engine_args": given}}) == parse({})


@pytest.mark.parametrize(
    "engine_args",
    [
        {},
        {"allowed_origins": ["https://a.example", "https://b.example"], "allow_credentials": True},
        {"allowed_methods": '["GET"]', "allowed_headers": [], "allow_credentials": "false"},
    ],
    ids=["defaults", "lists", "JSON"],
)
def test_the_gateway_reads_the_options_of_cors_as_vllm_does(parse, engine_args):
    args = {"target": {"engine_args": engine_args}}
    arguments = parse(args)
    cors = cors_of(parse_config(args))
    assert list(cors.origins) == arguments.allowed_origins
    assert list(cors.methods) == arguments.allowed_methods
    assert list(cors.headers) == arguments.allowed_headers
    assert cors.allow_credentials is arguments.allow_credentials


def test_an_option_that_is_repeated_on_a_command_line_takes_a_list(parse):
    assert parse({"target": {"engine_args": {"middleware": ["a.b", "c.d"]}}}).middleware == ["a.b", "c.d"]


def test_the_config_on_the_page_for_vllms_users_means_what_its_command_line_does(parse, vllms_parser):
    page = (ROOT / "docs/from-vllm.md").read_text()
    command, config_text = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)
    _, _, *words = shlex.split(command.replace("\\\n", ""))
    theirs = vars(vllms_parser.parse_args(words))
    theirs["model"] = theirs.pop("model_tag")

    config = yaml.safe_load(config_text)
    ours = vars(parse(config["applications"][0]["args"])) | config["http_options"]
    assert {option for option in theirs if ours[option] != theirs[option]} == {
        "additional_config",
        "distributed_executor_backend",
        "enable_prompt_tokens_details",
        "per_request_spec_decode_metrics",
        "worker_extension_cls",
    }
