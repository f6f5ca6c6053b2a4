"""The memory that a plan gives a replica, against figures that are worked out by hand."""

import json

import pytest

from foredraft.cli.plan import parse_nodes
from foredraft.cluster.config import parse_config
from foredraft.cluster.errors import DeployError
from foredraft.deployments.startup.planning import make_plan
from tests.support import published

MIB = 1 << 20
GIB = 1 << 30
ROOM = int(0.9 * 192 * GIB) - 3 * GIB  # for weights and cache, on an MI300X

# A token takes 1 KiB in each of 4 layers: 2 heads, with a key and a value of 128 numbers of 2 bytes.
MODEL = {
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "hidden_size": 1024,
    "vocab_size": 1024,
    "max_position_embeddings": 4096,
}
WINDOWED = {"layer_types": ["sliding_attention"] * 3 + ["full_attention"], "sliding_window": 129}
# A state is 2 matrices of 128 by 128, and 3 inputs of 512 channels: 68,608 bytes, or a page of 128 tokens.
RECURRENT = {"model_type": "qwen3_next", "linear_num_key_heads": 1, "linear_num_value_heads": 2}
SMALL = {"kv_cache_memory_bytes": 64 * MIB, "max_num_batched_tokens": 64}


@pytest.fixture
def plan(tmp_path):
    """A function that plans `MODEL` with some changes. A tensor's size is in MiB."""

    def run(changes=None, engine_args=SMALL, tensors=None, ranks=1, env=None, **arguments):
        published.save(MODEL | (changes or {}), tmp_path / "model")
        shapes = {name: [size * MIB // 2] for name, size in (tensors or {"weights": 8}).items()}
        published.write_zeros(tmp_path / "model/model.safetensors", shapes)
        published.save(MODEL | {"num_hidden_layers": 2}, tmp_path / "drafter", 4 * MIB)
        target = {"tensor_parallel_size": ranks, "engine_args": engine_args, "env": env}
        given = {"model": "model", "hardware": "mi300x", "speculation": "none", "target": target}
        return make_plan(parse_config(given | arguments), parse_nodes("mi300x:2"), tmp_path)

    return run


def memory(plan):
    return plan.memory["Target"]


@pytest.mark.parametrize(
    ("changes", "options", "tokens"),
    [
        ({}, {}, 16_384),
        ({}, {"kv_cache_dtype": "fp8_e5m2"}, 32_768),
        ({}, {"dtype": "float32"}, 8192),
        ({}, {"dtype": "float32", "kv_cache_dtype": "fp8"}, 32_768),
        ({"quantization_config": {"quant_method": "fp8"}}, {}, 16_384),
        ({"quantization_config": {"kv_cache_scheme": {"num_bits": 8}}}, {}, 32_768),
        ({"num_kv_shared_layers": 2}, {}, 32_768),
        ({"kv_lora_rank": 96, "qk_rope_head_dim": 32}, {}, 65_536),
        ({"per_layer_config": {"03": {"num_key_value_heads": 10}}}, {}, 8192),
        (WINDOWED, {"disable_hybrid_kv_cache_manager": True}, 16_384),
        # 4,096 blocks of one layer. A request takes 256, and 3 times 17 for a window and two steps.
        (WINDOWED, {}, 4096 * 4096 // (256 + 3 * 17)),
        # 512 blocks of one layer. A request takes 32, and 3 times 3 for states.
        (RECURRENT, {}, 4096 * 512 // (32 + 3 * 3)),
    ],
)
def test_the_tokens_in_64_mib(plan, changes, options, tokens):
    planned = plan(changes, SMALL | options)
    assert memory(planned).kv_tokens == tokens
    assert planned.notes == []


def test_modelopts_own_file_may_declare_an_8_bit_cache(plan, tmp_path):
    (tmp_path / "model").mkdir()
    declared = {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
    (tmp_path / "model/hf_quant_config.json").write_text(json.dumps(declared))
    assert memory(plan()).kv_tokens == 32_768


def test_a_recurrent_layer_keeps_a_state_for_each_proposed_token(plan):
    planned = plan(RECURRENT, speculation={"method": "ngram", "num_speculative_tokens": 5})
    assert memory(planned).kv_tokens == 4096 * 512 // (32 + 3 * (3 + 5))


def test_a_colocated_drafter_adds_its_weights_and_its_layers(plan):
    planned = plan(engine_args={"kv_cache_memory_bytes": 48 * MIB}, speculation={"model": "drafter"})
    assert memory(planned).weight_bytes == 12 * MIB
    assert memory(planned).kv_tokens == 8192


def test_gemma_4s_assistant_adds_no_layers(plan, tmp_path):
    assistant = published.save(MODEL | {"model_type": "gemma4_assistant"}, tmp_path / "assistant", MIB)
    assert memory(plan(speculation={"method": "gemma4_mtp", "model": assistant})).kv_tokens == 16_384


def test_a_drafter_replica_has_a_cache_type_of_its_own_and_the_targets_dtype(plan):
    planned = plan(
        engine_args=SMALL | {"dtype": "float32"},
        placement="disaggregated",
        speculation={"model": "drafter"},
        drafter={"engine_args": {"kv_cache_memory_bytes": 64 * MIB, "kv_cache_dtype": "fp8"}},
    )
    drafter = planned.memory["Drafter"]
    assert drafter.weight_bytes == 8 * MIB
    assert drafter.kv_tokens == 65_536


@pytest.mark.parametrize(
    ("changes", "options", "requests"),
    [
        ({}, {}, 15),  # of 64 blocks each, and one of the 1,024 is never given out
        ({}, {"data_parallel_size": 3}, 45),
        (WINDOWED, {}, 1 + (4095 - (64 + 3 * 17)) // (64 + 3 * 10)),  # one reads its prompt
        (RECURRENT, {}, 1 + (511 - (8 + 3 * 3)) // (8 + 3 * 2)),
        ({}, {"kv_cache_memory_bytes": 4 * MIB}, 0),
        ({}, {"kv_cache_memory_bytes": 500 * GIB}, 0),
    ],
)
def test_the_requests_of_1024_tokens_that_fit(plan, changes, options, requests):
    assert memory(plan(changes, SMALL | options)).requests_that_fit(1024) == requests


def test_a_request_of_no_tokens_is_refused(plan):
    with pytest.raises(ValueError, match="at least 1 token, not 0"):
        memory(plan()).requests_that_fit(0)


def test_data_parallel_engines_copy_dense_weights_and_share_out_experts(plan):
    tensors = {"model.layers.0.mlp.experts.up_proj": 80, "model.layers.0.mlp.shared_experts.up_proj": 6}
    planned = plan(engine_args=SMALL | {"data_parallel_size": 4}, tensors=tensors, ranks=2)
    assert memory(planned).weight_bytes == (10 + 3) * MIB
    assert memory(planned).kv_tokens == 32_768
    assert planned.notes == ["Target: each of its 4 engines has a cache of this size."]


@pytest.mark.parametrize(("head_gib", "weight_gib", "layers"), [(10, 3, 3), (150, 151, 1)])
def test_the_pipeline_stage_with_the_fewest_blocks_decides(plan, head_gib, weight_gib, layers):
    tensors = {f"model.layers.{index}.mlp.up_proj.weight": 1024 for index in range(4)}
    tensors["lm_head.weight"] = head_gib * 1024
    environment = {"VLLM_PP_LAYER_PARTITION": "3,1"}
    stage = memory(plan(engine_args={"pipeline_parallel_size": 2}, tensors=tensors, env=environment))
    assert stage.weight_bytes == weight_gib * GIB
    assert stage.kv_bytes == ROOM - weight_gib * GIB
    assert stage.kv_tokens == stage.kv_bytes // (16 * layers * 1024) * 16


@pytest.mark.parametrize(
    ("options", "speculation", "mib"),
    [({}, "none", 8 + 2), ({"language_model_only": True}, "none", 8), ({}, "mtp", 8 + 2 + 4)],
)
def test_an_encoder_and_an_mtp_head_count_only_if_they_are_loaded(plan, options, speculation, mib):
    tensors = {"weights": 8, "model.visual.blocks.0.attn.qkv.weight": 2, "mtp.fc.weight": 4}
    planned = plan(engine_args=options, tensors=tensors, speculation=speculation)
    assert memory(planned).weight_bytes == mib * MIB


@pytest.mark.parametrize(
    ("speculation", "context", "mib"),
    [
        ({"model": "drafter"}, 131_072, 4 + 512),
        ({"model": "drafter"}, 131_073, 4),
        ({"model": "drafter", "lookup": False}, 131_072, 4),
        ("ngram", 262_144, 1024),
    ],
)
def test_the_tokens_that_a_lookup_searches_come_out_of_the_cache(plan, speculation, context, mib):
    planned = plan(engine_args={"max_model_len": context}, speculation=speculation)
    assert memory(planned).kv_bytes == ROOM - (8 + mib) * MIB


def test_a_context_that_does_not_fit_is_a_problem_unless_vllm_may_shorten_it(plan):
    small = {"kv_cache_memory_bytes": 16 * MIB}
    (problem,) = plan(engine_args=small).problems
    assert "holds 4,080 tokens, less than one request of 4,096" in problem
    assert plan(engine_args=small | {"max_model_len": "auto"}).problems == []


@pytest.mark.parametrize(
    ("changes", "options", "named"),
    [
        ({"layer_types": ["conv", "full_attention"] * 2}, {}, "conv layers"),
        ({"layer_types": ["linear_attention", "full_attention"] * 2}, {}, "linear_attention layers"),
        ({"mamba_d_state": 16}, {}, "Mamba layers"),
        ({"sliding_window": 128}, {}, "sliding_window"),
        ({"index_topk": 2048}, {}, "index_topk"),
        ({}, {"kv_cache_dtype": "turboquant_k8v4"}, "kv_cache_dtype turboquant_k8v4"),
        ({}, {"quantization": "fp8", "decode_context_parallel_size": 2}, "parallel_size, quantization"),
    ],
)
def test_what_is_not_counted_is_noted(plan, changes, options, named):
    planned = plan(changes, SMALL | options)
    (note,) = planned.notes
    assert note.startswith("Target: the memory figures take no account of ")
    assert note.endswith(f"{named}.")
    assert memory(planned).kv_tokens == 16_384


def test_a_config_without_the_size_of_its_states_is_noted_and_not_checked(plan):
    planned = plan({"model_type": "qwen3_next"})
    assert planned.memory == {}
    assert "linear_num_value_heads" in planned.notes[0]


def test_settings_with_which_vllm_cannot_start_are_refused(plan):
    with pytest.raises(DeployError, match="needs 2 numbers that add up to the model's 4 layers, not '3,3'"):
        plan(engine_args={"pipeline_parallel_size": 2}, env={"VLLM_PP_LAYER_PARTITION": "3,3"})
    with pytest.raises(DeployError, match="data_parallel_size are at least 1"):
        plan(engine_args={"pipeline_parallel_size": 0})
    with pytest.raises(DeployError, match="recurrent layers with disable_hybrid_kv_cache_manager"):
        plan(RECURRENT, {"disable_hybrid_kv_cache_manager": True})
