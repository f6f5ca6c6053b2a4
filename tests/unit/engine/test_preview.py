"""vLLM's real configuration for Instinct GPUs, built on this machine.

Importing vLLM takes seconds, so each fixture puts all of its questions to one process for each kind of GPU.
A *case* is the `args` of one application, and each has an answer for each of its deployments.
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

from foredraft.cli.main import app
from foredraft.cluster.config import parse_config
from foredraft.cluster.engine_settings import Trimming
from foredraft.cluster.placement.pools import deployment_specs
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.checkpoints.review import review
from foredraft.engine.plugins import PLATFORM_VARIABLE, cpu_environment
from foredraft.engine.preview import Question, preview
from tests.support import layouts, published
from tests.support.models import CHECKPOINTS, TRAINED

pytestmark = pytest.mark.engine

GIB = 1 << 30
MOST_FULL_GRAPHS = 200
ALL_REDUCE_BUFFERS = 65_536  # in the table of vLLM's custom all-reduce
TINY_TARGET = str(CHECKPOINTS / "target")


class Previewed:
    """Named cases with vLLM's answers. A case that names no hardware is put to an MI300X."""

    def __init__(self, cases):
        self.cases = cases
        names = []
        questions = []
        for name, arguments in cases.items():
            config = parse_config({"hardware": "mi300x"} | arguments)
            pair = Pair.open(config, Path(), offline=True)
            for spec in deployment_specs(config, []):
                names.append(name)
                questions.append(Question(pair, spec))

        self._answers = {name: {} for name in cases}
        for name, question, answer in zip(names, questions, preview(questions), strict=True):
            assert answer.findings.crashed == {}, name
            self._answers[name][question.spec.name] = answer

    def answers(self, case):
        return list(self._answers[case].values())

    def target(self, case):
        return self._answers[case]["Target"]

    def problems(self, case):
        return [problem for answer in self.answers(case) for problem in answer.findings.problems]


# Every method, in every placement, on each kind of large target


def every_combination():
    hosted_methods = ("draft_model", "mtp", "eagle3", "dflash", "dspark")
    combinations = [("dense", "gemma4_mtp", "colocated")]
    for kind in published.TARGETS:
        for method in ("none", "ngram", "suffix", "eagle"):
            combinations.append((kind, method, "colocated"))
        for method in hosted_methods:
            combinations.append((kind, method, "colocated"))
            combinations.append((kind, method, "disaggregated"))
    return combinations


