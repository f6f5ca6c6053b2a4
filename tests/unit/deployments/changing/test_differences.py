from pathlib import Path

import pytest

from foredraft.cluster.config import Config, parse_config
from foredraft.cluster.config.live import live_settings, with_settings
from foredraft.deployments.changing.differences import compare
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.engine.launch.options import drafter_options, pool_environment, target_options
from tests.support.models import TRAINED

EAGLE3 = TRAINED["eagle3"]
DRAFT_MODEL = {
    "model": EAGLE3.target,
    "hardware": "mi300x",
    "placement": "disaggregated",
    "speculation": {"method": "draft_model", "model": EAGLE3.target},
}
REMOTE_HEAD = DRAFT_MODEL | {"speculation": {"method": "eagle3", "model": EAGLE3.drafter}}
COLOCATED = DRAFT_MODEL | {"placement": "colocated"}
LEARNING = REMOTE_HEAD | {"learning": {"directory": "drafters"}}
OTHER_MODEL = TRAINED["mtp"].target

CASES = [
    (DRAFT_MODEL, {"target.max_replicas": 4}, "in_place"),
    (DRAFT_MODEL, {"drafter.downscale_delay_s": 1}, "in_place"),
    (DRAFT_MODEL, {"drafter.utilisation": 0.2}, "in_place"),
    (DRAFT_MODEL, {"slo.attainment": 0.5}, "in_place"),
    (DRAFT_MODEL, {"limits.stall_s": 5}, "in_place"),
    (DRAFT_MODEL, {"tracing.sample_ratio": 0.5}, "in_place"),
    (DRAFT_MODEL, {"speculation.model": OTHER_MODEL}, "drafters"),
    (DRAFT_MODEL, {"speculation.revision": "v2"}, "drafters"),
    (DRAFT_MODEL, {"drafter.engine_args.max_num_seqs": 8}, "drafters"),
    (DRAFT_MODEL, {"drafter.env.A": "1"}, "drafters"),
    (DRAFT_MODEL, {"drafter.gpus": 0.5}, "drafters"),
    (DRAFT_MODEL, {"drafter.deadline_ms": 5}, "targets"),
    (DRAFT_MODEL, {"speculation.lookup": False}, "targets"),
    (DRAFT_MODEL, {"speculation.quantization": "fp8"}, "drafters"),
    (DRAFT_MODEL, {"drafter.overlap": True}, "targets drafters"),
    (DRAFT_MODEL, {"target.engine_args.max_num_seqs": 8}, "targets"),
    (DRAFT_MODEL, {"target.engine_args.max_model_len": 512}, "targets drafters"),
    (DRAFT_MODEL, {"target.engine_args.max_num_batched_tokens": 65536}, "targets drafters"),
    (DRAFT_MODEL, {"target.engine_args.dtype": "float16"}, "targets drafters"),
    (DRAFT_MODEL, {"target.engine_args.hf_overrides.rope_theta": 5}, "targets drafters"),
    (DRAFT_MODEL, {"target.env.A": "1"}, "targets"),
    (DRAFT_MODEL, {"target.env.HF_HOME": "/models"}, "targets drafters"),
    (DRAFT_MODEL, {"target.tensor_parallel_size": 2}, "targets"),
    (DRAFT_MODEL, {"speculation.num_speculative_tokens": 2}, "gateway targets drafters"),
    (REMOTE_HEAD, {"speculation.model": OTHER_MODEL}, "gateway targets drafters"),
    (REMOTE_HEAD, {"drafter.engine_args.max_num_seqs": 8}, "drafters"),
    (COLOCATED, {"speculation.model": OTHER_MODEL}, "gateway targets drafters"),
    (REMOTE_HEAD, {"learning.directory": "drafters"}, "gateway targets drafters"),
    (LEARNING, {"learning": None}, "gateway targets drafters"),
    (LEARNING, {"learning.tokens_per_second": 0}, "in_place"),
    (LEARNING, {"learning.keep": 9}, "in_place"),
    (LEARNING, {"learning.directory": "elsewhere"}, "registry"),
    (LEARNING, {"learning.buffer_megabytes": 9}, "trainer"),
    (LEARNING, {"learning.trainer.workers": 2}, "trainer"),
    (LEARNING, {"target.engine_args.max_num_seqs": 8}, "targets"),
    (LEARNING, {"speculation.model": OTHER_MODEL}, "gateway targets drafters trainer registry"),
]


def kinds(differences):
    return {kind for kind, listed in vars(differences).items() if listed}


@pytest.mark.parametrize(("before", "change", "expected"), CASES, ids=[str(case[1]) for case in CASES])
def test_a_change_restarts_just_the_replicas_that_load_it(before, change, expected):
    assert kinds(compare(parse_config(before), parse_config(before | change))) == set(expected.split())


@pytest.mark.parametrize(("before", "change", "expected"), CASES, ids=[str(case[1]) for case in CASES])
def test_a_replica_that_is_kept_would_start_the_same_engine_again(before, change, expected):
    def engine(args, options, pool):
        config = parse_config(args)
        given = options(Pair.open(config, Path.cwd()), on_cpu=False)
        del given["additional_config"]["foredraft"][{"target": "gpu_share", "drafter": "deadline_ms"}[pool]]
        return given, pool_environment(config, getattr(config, pool))

    for pool, options in (("target", target_options), ("drafter", drafter_options)):
        if f"{pool}s" not in expected:
            assert engine(before, options, pool) == engine(before | change, options, pool)


def test_every_key_of_the_config_has_been_given_a_place():
    """A new top-level section restarts everything until it is classed, so someone must decide."""
    restarting = {"preset", "model", "hardware", "placement", "rehearsal"}
    live = live_settings(parse_config(DRAFT_MODEL)) | live_settings(parse_config(LEARNING))
    assert Config.model_fields.keys() == restarting | live.keys()


def test_another_spelling_of_the_same_config_changes_nothing():
    respelt = DRAFT_MODEL | {
        "target": {"engine_args": {"--max-model-len": "512"}},
        "slo": {"ttft_ms": "1000"},
    }
    plain = DRAFT_MODEL | {"target.engine_args.max_model_len": 512}
    assert not kinds(compare(parse_config(plain), parse_config(respelt)))


@pytest.mark.parametrize(
    "key", ["target.env.ANYTHING", "target.engine_args.hf_token", "tracing.otlp_endpoint"]
)
def test_a_value_that_may_be_a_secret_is_not_shown(key):
    differences = compare(parse_config(COLOCATED), parse_config(COLOCATED | {key: "http://me:hush@host"}))
    assert [str(each) for each in differences.in_place + differences.targets] == [f"{key} changes"]


@pytest.mark.parametrize("value", [{"s3_secret_access_key": "hush"}, {"stores": [{"password": "hush"}]}])
def test_a_secret_inside_an_option_is_not_shown_either(value):
    key = "target.engine_args.model_loader_extra_config"
    without = parse_config(COLOCATED)
    given = parse_config(COLOCATED | {key: value})
    for differences in (compare(without, given), compare(given, without)):
        assert [str(each) for each in differences.targets] == [f"{key} changes"]


def test_live_settings_win_over_a_preset_and_leave_the_rest_as_it_was():
    config = parse_config({"preset": "qwen3-8b"})
    changed = parse_config({"preset": "qwen3-8b", "target.max_replicas": 9, "tracing.directory": None})
    assert with_settings(config, live_settings(changed)) == changed
