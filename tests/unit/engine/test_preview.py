"""vLLM's real configuration for Instinct GPUs, built on this machine.

Importing vLLM takes seconds, so each fixture puts all of its questions to one process for each kind of GPU.
"""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

import foredraft
from foredraft.cli.main import app
from foredraft.cluster.config import parse_config
from foredraft.cluster.placement.pools import deployment_specs
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.checkpoints.review import review
from foredraft.engine.plugins import PLATFORM_VARIABLE, cpu_environment
from foredraft.engine.preview import Question, preview
from tests.support import layouts, published
from tests.support.models import CHECKPOINTS, TRAINED

pytestmark = pytest.mark.engine

GIB = 1 << 30
TABLE = 65_536  # of the custom all-reduce
TARGET = str(CHECKPOINTS / "target")


def answers(cases):
    """For each case's arguments, vLLM's answer for each of its deployments."""
    asked = [
        (name, Question(Pair.open(config, Path(), offline=True), spec))
        for name, arguments in cases.items()
        for config in [parse_config({"hardware": "mi300x"} | arguments)]
        for spec in deployment_specs(config, [])
    ]
    found = {name: {} for name in cases}
    for (name, question), answer in zip(asked, preview([question for _, question in asked]), strict=True):
        assert answer.findings.crashed == {}, name
        found[name][question.spec.name] = answer
    return found


REMOTE = ("draft_model", "mtp", "eagle3", "dflash", "dspark")
MATRIX = [
    (kind, method, placement)
    for kind in published.TARGETS
    for method in ("none", "ngram", "suffix", "eagle", *REMOTE)
    for placement in ("colocated", "disaggregated")
    if placement == "colocated" or method in REMOTE
] + [("dense", "gemma4_mtp", "colocated")]