@pytest.fixture(scope="module", params=["mi300x", "mi355x"])
def combinations(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("configs")
    cases = {}
    for kind, method, placement in every_combination():
        arguments = published.pair_arguments(folder, kind, method)
        arguments |= {"hardware": request.param, "placement": placement}
        arguments["target"] = {"tensor_parallel_size": 2}
        cases[kind, method, placement] = arguments
    return Previewed(cases)


@pytest.mark.parametrize("case", every_combination(), ids=" ".join)
def test_every_method_and_placement_is_accepted_under_auto_within_the_graph_budget(combinations, case):
    answers = combinations.answers(case)
    assert len(answers) == (2 if "disaggregated" in case else 1)
    for answer in answers:
        assert answer.findings.problems == []
        assert answer.findings.advice == []
        assert "vLLM configuration" in answer.findings.passed
        assert 0 < answer.graphs.full <= MOST_FULL_GRAPHS
        assert answer.graphs.all_reduces < ALL_REDUCE_BUFFERS
    target_graphs = combinations.target(case).graphs
    assert target_graphs.all_reduces > target_graphs.full


# Particular cases, which share one fixture


def target_options(**engine_args):
    return {"model": TINY_TARGET, "target": {"engine_args": engine_args}}


def drafter_options(**engine_args):
    return {
        "model": TINY_TARGET,
        "placement": "disaggregated",
        "speculation": {"model": TRAINED["eagle3"].drafter},
        "drafter": {"engine_args": engine_args},
    }


def speculating(**speculation):
    return {"model": TINY_TARGET, "speculation": speculation}


def drafted_by(method, **speculation):
    return speculating(method=method, model=TRAINED[method].drafter, **speculation)


# Each case, with a part of the one problem that it must have.
REFUSED = {
    "a target's option": (
        target_options(max_modl_len=512),
        "target.engine_args: unknown option 'max_modl_len'; did you mean 'max_model_len'?",
    ),
    "a drafter's option": (
        drafter_options(max_num_seq=4),
        "drafter.engine_args: unknown option 'max_num_seq'; did you mean 'max_num_seqs'?",
    ),
    "dtype": (target_options(dtype="bfloat61"), "did you mean 'bfloat16'?"),
    "cache type": (target_options(kv_cache_dtype="fp88"), "did you mean 'fp8'?"),
    "backend": (target_options(attention_backend="TRITON_ATN"), "did you mean 'TRITON_ATTN'?"),
    "reasoning parser": (target_options(reasoning_parser="qwen33"), "did you mean 'qwen3'?"),
    "tool parser": (
        target_options(enable_auto_tool_choice=True, tool_call_parser="hermez"),
        "did you mean 'hermes'?",
    ),
    "a nested key": (
        target_options(compilation_config={"cudagraph_mod": "NONE"}),
        "did you mean 'cudagraph_mode'?",
    ),
    "a dotted key": (
        target_options(**{"compilation_config.pass_config.fuse_norm_quantt": True}),
        "'fuse_norm_quant'?",
    ),
    "load format": (target_options(load_format="safetensor"), "did you mean 'safetensors'?"),
    "quantisation": (target_options(quantization="fp88"), "did you mean 'fp8'?"),
    "too long a context": (target_options(max_model_len=5000), "max_model_len (5000) is greater than"),
    "too much memory": (target_options(gpu_memory_utilization=1.5), "gpu_memory_utilization"),
    "too small a batch": (target_options(max_num_batched_tokens=4, max_num_seqs=8), "max_num_batched_tokens"),
    "a target's unfit backend": (target_options(attention_backend="TRITON_MLA"), "TRITON_MLA is not valid"),
    "a drafter's unfit backend": (drafter_options(attention_backend="TRITON_MLA"), "TRITON_MLA is not valid"),
    "a cache type without a backend": (target_options(kv_cache_dtype="nvfp4"), "No valid attention backend"),
    "a block size without a backend": (target_options(block_size=7), "No valid attention backend"),
    "an absent plugin": (
        target_options(tool_parser_plugin="/absent/mine.py"),
        "tool_parser_plugin /absent/mine.py does not exist",
    ),
    "a causal backend for a block": (
        drafted_by("dflash", attention_backend="ROCM_AITER_UNIFIED_ATTN"),
        "non-causal attention not supported",
    ),
    "a head's backend": (drafted_by("eagle3", attention_backend="TRITON_ATN"), "did you mean 'TRITON_ATTN'?"),
    "a head's cache type": (drafted_by("eagle3", kv_cache_dtype="fp88"), "did you mean 'fp8'?"),
    "another platform's quantisation": (target_options(quantization="humming"), "not supported in rocm"),
    "an empty range of n-grams": (
        speculating(method="ngram", prompt_lookup_min=9, prompt_lookup_max=2),
        "prompt_lookup_min",
    ),
    "a draft model with an MTP head": (
        speculating(model=TRAINED["mtp"].target),
        "would run only its MTP head",
    ),
    "draft sampling": (speculating(draft_sample_method="greed"), "did you mean 'greedy'?"),
}


def qwen3_8b(folder, method, engine_args=None, **speculation):
    arguments = published.pair_arguments(folder, "dense", method, **speculation)
    return arguments | {"target": {"tensor_parallel_size": 2, "engine_args": engine_args or {}}}


def graph_cases(folder):
    adapters = {"enable_lora": True, "max_loras": 4}
    own_sizes = {"compilation_config": {"decode_cudagraph_capture_request_sizes": list(range(1, 65))}}
    mamba = published.save(published.MAMBA_HYBRID, folder / "mamba")
    return {
        "fixed": qwen3_8b(folder, "eagle3", num_speculative_tokens=7),
        "auto": qwen3_8b(folder, "eagle3"),
        "eager": qwen3_8b(folder, "eagle3", {"enforce_eager": True}),
        "adapters": qwen3_8b(folder, "dflash", adapters),
        "a graph for each adapter count": qwen3_8b(
            folder, "eagle3", adapters | {"specialize_active_lora": True}
        ),
        "draft model": qwen3_8b(folder, "draft_model"),
        "a smaller largest graph": qwen3_8b(folder, "eagle3", {"max_cudagraph_capture_size": 256}),
        "adaptive": qwen3_8b(folder, "dspark", enable_adaptive_verification=True),
        "own sizes": qwen3_8b(folder, "eagle3", own_sizes, lookup=False, enable_adaptive_verification=False),
        "mamba": qwen3_8b(folder, "draft_model") | {"model": mamba},
    }


def proposal_cases(folder):
    chunked = published.save(published.QWEN3_8B | {"attention_chunk_size": 8192}, folder / "chunked")
    triton = {"attention_backend": "TRITON_ATTN"}
    remote = {"placement": "disaggregated"}
    return {
        "one length": qwen3_8b(folder, "eagle3", enable_adaptive_verification=False),
        "no lookup": qwen3_8b(folder, "eagle3", triton, lookup=False),
        "triton": qwen3_8b(folder, "eagle3", triton),
        "probabilistic": qwen3_8b(folder, "eagle3", draft_sample_method="probabilistic"),
        "chunked": qwen3_8b(folder, "eagle3") | {"model": chunked},
        "a block": qwen3_8b(folder, "dflash", {"max_num_seqs": 64}),
        "a block and a full step": qwen3_8b(folder, "dflash", {"max_num_batched_tokens": 2048}),
        "overlap": qwen3_8b(folder, "draft_model") | remote | {"drafter": {"overlap": True}},
        "remote fp8": qwen3_8b(folder, "draft_model", quantization="fp8") | remote,
    }


def cases_that_need_what_is_not_here(folder):
    deepseek = published.DEEPSEEK_V3 | {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    latent_head = deepseek | {
        "architectures": ["Eagle3DeepseekV2ForCausalLM"],
        "model_type": "kimi_k2",
        "num_hidden_layers": 1,
    }
    latent_folder = published.save(latent_head, folder / "latent", weight_bytes=2)
    return {
        "aiter": qwen3_8b(folder, "eagle3", {"attention_backend": "ROCM_AITER_FA", "moe_backend": "aiter"}),
        "sleep": qwen3_8b(folder, "eagle3", {"enable_sleep_mode": True}),
        "a parser and no tokenizer": qwen3_8b(folder, "eagle3", {"reasoning_parser": "qwen3"}),
        "latent attention": {
            "model": published.save(deepseek, folder / "deepseek"),
            "speculation": {"method": "eagle3", "model": latent_folder},
        },
    }


def unrunnable_cases(folder):
    glm = published.QWEN3_8B | {"architectures": ["Glm4ForCausalLM"], "model_type": "glm4", "pad_token_id": 0}
    experts = published.pair_arguments(folder, "mixture of experts", "none")
    return {
        "experts on a cpu": experts | {"hardware": "cpu"},
        "no inner layers": qwen3_8b(folder, "eagle3") | {"model": published.save(glm, folder / "glm")},
    }


def layout_cases(folder):
    eagle3 = layouts.eagle3_with_layers
    drafters = {
        "unused norm": ("eagle3", eagle3().with_tensor("input_norm.weight", 192)),
        "parallel eagle": ("eagle3", eagle3().with_tensor("mask_hidden", 1, 192)),
        "unknown tensor": ("dflash", layouts.dflash().with_tensor("gate.weight", 64)),
        "missing norm": ("eagle3", eagle3(norm_before_fc=True)),
        "wrong shape": ("eagle3", eagle3(intermediate_size=256)),
        "norm turned off": ("eagle3", eagle3(norm_before_fc=False).with_tensor("input_norm.weight", 192)),
        "first eagle": ("eagle", layouts.first_eagle()),
    }
    cases = {
        "on a cpu": drafted_by("eagle3") | {"hardware": "cpu"},
        "on an h100": drafted_by("dflash") | {"hardware": "cuda"},
    }
    for name, (method, drafter) in drafters.items():
        cases[name] = speculating(method=method, model=drafter.save(folder / name))
    for name, (method, make) in layouts.PUBLISHED.items():
        cases[name] = speculating(method=method, model=make().save(folder / name))
        cases[name]["placement"] = "disaggregated"
    for method, pair in TRAINED.items():
        cases[method] = {"model": pair.target, "speculation": {"method": method, "model": pair.drafter}}
    return cases


@pytest.fixture(scope="module")
def previewed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("configs")
    cases = {name: arguments for name, (arguments, _message) in REFUSED.items()}
    cases |= graph_cases(folder)
    cases |= proposal_cases(folder)
    cases |= cases_that_need_what_is_not_here(folder)
    cases |= unrunnable_cases(folder)
    cases |= layout_cases(folder)
    return Previewed(cases)


@pytest.mark.parametrize("case", REFUSED)
def test_what_vllm_would_refuse_is_refused_with_its_cause(previewed, case):
    _arguments, message = REFUSED[case]
    (problem,) = previewed.problems(case)
    assert message in problem


@pytest.mark.parametrize(
    ("case", "longest", "looks_up", "why_one_length"),
    [
        ("auto", 15, True, None),
        ("remote fp8", 15, True, None),
        ("a block", 23, True, None),
        ("a block and a full step", 15, True, None),
        ("no lookup", 7, False, None),
        ("fixed", 7, True, "is a number"),
        ("one length", 15, True, "is false"),
        ("probabilistic", 7, False, "a seed's output"),
        ("triton", 15, True, "TRITON_ATTN"),
        ("chunked", 15, True, "chunked attention"),
        ("draft model", 15, True, "colocated draft model"),
        ("overlap", 15, True, "drafter.overlap"),
        ("adapters", 15, True, "LoRA"),
        ("eager", 15, True, "without full graphs"),
        ("mamba", 7, True, "adaptive verification is not used"),
    ],
)
def test_lookups_and_adaptive_verification_are_on_where_they_can_be_and_otherwise_there_is_a_reason(
    previewed, case, longest, looks_up, why_one_length
):
    assert previewed.problems(case) == []
    proposals = previewed.target(case).proposals
    assert (proposals.longest, proposals.why_no_lookup is None) == (longest, looks_up)
    if why_one_length is None:
        assert proposals.trimming is Trimming.ON_DEVICE
    else:
        assert why_one_length in proposals.why_not_trimmed


def test_the_number_of_graphs_follows_how_the_proposal_length_is_set(previewed):
    assert previewed.target("fixed").graphs.full == 82  # at its length and at 0
    assert previewed.target("auto").graphs.full == 32  # each takes any mix of lengths
    assert 150 < previewed.target("one length").graphs.full <= MOST_FULL_GRAPHS
    assert previewed.target("eager").graphs.full == 0


@pytest.mark.parametrize(
    "case",
    ["adapters", "a graph for each adapter count", "draft model", "a smaller largest graph", "adaptive"],
)
def test_graphs_and_their_all_reduces_stay_within_the_budget(previewed, case):
    graphs = previewed.target(case).graphs
    all_reduces_in_a_pass = 2 * published.QWEN3_8B["num_hidden_layers"] + 1
    assert 0 < graphs.full <= MOST_FULL_GRAPHS
    assert graphs.full * all_reduces_in_a_pass < graphs.all_reduces < ALL_REDUCE_BUFFERS


def test_each_graph_is_counted_with_adapters_and_without(previewed):
    assert previewed.target("adapters").graphs.full % 2 == 0


def test_a_colocated_draft_models_graphs_take_more_all_reduces_than_a_heads(previewed):
    """Its 28 layers run up to six times in a graph."""
    with_draft_model = previewed.target("draft model").graphs
    with_head = previewed.target("one length").graphs
    assert with_draft_model.all_reduces > 2 * with_head.all_reduces


def test_the_operators_own_graph_sizes_stand_with_a_warning(previewed):
    answer = previewed.target("own sizes")
    assert answer.graphs.full == 64 * 8
    assert answer.findings.problems == []
    assert "512 full graphs" in answer.findings.advice[0]


def test_a_mamba_target_has_graphs_of_one_length_as_vllm_demands(previewed):
    assert previewed.target("mamba").graphs.full <= 64


@pytest.mark.parametrize("case", ["aiter", "sleep", "a parser and no tokenizer"])
def test_what_this_machine_lacks_is_no_reason_to_refuse(previewed, case):
    assert previewed.problems(case) == []
    assert previewed.target(case).graphs.full > 0


def test_a_drafter_with_latent_attention_is_judged_by_its_tensors_without_the_gpus_kernels(previewed):
    (problem,) = previewed.problems("latent attention")
    assert "'weights'" in problem  # its only tensor, a placeholder


def test_a_model_that_the_cpu_platform_cannot_run_is_refused_there(previewed):
    (problem,) = previewed.problems("experts on a cpu")
    assert problem == "hardware: cpu cannot run a mixture of experts; serve this model on a GPU"


def test_a_target_that_does_not_give_out_its_layers_is_refused_a_drafter_that_reads_them(previewed):
    (problem,) = previewed.problems("no inner layers")
    assert "Glm4ForCausalLM does not give out; use draft_model" in problem


@pytest.mark.parametrize(
    "case", [*layouts.PUBLISHED, *TRAINED, "first eagle", "norm turned off", "on a cpu", "on an h100"]
)
def test_a_layout_that_serves_passes_every_check(previewed, case):
    findings = review(Pair.open(parse_config(previewed.cases[case]), Path()))
    for answer in previewed.answers(case):
        findings.include(answer.findings)
    assert findings.problems == []
    assert findings.skipped == {}
    if case != "mtp":  # whose weights are among the target's
        assert "drafter weights" in findings.passed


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
def test_a_drafter_that_would_not_load_whole_is_refused(previewed, case, message):
    (problem,) = previewed.problems(case)
    assert problem.startswith("speculation.model: ")
    assert message in problem


# A Drafter replica's own configuration

PRINT_DRAFTER_SETTINGS = """
import json, pickle, sys
from foredraft.engine.preview import checks  # prepares vLLM
from foredraft.engine.launch.configuration import configure_drafter

config = configure_drafter(pickle.load(sys.stdin.buffer), on_cpu=False)
settings = {
    "context": config.model_config.max_model_len,
    "backend": config.attention_config.backend.name,
    "kv_bytes": config.cache_config.kv_cache_memory_bytes,
}
print(json.dumps(settings))
"""


def drafter_settings_on_mi300x(arguments, cache_folder):
    environment = os.environ | cpu_environment(1)
    environment |= {PLATFORM_VARIABLE: "mi300x", "VLLM_CACHE_ROOT": str(cache_folder)}
    pair = Pair.open(parse_config(arguments), Path())
    printed = subprocess.check_output(
        [sys.executable, "-c", PRINT_DRAFTER_SETTINGS], input=pickle.dumps(pair), env=environment
    )
    return json.loads(printed.splitlines()[-1])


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
    assert plan.exit_code == 0
    _target, drafters = json.loads(plan.stdout)["deployments"]
    planned = drafters["memory_per_gpu"]

    settings = drafter_settings_on_mi300x(arguments, tmp_path)
    assert settings == {"context": 4096, "backend": "TRITON_ATTN", "kv_bytes": planned["kv_bytes"]}

    # Two such replicas fit on one GPU, each with two copies of its logits and 3 GiB for the runtime.
    logit_bytes = 1024 * 15 * drafter["vocab_size"] * 2  # requests, proposed tokens, 16 bits
    replica_bytes = planned["weight_bytes"] + planned["kv_bytes"] + 2 * logit_bytes + 3 * GIB
    assert 2 * replica_bytes < 0.9 * 192 * GIB
