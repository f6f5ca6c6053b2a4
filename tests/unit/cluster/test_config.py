import pytest

from foredraft.cluster.config import parse_config
from foredraft.cluster.errors import DeployError
from foredraft.cluster.placement import hardware


def test_the_default_is_the_smollm2_pair_and_a_named_model_gets_suffix():
    default = parse_config({})
    assert (default.model, default.speculation.method, default.speculation.model) == (
        "HuggingFaceTB/SmolLM2-1.7B-Instruct",
        "draft_model",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    )
    assert (
        parse_config({"speculation": {"num_speculative_tokens": 2}}).speculation.model
        == default.speculation.model
    )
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
        }
        | {"speculation.num-speculative-tokens": "2"},
    ],
)
def test_other_spellings_give_the_same_configuration(written):
    clean = {
        "hardware": "mi300x",
        "speculation": {"method": "eagle3", "model": "d", "num_speculative_tokens": 2},
    }
    assert parse_config({"model": "m", **written}) == parse_config({"model": "m", **clean})


def test_a_configuration_survives_being_written_out():
    config = parse_config(
        {"speculation": {"method": "ngram", "prompt_lookup_max": 3}, "target": {"env": {"A": 1}}}
    )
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


def test_a_configs_own_keys_lie_over_its_preset():
    config = parse_config({"preset": "Qwen3-8B", "target": {"engine_args": {"--max-model-len": 99}}})
    assert (config.model, config.target.engine_args) == (
        "Qwen/Qwen3-8B",
        {"max_model_len": 99, "gpu_memory_utilization": 0.85},
    )


@pytest.mark.parametrize(
    ("resources", "labels", "kind"),
    [
        ({"CPU": 8}, {"foredraft/hardware": "mi300x"}, "cpu"),
        ({"GPU": 8, "accelerator_type:AMD-Instinct-MI300X-HF": 1}, {}, "mi300x"),
        ({"GPU": 8}, {"ray.io/accelerator-type": "AMD-Instinct-MI355X-OAM"}, "mi355x"),
        ({"GPU": 8}, {"foredraft/hardware": "mi300x"}, "mi300x"),
        ({"GPU": 1, "accelerator_type:H100": 1}, {}, "cuda"),
        ({"GPU": 4, "accelerator_type:AMD-Instinct-MI250X": 1}, {}, "gpu"),
    ],
)
def test_auto_picks_what_a_node_has(resources, labels, kind):
    head = hardware.Node("0", "head", hardware.CPU, 0, 4)
    worker = hardware.Node("1", "worker", hardware.identify(resources, labels), 8, 4)
    assert hardware.resolve("auto", [head, worker]).name == kind