@pytest.fixture(scope="module", params=["mi300x", "mi355x"])
def matrix(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("configs")
    common = {"hardware": request.param, "target": {"tensor_parallel_size": 2}}
    return answers(
        {
            (kind, method, placement): published.pair_arguments(folder, kind, method)
            | common
            | {"placement": placement}
            for kind, method, placement in MATRIX
        }
    )


@pytest.mark.parametrize("case", MATRIX, ids=" ".join)
def test_every_method_and_placement_is_accepted_under_auto_within_the_graph_budget(matrix, case):
    assert len(matrix[case]) == (2 if case[2] == "disaggregated" else 1)
    for answer in matrix[case].values():
        assert (answer.findings.problems, answer.findings.advice) == ([], [])
        assert "vLLM configuration" in answer.findings.passed
        assert 0 < answer.graphs.full <= 200
        assert answer.graphs.all_reduces < TABLE
    assert matrix[case]["Target"].graphs.all_reduces > matrix[case]["Target"].graphs.full


def on_the_tiny_target(section="target", **engine_args):
    arguments = {"model": TARGET, section: {"engine_args": engine_args}}
    if section == "drafter":
        arguments |= {"placement": "disaggregated", "speculation": {"model": TRAINED["eagle3"].drafter}}
    return arguments


def drafted_by(method, **speculation):
    return {
        "model": TARGET,
        "speculation": {"method": method, "model": TRAINED[method].drafter, **speculation},
    }


REFUSED = [
    (
        on_the_tiny_target(max_modl_len=512),
        "target.engine_args: unknown option 'max_modl_len'; did you mean 'max_model_len'?",
    ),
    (
        on_the_tiny_target("drafter", max_num_seq=4),
        "drafter.engine_args: unknown option 'max_num_seq'; did you mean 'max_num_seqs'?",
    ),
    (on_the_tiny_target(dtype="bfloat61"), "did you mean 'bfloat16'?"),
    (on_the_tiny_target(kv_cache_dtype="fp88"), "did you mean 'fp8'?"),
    (on_the_tiny_target(attention_backend="TRITON_ATN"), "did you mean 'TRITON_ATTN'?"),
    (on_the_tiny_target(reasoning_parser="qwen33"), "did you mean 'qwen3'?"),
    (on_the_tiny_target(enable_auto_tool_choice=True, tool_call_parser="hermez"), "did you mean 'hermes'?"),
    (on_the_tiny_target(compilation_config={"cudagraph_mod": "NONE"}), "did you mean 'cudagraph_mode'?"),
    (on_the_tiny_target(**{"compilation_config.pass_config.fuse_norm_quantt": True}), "'fuse_norm_quant'?"),
    (on_the_tiny_target(load_format="safetensor"), "did you mean 'safetensors'?"),
    (on_the_tiny_target(quantization="fp88"), "did you mean 'fp8'?"),
    (on_the_tiny_target(max_model_len=5000), "max_model_len (5000) is greater than"),
    (on_the_tiny_target(gpu_memory_utilization=1.5), "gpu_memory_utilization"),
    (on_the_tiny_target(max_num_batched_tokens=4, max_num_seqs=8), "max_num_batched_tokens"),
    (on_the_tiny_target(attention_backend="TRITON_MLA"), "TRITON_MLA is not valid"),
    (on_the_tiny_target("drafter", attention_backend="TRITON_MLA"), "TRITON_MLA is not valid"),
    (on_the_tiny_target(kv_cache_dtype="nvfp4"), "No valid attention backend"),
    (on_the_tiny_target(block_size=7), "No valid attention backend"),
    (
        on_the_tiny_target(tool_parser_plugin="/absent/mine.py"),
        "tool_parser_plugin /absent/mine.py does not exist",
    ),
    (drafted_by("dflash", attention_backend="ROCM_AITER_UNIFIED_ATTN"), "non-causal attention not supported"),
    (drafted_by("eagle3", attention_backend="TRITON_ATN"), "did you mean 'TRITON_ATTN'?"),
    (drafted_by("eagle3", kv_cache_dtype="fp88"), "did you mean 'fp8'?"),
    (on_the_tiny_target(quantization="humming"), "not supported in rocm"),
    (
        {"model": TARGET, "speculation": {"method": "ngram", "prompt_lookup_min": 9, "prompt_lookup_max": 2}},
        "prompt_lookup_min",
    ),
    ({"model": TARGET, "speculation": {"model": TRAINED["mtp"].target}}, "would run only its MTP head"),
    ({"model": TARGET, "speculation": {"draft_sample_method": "greed"}}, "did you mean 'greedy'?"),
]


@pytest.fixture(scope="module")
def particular(tmp_path_factory):
    folder = tmp_path_factory.mktemp("configs")

    def qwen(method, engine_args=None, **speculation):
        arguments = published.pair_arguments(folder, "dense", method, **speculation)
        return arguments | {"target": {"tensor_parallel_size": 2, "engine_args": engine_args or {}}}

    def drafting(name, method, drafter, **more):
        speculation = {"method": method, "model": drafter.save(folder / name)}
        return {"model": TARGET, "speculation": speculation, **more}

    glm = published.QWEN3_8B | {"architectures": ["Glm4ForCausalLM"], "model_type": "glm4", "pad_token_id": 0}
    one_layer = {"architectures": ["Eagle3DeepseekV2ForCausalLM"], "num_hidden_layers": 1}
    deepseek = published.DEEPSEEK_V3 | {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    latent = published.save(
        deepseek | one_layer | {"model_type": "kimi_k2"}, folder / "latent", weight_bytes=2
    )
    adapters = {"enable_lora": True, "max_loras": 4}
    own_sizes = {"compilation_config": {"decode_cudagraph_capture_request_sizes": list(range(1, 65))}}
    cases = {index: arguments for index, (arguments, _) in enumerate(REFUSED)}
    cases |= {
        "fixed": qwen("eagle3", num_speculative_tokens=7),
        "auto": qwen("eagle3"),
        "adapters": qwen("dflash", adapters),
        "an adapter count for each graph": qwen("eagle3", adapters | {"specialize_active_lora": True}),
        "draft model": qwen("draft_model"),
        "a smaller largest graph": qwen("eagle3", {"max_cudagraph_capture_size": 256}),
        "adaptive": qwen("dspark", enable_adaptive_verification=True),
        "own sizes": qwen("eagle3", own_sizes),
        "experts on a cpu": published.pair_arguments(folder, "mixture of experts", "none")
        | {"hardware": "cpu"},
        "sleep": qwen("eagle3", {"enable_sleep_mode": True}),
        "a parser and no tokenizer": qwen("eagle3", {"reasoning_parser": "qwen3"}),
        "mamba": qwen("draft_model") | {"model": published.save(published.MAMBA_HYBRID, folder / "mamba")},
        "no inner layers": qwen("eagle3") | {"model": published.save(glm, folder / "glm")},
        "latent attention": {
            "model": published.save(deepseek, folder / "deepseek"),
            "speculation": {"method": "eagle3", "model": latent},
        },
        "on a cpu": drafted_by("eagle3") | {"hardware": "cpu"},
        "on an h100": drafted_by("dflash") | {"hardware": "cuda"},
        "eager": qwen("eagle3", {"enforce_eager": True}),
        "aiter": qwen("eagle3", {"attention_backend": "ROCM_AITER_FA", "moe_backend": "aiter"}),
        "unused norm": drafting("a", "eagle3", layouts.eagle3_with_layers().adding("input_norm.weight", 192)),
        "parallel eagle": drafting("b", "eagle3", layouts.eagle3_with_layers().adding("mask_hidden", 1, 192)),
        "unknown tensor": drafting("c", "dflash", layouts.dflash().adding("gate.weight", 64)),
        "missing norm": drafting("d", "eagle3", layouts.eagle3_with_layers(norm_before_fc=True)),
        "wrong shape": drafting("e", "eagle3", layouts.eagle3_with_layers(intermediate_size=256)),
        "norm turned off": drafting(
            "f", "eagle3", layouts.eagle3_with_layers(norm_before_fc=False).adding("input_norm.weight", 192)
        ),
        "first eagle": drafting("g", "eagle", layouts.first_eagle()),
    }
    for name, (method, make) in layouts.PUBLISHED.items():
        cases[name] = drafting(name, method, make(), placement="disaggregated")
    for method, pair in TRAINED.items():
        cases[method] = {"model": pair.target, "speculation": {"method": method, "model": pair.drafter}}
    return cases, answers(cases)


def problems(particular, case):
    return [problem for answer in particular[1][case].values() for problem in answer.findings.problems]


@pytest.mark.parametrize("index", range(len(REFUSED)), ids=[message[-30:] for _, message in REFUSED])
def test_what_vllm_would_refuse_is_refused_with_its_cause(particular, index):
    (problem,) = problems(particular, index)
    assert REFUSED[index][1] in problem


def test_graphs_are_counted_for_adapters_and_for_a_colocated_drafter(particular):
    graphs = {case: found["Target"].graphs for case, found in particular[1].items()}
    each_pass = 2 * 36 + 1
    assert graphs["fixed"].full == 48  # vLLM's own sizes
    assert 150 < graphs["auto"].full <= 200
    assert graphs["eager"].full == 0
    for case in (
        "adapters",
        "an adapter count for each graph",
        "draft model",
        "a smaller largest graph",
        "adaptive",
    ):
        assert 0 < graphs[case].full <= 200, case
        assert graphs[case].full * each_pass < graphs[case].all_reduces < TABLE, case
    assert graphs["adapters"].full % 2 == 0
    # Its 28 layers, run up to six times in a graph, leave the target fewer than a small head does.
    assert graphs["draft model"].full < graphs["auto"].full
    assert graphs["draft model"].all_reduces > 2 * graphs["auto"].all_reduces


def test_the_operators_own_graph_sizes_stand_with_a_warning(particular):
    answer = particular[1]["own sizes"]["Target"]
    assert (answer.graphs.full, answer.findings.problems) == (64 * 8, [])
    assert "512 full graphs" in answer.findings.advice[0]


def test_a_model_that_the_cpu_platform_cannot_run_is_refused_there(particular):
    (problem,) = problems(particular, "experts on a cpu")
    assert problem == "hardware: cpu cannot run a mixture of experts; serve this model on a GPU"


@pytest.mark.parametrize("case", ["aiter", "sleep", "a parser and no tokenizer"])
def test_what_this_machine_lacks_is_no_reason_to_refuse(particular, case):
    assert problems(particular, case) == []
    assert particular[1][case]["Target"].graphs.full > 0


def test_a_drafter_with_latent_attention_is_judged_by_its_tensors_without_the_gpus_kernels(particular):
    """This one's only tensor is a placeholder."""
    (problem,) = problems(particular, "latent attention")
    assert "'weights'" in problem


def test_a_mamba_target_has_graphs_of_one_length_as_vllm_demands(particular):
    assert particular[1]["mamba"]["Target"].graphs.full <= 64


def test_a_target_that_does_not_give_out_its_layers_is_refused_a_drafter_that_reads_them(particular):
    (problem,) = problems(particular, "no inner layers")
    assert "Glm4ForCausalLM does not give out; use draft_model" in problem


@pytest.mark.parametrize(
    "case", [*layouts.PUBLISHED, *TRAINED, "first eagle", "norm turned off", "on a cpu", "on an h100"]
)
def test_a_layout_that_serves_passes_every_check(particular, case):
    headers = review(Pair.open(parse_config(particular[0][case]), Path()))
    assert (headers.problems, headers.skipped, problems(particular, case)) == ([], {}, [])
    assert [
        answer.findings.skipped for answer in particular[1][case].values() if answer.findings.skipped
    ] == []
    assert case == "mtp" or any("drafter weights" in a.findings.passed for a in particular[1][case].values())


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("unused norm", "vLLM would load it without input_norm.weight"),
        ("parallel eagle", "vLLM would load it without mask_hidden"),
        ("unknown tensor", "gate"),
        ("missing norm", "tensors are missing: input_norm.weight"),
        ("wrong shape", "vLLM cannot load it"),
    ],
)
def test_a_drafter_that_would_not_load_whole_is_refused(particular, case, message):
    (problem,) = problems(particular, case)
    assert problem.startswith("speculation.model: ")
    assert message in problem


