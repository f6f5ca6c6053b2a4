"""Reading an application's arguments."""

import pickle

import pytest

from foredraft.cluster.config import parse_config
from foredraft.cluster.config.application import is_of_this_release
from foredraft.cluster.errors import DeployError

DEFAULT_DRAFTER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_the_default_is_the_smollm2_pair():
    config = parse_config({})
    assert config.model == "HuggingFaceTB/SmolLM2-1.7B-Instruct"
    assert config.speculation.method == "draft_model"
    assert config.speculation.model == DEFAULT_DRAFTER


def test_the_default_target_keeps_its_drafter_when_only_the_length_is_set():
    config = parse_config({"speculation": {"num_speculative_tokens": 2}})
    assert config.speculation.model == DEFAULT_DRAFTER


def test_a_named_model_gets_suffix():
    assert parse_config({"model": "org/name"}).speculation.method == "suffix"


@pytest.mark.parametrize(
    "written",
    [
        {
            "hardware": "MI300X",
            "speculation": '{"method": "EAGLE-3", "model": "d", "num_speculative_tokens": "2"}',
        },
        {
            "hardware": ["mi300x"],
            "speculation": "{}",
            "speculation.method": "eagle3",
            "speculation.model": "d",
            "speculation.num-speculative-tokens": "2",
        },
    ],
)
def test_other_spellings_give_the_same_configuration(written):
    clean = {
        "hardware": "mi300x",
        "speculation": {"method": "eagle3", "model": "d", "num_speculative_tokens": 2},
    }
    assert parse_config({"model": "m", **written}) == parse_config({"model": "m", **clean})


def test_a_configuration_survives_being_written_out():
    args = {"speculation": {"method": "ngram", "prompt_lookup_max": 3}, "target": {"env": {"A": 1}}}
    config = parse_config(args)
    assert parse_config(config.model_dump(mode="json")) == config


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"modle": "m"}, "unknown key 'modle'; did you mean 'model'"),
        ({"target": {"min_replica": 1}}, "target: unknown key 'min_replica'; did you mean 'min_replicas'"),
        (
            {"speculation": {"prompt_lookup_mx": 3}},
            "speculation: unknown key .* did you mean 'prompt_lookup_max'",
        ),
        ({"hardware": "mi300"}, "hardware: unknown value 'mi300'; did you mean 'mi300x'"),
        ({"hardware": ["auto", "cpu"]}, "auto only alone"),
        ({"preset": "qwen-8b"}, "did you mean 'qwen3-8b'"),
        (
            {"speculation": {"num_speculative_tokens": 0}},
            "speculation.num_speculative_tokens: expected auto or a number",
        ),
        ({"speculation": {"rejection_sample_method": "fly"}}, "changes the target's output"),
        ({"speculation": "{oops"}, "JSON object"),
        ({"speculation": False, "speculation.model": "d"}, "'speculation' is given as a single value"),
        ({"target": {"min_replicas": 3, "max_replicas": 2}}, "max_replicas 2 is below min_replicas 3"),
        ({"target": {"tensor_parallel_size": "two"}}, "target.tensor_parallel_size: .* not 'two'"),
        ({"target": {"engine_args": {"speculative-config": {}}}}, "use `speculation`"),
        ({"drafter": {"gpus": 0.5}}, "needs `placement: disaggregated`"),
        ({"tracing": {"sample_ratio": 2}}, "tracing.sample_ratio: .* not 2"),
        ({"tracing": {"otlp_endpoint": "collector:4317"}}, "not an OTLP/HTTP address"),
    ],
)
def test_a_bad_value_is_refused_with_its_field_and_the_fix(args, message):
    with pytest.raises(DeployError, match=message):
        parse_config(args)


def test_a_configs_own_keys_override_its_preset():
    config = parse_config({"preset": "Qwen3-8B", "target": {"engine_args": {"--max-model-len": 99}}})
    assert config.model == "Qwen/Qwen3-8B"
    assert config.target.engine_args == {"max_model_len": 99, "gpu_memory_utilization": 0.85}


def test_a_config_that_an_earlier_release_pickled_is_told_by_the_section_that_it_lacks():
    config = parse_config({})
    assert is_of_this_release(pickle.loads(pickle.dumps(config)))
    del vars(config)["gateway"]
    assert not is_of_this_release(pickle.loads(pickle.dumps(config)))
