"""A node's second replica must find what its first one compiled. vLLM builds both configs for an MI300X."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from foredraft.cluster.config import parse_config
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.engine.failures import FILE_VARIABLE
from foredraft.engine.length_table import TABLE_VARIABLE
from foredraft.engine.names import SECRET_VARIABLE
from foredraft.engine.plugins import PLATFORM_VARIABLE, cpu_environment
from foredraft.telemetry.channel import ADDRESS_VARIABLE
from tests.support import published

pytestmark = pytest.mark.engine

PRINT_KEYS = """
import json, os, pickle, sys
from foredraft.engine.preview import checks  # prepares vLLM
from foredraft.engine.launch.configuration import configure_drafter, configure_target
from vllm.compilation.caching import compute_env_and_config_hashes
from vllm.config.utils import replace

def key_of(config):
    in_a_worker = pickle.loads(pickle.dumps(config))
    for_a_draft_model = replace(in_a_worker)
    return [compute_env_and_config_hashes(each)[:2] for each in (in_a_worker, for_a_draft_model)]

gpu, pairs = pickle.load(sys.stdin.buffer)
os.environ["HIP_VISIBLE_DEVICES"] = os.environ["CUDA_VISIBLE_DEVICES"] = gpu  # once vLLM has found Triton
keys = {}
for name, pair in pairs.items():
    keys[f"{name} target"] = key_of(configure_target(pair, on_cpu=False)[1])
    if pair.is_remote:
        keys[f"{name} drafter"] = key_of(configure_drafter(pair, on_cpu=False))
print(json.dumps(keys), flush=True)
os._exit(0)
"""


def keys_of_replica(number, cases, folder):
    """Return vLLM's keys in a process that has its own GPU, files, secret and order of sets."""
    private = folder / f"replica{number}"
    private.mkdir()
    environment = os.environ | cpu_environment(1)
    environment |= {
        PLATFORM_VARIABLE: "mi300x",
        "VLLM_CACHE_ROOT": str(folder),
        "PYTHONHASHSEED": str(number),
        "TMPDIR": str(private),
        SECRET_VARIABLE: f"0{number}",
        **{name: str(private / name) for name in (ADDRESS_VARIABLE, FILE_VARIABLE, TABLE_VARIABLE)},
    }
    pairs = {name: Pair.open(parse_config(arguments), Path()) for name, arguments in cases.items()}
    question = pickle.dumps((str(number), pairs))
    printed = subprocess.check_output([sys.executable, "-c", PRINT_KEYS], input=question, env=environment)
    return json.loads(printed.splitlines()[-1])


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    """Those of a first replica, and of a second that starts after some changes of the config."""
    folder = tmp_path_factory.mktemp("keys")
    colocated = {"hardware": "mi300x", **published.pair_arguments(folder, "dense", "eagle3")}
    remote = colocated | {"placement": "disaggregated"}
    cases = {"colocated": colocated, "remote": remote}
    changed = {
        "captured": colocated | {"tracing": {"capture_text": True}},
        "retuned": remote | {"drafter": {"gpus": 0.5, "deadline_ms": 7}},
        "reshaped": remote | {"drafter": {"eight_bit_features": True}},
        "own option": colocated | {"target": {"engine_args": {"additional_config": {"mine": 1}}}},
    }
    return keys_of_replica(1, cases, folder), keys_of_replica(2, cases | changed, folder)


@pytest.mark.parametrize("engine", ["colocated target", "remote target", "remote drafter"])
def test_two_replicas_of_one_config_have_one_key(keys, engine):
    first, second = keys
    assert second[engine] == first[engine]


@pytest.mark.parametrize(
    ("after", "before"),
    [
        ("captured target", "colocated target"),
        ("retuned target", "remote target"),
        ("retuned drafter", "remote drafter"),
    ],
)
def test_a_setting_that_no_model_reads_leaves_the_key_alone(keys, after, before):
    first, second = keys
    assert second[after] == first[before]


def test_other_settings_and_the_operators_own_still_change_it(keys):
    first, second = keys
    assert second["reshaped target"] != first["remote target"]
    assert second["own option target"] != first["colocated target"]