def test_check_lists_each_engine_even_without_weights(tmp_path):
    arguments = published.pair_arguments(tmp_path, "dense", "dflash")
    arguments |= {"hardware": ["mi355x", "cuda"], "placement": "disaggregated"}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(arguments))
    result = CliRunner().invoke(app, ["check", str(tmp_path / "config.yaml"), "--json"])
    report = json.loads(result.stdout)
    assert (result.exit_code, ["holds no weights" in each for each in report["problems"]]) == (
        1,
        [True, True],
    )
    assert [(each["deployment"], each["hardware"]) for each in report["engines"]] == [
        ("Target-mi355x", "mi355x"),
        ("Target-cuda", "cuda"),
        ("Drafter", "mi355x"),
    ]
    assert all(0 < each["full_graphs"] <= 200 for each in report["engines"])


def test_the_builder_refuses_a_misspelt_option_for_a_model_that_only_its_nodes_have():
    arguments = {"model": "/on/the/nodes/only", "hardware": "mi300x"}
    with pytest.raises(foredraft.DeployError, match="did you mean 'max_model_len'"):
        foredraft.build(arguments | {"target": {"engine_args": {"max_modl_len": 512}}})
    files = {"chat_template": "/on/the/nodes/chat.jinja", "tool_parser_plugin": "/on/the/nodes/mine.py"}
    files |= {"tool_call_parser": "mine", "enable_auto_tool_choice": True}
    assert foredraft.build(arguments | {"target": {"engine_args": files}}) is not None


