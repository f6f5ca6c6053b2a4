"""The JSON of an engine's settings, which is part of the key of vLLM's compilation cache."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from foredraft.cluster.config import parse_config
from foredraft.cluster.engine_settings import (
    DisaggregatedSettings,
    DrafterSkips,
    EngineSettings,
    set_graph_lengths,
)
from foredraft.cluster.errors import DeployError
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.engine.launch.options import drafter_options, target_options

DISAGGREGATED = {"placement": "disaggregated", "hardware": "mi300x"}


def additional_config(args, options=target_options):
    pair = Pair.open(parse_config(args), Path(), offline=True)
    return options(pair, on_cpu=False)["additional_config"]


def stand_in_vllm_config(args):
    """Its `additional_config` has been through JSON, as it has after vLLM's parser."""
    return SimpleNamespace(additional_config=json.loads(json.dumps(additional_config(args))))


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ({}, '{"confidence": true, "capture_text": false, "rests": "with gaps", "looks_up": true}'),
        (
            {"speculation": "ngram", "tracing": {"capture_text": True}},
            '{"confidence": false, "capture_text": true, "rests": "never", "drops_padding": true}',
        ),
        (
            {"target": {"engine_args": {"data_parallel_size": 2}}},
            '{"confidence": false, "capture_text": false, "rests": "never", "looks_up": true}',
        ),
    ],
    ids=["draft model", "lookup", "data parallel"],
)
def test_a_colocated_target_has_none_of_the_keys_of_a_remote_drafter(args, expected):
    assert json.dumps(additional_config(args)["foredraft"]) == expected


@pytest.mark.parametrize("options", [target_options, drafter_options])
def test_a_disaggregated_target_and_its_drafter_have_every_key_even_at_its_default(options):
    without_lookup = DISAGGREGATED | {"speculation": {"lookup": False}}
    assert json.dumps(additional_config(without_lookup, options)["foredraft"]) == (
        '{"confidence": true, "capture_text": false, "rests": "freely", '
        '"deadline_ms": 100, "overlap": false, "eight_bit": false, "gpu_share": 1}'
    )


def test_the_operators_own_additional_config_stays_beside_the_settings():
    config = additional_config({"target": {"engine_args": {"additional_config": {"mine": 1}}}})
    assert config.keys() == {"mine", "foredraft"}


def test_an_engine_reads_back_what_its_replica_wrote():
    vllm_config = stand_in_vllm_config(DISAGGREGATED | {"drafter": {"deadline_ms": 25, "gpus": 0.5}})
    assert DisaggregatedSettings.of(vllm_config) == DisaggregatedSettings(
        uses_confidence=True,
        looks_up=True,
        capture_text=False,
        drafter_skips=DrafterSkips.STEPS_UNTIL_NEEDED,
        deadline_ms=25,
        overlap=False,
        eight_bit_features=False,
        gpu_share=0.5,
    )


def test_graph_lengths_are_added_last_and_leave_the_other_keys_alone():
    vllm_config = stand_in_vllm_config(DISAGGREGATED)
    before = list(vllm_config.additional_config["foredraft"].items())
    assert EngineSettings.of(vllm_config).graph_lengths is None

    set_graph_lengths(vllm_config, (0, 3))

    assert list(vllm_config.additional_config["foredraft"].items()) == [*before, ("graph_lengths", [0, 3])]
    assert EngineSettings.of(vllm_config).graph_lengths == (0, 3)


@pytest.mark.parametrize(
    ("given", "looks_up"), [("auto", True), (True, True), (None, True), (False, False), ("Off", False)]
)
def test_lookup_takes_the_usual_words_for_on_and_off(given, looks_up):
    assert EngineSettings.of(stand_in_vllm_config({"speculation": {"lookup": given}})).looks_up == looks_up


@pytest.mark.parametrize(
    "args",
    [
        {"speculation": {"draft_sample_method": "probabilistic"}},
        {"speculation": {"rejection_sample_method": "block"}},
        {"target": {"engine_args": {"watermark_config": {"algorithm": "gumbel", "key": 1}}}},
    ],
)
def test_nothing_is_copied_or_trimmed_where_a_seeds_output_depends_on_the_drafts(args):
    settings = EngineSettings.of(stand_in_vllm_config(args))
    assert (settings.looks_up, settings.uses_confidence) == (False, False)


def options_with(speculation, on_cpu):
    pair = Pair.open(parse_config({"speculation": speculation}), Path(), offline=True)
    return target_options(pair, on_cpu)


@pytest.mark.parametrize(
    ("speculation", "on_cpu", "is_int8", "for_vllm"),
    [
        ({}, True, True, None),
        ({"quantization": "None"}, True, False, None),
        ({"quantization": "INT8"}, True, True, None),
        ({}, False, False, None),
        ({"quantization": "fp8"}, False, False, "fp8"),
    ],
)
def test_quantization_is_for_the_drafter_alone(speculation, on_cpu, is_int8, for_vllm):
    options = options_with(speculation, on_cpu)
    assert options["additional_config"]["foredraft"].get("int8_drafter", False) == is_int8
    assert options["speculative_config"].get("quantization") == for_vllm
    assert "quantization" not in options


@pytest.mark.parametrize(
    ("speculation", "on_cpu", "message"),
    [
        ({"quantization": "fp8"}, True, "a drafter on a CPU takes int8 or none"),
        ({"quantization": "int8"}, False, "on a GPU, use fp8"),
        ({"lookup": 8}, True, "expected auto or false"),
    ],
)
def test_a_value_that_cannot_work_is_refused_with_those_that_can(speculation, on_cpu, message):
    with pytest.raises(DeployError, match=message):
        options_with(speculation, on_cpu)