_DRAFTER_SETTINGS = """
import json, pickle, sys
from foredraft.engine.preview import checks
from foredraft.engine.launch.configuration import configure_drafter
config = configure_drafter(pickle.load(sys.stdin.buffer), on_cpu=False)
backend, cache = config.attention_config.backend, config.cache_config
print(json.dumps([config.model_config.max_model_len, backend.name, cache.kv_cache_memory_bytes]))
"""


def test_a_drafter_follows_its_target_and_takes_the_cache_that_the_plan_gives_it(tmp_path):
    drafter = published.drafter_for(published.QWEN3_8B, "dflash")
    arguments = {
        "model": published.save(published.QWEN3_8B, tmp_path / "target", 16 * GIB),
        "hardware": "mi300x",
        "placement": "disaggregated",
        "speculation": {"method": "dflash", "model": published.save(drafter, tmp_path / "drafter", 2 * GIB)},
        "target": {"engine_args": {"max_model_len": 4096, "attention_backend": "TRITON_ATTN"}},
        "drafter": {"gpus": 0.5, "min_replicas": 2},
    }
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(arguments))
    plan = CliRunner().invoke(app, ["plan", str(tmp_path / "config.yaml"), "--nodes", "mi300x", "--json"])
    planned = json.loads(plan.stdout)["deployments"][1]["memory_per_gpu"]
    printed = subprocess.check_output(
        [sys.executable, "-c", _DRAFTER_SETTINGS],
        input=pickle.dumps(Pair.open(parse_config(arguments), Path())),
        env=os.environ | cpu_environment(1) | {PLATFORM_VARIABLE: "mi300x", "VLLM_CACHE_ROOT": str(tmp_path)},
    )
    assert json.loads(printed.splitlines()[-1]) == [4096, "TRITON_ATTN", planned["kv_bytes"]]
    logits = 1024 * 15 * 151_936 * 2
    assert plan.exit_code == 0
    assert 2 * (planned["weight_bytes"] + planned["kv_bytes"] + 2 * logits + 3 * GIB) < 0.9 * 192 * GIB
