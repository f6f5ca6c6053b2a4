"""LoRA adapters on real engines. The expected tokens are Transformers', with the adapter merged in."""

import contextlib
import json
import random
import shutil
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest
import yaml
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer
from typer.testing import CliRunner

from foredraft.cli.main import app
from foredraft.cluster.config import parse_config
from foredraft.cluster.errors import DeployError
from foredraft.drafters.checkpoints import pair as pairs
from tests.engines.lab import shuffled_lengths
from tests.engines.standin import GPU_DEFAULTS
from tests.support import language
from tests.support.adapters import EVERYTHING, LINEAR, decode_greedily, make_adapter, merged_model
from tests.support.drafting import ON_GPU
from tests.support.models import TRAINED, Pair
from tests.support.serving import read_trace, wait_for

pytestmark = pytest.mark.engine

TOKENS = 20
GREEDY = {"max_tokens": TOKENS, "temperature": 0}
BASE = "base"
SETTINGS = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
GEMMA = TRAINED["gemma4_mtp"].target  # vLLM lets no adapter change its embedding
NAMES = (BASE, "a", "b")
# The longest takes two chunks, and fills two blocks of the cache.
TEXTS = [language.sample(topic, n, random.Random(n)) for topic, n in zip("ACB", (4, 19, 70), strict=True)]
OPTIONS = {
    "served_model_name": BASE,
    "enable_lora": True,
    "enable_lora_embedding_modules": True,
    "max_loras": 2,
    "max_num_seqs": 9,
}


@dataclass
class Adapted:
    """A target's adapters as engine options, with prompts and each name's replies to them."""

    options: dict
    prompts: list
    expected: dict


@pytest.fixture(scope="module")
def adapted(tiny, tmp_path_factory):
    """`a` changes every kind of layer. `b` has another rank, and changes only a part of each fused layer."""

    @cache
    def make(target):
        folder = tmp_path_factory.mktemp("adapters")
        size = 0.2 if target == tiny.target else 1  # a model that was never trained is easier to change
        modules = LINEAR if target == GEMMA else EVERYTHING
        adapters = {
            BASE: None,
            "a": make_adapter(folder / "a", target, modules, rank=16, strength=0.6 * size, seed=1),
            "b": make_adapter(
                folder / "b", target, ("q_proj", "v_proj", "up_proj"), rank=3, strength=1.5 * size
            ),
        }
        prompts = AutoTokenizer.from_pretrained(target)(TEXTS, add_special_tokens=False).input_ids
        expected = {}
        for name, adapter in adapters.items():
            model = merged_model(target, adapter)
            expected[name] = [decode_greedily(model, prompt, TOKENS) for prompt in prompts]
        assert expected[BASE] != expected["a"] != expected["b"] != expected[BASE]
        # `a` does not get the first slot, in which vLLM also looks up the tokens that have no adapter.
        entries = [{"name": "b", "path": str(adapters["b"])}, f"a={adapters['a']}"]
        return Adapted(OPTIONS | {"lora_modules": entries}, prompts, expected)

    return make


def ask_all_at_once(engine, prompts, **options):
    """Each name's replies to the prompts. Neighbours in the batch have different names."""
    asks = [engine.ask(prompt, model=name, **GREEDY | options) for prompt in prompts for name in NAMES]
    replies = engine.together(asks)
    return {name: replies[index :: len(NAMES)] for index, name in enumerate(NAMES)}


def tokens_of(replies):
    return {name: [reply.token_ids for reply in its_replies] for name, its_replies in replies.items()}


def accepted_in(replies):
    return sum(reply.acceptance.accepted for reply in replies)


@contextlib.contextmanager
def started(lab, placement, ranks=1, pair=None, speculation=None, **options):
    """A target, with its drafter connected if that is remote."""
    with contextlib.ExitStack() as stack:
        target = lab.engine(placement, ranks, pair=pair, speculation=speculation, **options)
        engine = stack.enter_context(target)
        if placement == "disaggregated":
            engine.use(stack.enter_context(lab.drafter(pair, speculation)))
        yield engine


class TestWithADraftModel:
    """One engine, whose Llama is replayed."""

    @pytest.fixture(scope="class")
    def case(self, adapted, tiny):
        return adapted(tiny.target)

    @pytest.fixture(scope="class")
    def engine(self, lab, case):
        with lab.engine(
            "colocated", worker_cls="tests.engines.replaying.ReplayingWorker", **case.options
        ) as engine:
            yield engine

    def test_a_mixed_batch_gives_each_name_its_own_tokens(self, engine, case):
        replies = ask_all_at_once(engine, case.prompts)
        assert tokens_of(replies) == case.expected
        assert accepted_in(replies[BASE]) > accepted_in(replies["a"])

    def test_a_replayed_pass_follows_the_adapter_of_each_request(self, engine, case):
        for name in (BASE, "a", "b", BASE):  # alone, so that all have the same shapes
            (reply,) = engine.generate(case.prompts[:1], model=name, **GREEDY)
            assert reply.token_ids == case.expected[name][0]
        assert ON_GPU or engine.call("is_replaying")

    def test_a_cached_prompt_serves_only_the_name_that_computed_it(self, engine, case):
        cached = []
        for name in (*NAMES, *NAMES):
            (reply,) = engine.generate(case.prompts[-1:], model=name, cache_salt="fresh", **GREEDY)
            assert reply.token_ids == case.expected[name][-1]
            cached.append(reply.raw["usage"]["prompt_tokens_details"]["cached_tokens"])
        assert cached == [0, 0, 0, 64, 64, 64]

    def test_the_request_span_names_the_adapter(self, engine, case):
        named = []
        for name in (BASE, "b"):
            (reply,) = engine.generate(case.prompts[:1], model=name, **GREEDY)
            (span,) = [span for span in read_trace(engine.traces, reply.trace_id) if span.name == "request"]
            named.append((span.attributes.get("adapter"), span.attributes["gen_ai.response.model"]))
        assert named == [(None, BASE), ("b", "b")]

    def test_a_seed_gives_the_same_tokens_at_any_proposal_length(self, engine, case):
        seeded = {"temperature": 0.9, "seed": 3}
        with shuffled_lengths(engine, 0):
            plain = ask_all_at_once(engine, case.prompts, **seeded)
        with shuffled_lengths(engine, 0, 1, 3):
            speculated = ask_all_at_once(engine, case.prompts, **seeded)
        assert tokens_of(speculated) == tokens_of(plain) != case.expected
        assert accepted_in(plain["b"]) == 0 < accepted_in(speculated["b"])


def test_the_status_counts_what_vllm_counts_for_each_name_with_a_remote_head(lab, adapted):
    """vLLM runs this target on Transformers, so its tokens also test `engine/worker/adapters.py`."""
    pair = TRAINED["eagle3"]
    case = adapted(pair.target)
    unexported = {"directory": None}
    speculation = {"method": "eagle3"}
    with started(lab, "disaggregated", 1, pair, speculation, tracing=unexported, **case.options) as engine:
        replies = ask_all_at_once(engine, case.prompts)
        assert tokens_of(replies) == case.expected
        replies["b"] += engine.generate(case.prompts[:1], model="b", **GREEDY)
        status, _ = engine.run(engine.post({"model": "c", "prompt": "x"}))
        assert status == 404
        expected = {
            name: {
                "requests": len(its_replies),
                "rounds": sum(reply.acceptance.rounds for reply in its_replies),
                "proposed": sum(reply.acceptance.proposed for reply in its_replies),
                "accepted": accepted_in(its_replies),
            }
            for name, its_replies in replies.items()
        }
        wait_for(lambda: engine.hosted.status().model_dump()["adapters"] == expected, 5, f"{expected}")
    assert expected[BASE]["accepted"] > expected["a"]["accepted"] > 0


def configure(lab, **engine_args):
    """vLLM's configuration of a target, as both a replica and `foredraft check` build it."""
    from foredraft.engine.launch.configuration import configure_target

    config = lab.config("colocated", enable_lora=True, **engine_args)
    _, vllm_config = configure_target(pairs.Pair.open(config, Path()), on_cpu=not ON_GPU)
    return vllm_config


# Each has how the adapter is made, what is then done to its folder, and a part of the message.
FAULTS = {
    "no folder": ({}, shutil.rmtree, "does not exist"),
    "no settings": ({}, lambda folder: (folder / SETTINGS).unlink(), f"holds no {SETTINGS}"),
    "damaged settings": ({}, lambda folder: (folder / SETTINGS).write_text("[]"), f"cannot read {SETTINGS}"),
    "no weights": ({}, lambda folder: (folder / WEIGHTS).unlink(), "is missing"),
    "damaged weights": ({}, lambda folder: (folder / WEIGHTS).write_text("x"), "cut short or damaged"),
    "a high rank": ({"rank": 17}, None, "17 is over max_lora_rank, which is 16; set `max_lora_rank: 32`"),
    "one layer's high rank": ({"rank_pattern": {"q_proj": 40}}, None, "set `max_lora_rank: 64`"),
    "DoRA": ({"use_dora": True}, None, "does not yet support DoRA"),
    "a head": ({"modules": ("lm_head",)}, None, "set `enable_lora_embedding_modules: true`"),
    "an embedding": ({"modules": ("embed_tokens",)}, None, "set `enable_lora_embedding_modules: true`"),
    "a narrower model's": ({}, lambda folder: halve_widths(folder / WEIGHTS), "size of 32 for model.layers"),
}


def halve_widths(path):
    matrices = load_file(path)
    for name, matrix in matrices.items():
        if ".lora_A." in name:
            matrices[name] = matrix[:, :32].clone()
    save_file(matrices, path)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_adapter_is_refused_before_the_model_loads(lab, tiny, tmp_path, fault):
    options, damage, message = FAULTS[fault]
    sound = make_adapter(tmp_path / "sound", tiny.target)
    faulty = make_adapter(tmp_path / "faulty", tiny.target, **options)
    if damage:
        damage(faulty)
    with pytest.raises(DeployError) as refusal:
        configure(lab, max_num_seqs=4, lora_modules=[f"a={sound}", f"b={faulty}"])
    (problem,) = str(refusal.value).splitlines()
    assert problem.startswith("target.engine_args: lora_modules: adapter 'b': ")
    assert message in problem


@pytest.mark.skipif(ON_GPU, reason="it is about the CPU platform")
def test_a_cpu_takes_long_proposals_with_adapters_by_default(lab, tiny):
    from foredraft.engine.launch.configuration import configure_target

    speculation = {"method": "ngram", "num_speculative_tokens": 15}
    target = {"engine_args": {"enable_lora": True}}
    config = parse_config({"model": tiny.target, "speculation": speculation, "target": target})
    _, vllm_config = configure_target(pairs.Pair.open(config, Path()), on_cpu=True)
    assert vllm_config.scheduler_config.max_num_seqs == 32


@pytest.mark.skipif(ON_GPU, reason="it is about the CPU platform")
def test_a_cpu_refuses_narrow_adapters(lab):
    with pytest.raises(ValueError, match="leave lora_dtype out"):
        configure(lab, max_num_seqs=4, lora_dtype="bfloat16")


def problems_of_check(folder, arguments, **engine_args):
    path = folder / "config.yaml"
    target = {"engine_args": {"enable_lora": True, **engine_args}}
    path.write_text(yaml.safe_dump(arguments | {"target": target}))
    result = CliRunner().invoke(app, ["check", str(path), "--offline", "--json"])
    return json.loads(result.stdout)["problems"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("speculation", "engine_args", "message"),
    [
        ({"enable_adaptive_verification": True}, {}, "remove speculation.enable_adaptive_verification"),
        ({}, {"max_num_batched_tokens": 1024}, "with enable_lora, max_num_batched_tokens must"),
    ],
)
def test_check_gives_the_cause_of_what_vllm_refuses_on_a_gpu(tmp_path, speculation, engine_args, message):
    pair = TRAINED["dspark"]
    speculation = {"method": "dspark", "model": pair.drafter, **speculation}
    arguments = {"model": pair.target, "speculation": speculation, "hardware": "mi300x"}
    (problem,) = problems_of_check(tmp_path, arguments, **engine_args)
    assert message in problem


@pytest.mark.long
def test_check_lists_each_faulty_adapter(tmp_path, tiny):
    arguments = {"model": tiny.target, "speculation": "none", "hardware": "cpu"}
    problems = problems_of_check(tmp_path, arguments, lora_modules=["a=./absent", f"b={tiny.drafter}"])
    assert len(problems) == 2
    assert "'./absent' does not exist" in problems[0]
    assert f"holds no {SETTINGS}" in problems[1]


@pytest.mark.long
def test_check_refuses_an_embeddings_adapter_where_the_models_class_takes_none(tmp_path):
    adapter = make_adapter(tmp_path / "a", GEMMA, ("embed_tokens",))
    arguments = {"model": GEMMA, "speculation": "none", "hardware": "cpu"}
    options = {"lora_modules": f"a={adapter}", "enable_lora_embedding_modules": True}
    (problem,) = problems_of_check(tmp_path, arguments, **options)
    assert "does not allow; merge it" in problem


WIDER = [
    ("plain", "draft_model", 1, {"max_loras": 1}),  # the adapters take turns in one slot
    ("colocated", "ngram", 1, {}),
    ("colocated", "suffix", 1, {"async_scheduling": True}),
    *[("colocated", method, 1, {}) for method in TRAINED],
    *[("disaggregated", method, 1, {}) for method in ("draft_model", "mtp", "dflash", "dspark")],
    ("colocated", "draft_model", 2, {}),
    ("colocated", "dflash", 2, {"fully_sharded_loras": True}),
    ("disaggregated", "eagle3", 2, {"async_scheduling": True}),
]


@pytest.mark.long
@pytest.mark.parametrize(("placement", "method", "ranks", "options"), WIDER, ids=str)
def test_no_way_of_drafting_changes_an_adapters_tokens(lab, adapted, tiny, placement, method, ranks, options):
    pair = tiny if method == "draft_model" else TRAINED.get(method, Pair(TRAINED["eagle3"].target, None))
    case = adapted(pair.target)
    with started(lab, placement, ranks, pair, {"method": method}, **case.options | options) as engine:
        engine.take_over_lengths()  # `ngram` would be trimmed by measured times
        replies = ask_all_at_once(engine, case.prompts)
    assert tokens_of(replies) == case.expected
    assert (accepted_in(replies["b"]) > 0) == (placement != "plain")


@pytest.mark.long
@pytest.mark.skipif(ON_GPU, reason="there vLLM refuses adaptive verification with adapters")
def test_proposals_that_a_confidence_head_shortens_keep_their_adapters(lab, adapted):
    pair = TRAINED["dspark"]
    case = adapted(pair.target)
    speculation = {"method": "dspark", "enable_adaptive_verification": True}
    with started(lab, "colocated", 1, pair, speculation, **case.options) as engine:
        engine.take_over_lengths()
        engine.set_prices(draft_pass=0, row=0.3)
        replies = ask_all_at_once(engine, case.prompts)
    assert tokens_of(replies) == case.expected
    counts = [reply.acceptance for reply in replies["b"]]
    assert accepted_in(replies["b"]) > 0
    assert sum(each.proposed for each in counts) < 3 * sum(each.rounds for each in counts)


@pytest.mark.long
@pytest.mark.skipif(ON_GPU, reason="the other tests start on the real one")
@pytest.mark.parametrize("placement", ["colocated", "disaggregated"])
def test_adapters_survive_a_gpus_start_and_its_graphs(lab, adapted, placement):
    from foredraft.engine.launch.graphs import count_graphs

    pair = TRAINED["eagle3"]
    case = adapted(pair.target)
    graphs = {"cudagraph_mode": "FULL_DECODE_ONLY", "decode_cudagraph_capture_request_sizes": [4, 9]}
    options = case.options | GPU_DEFAULTS | {"compilation_config": graphs, "async_scheduling": True}
    with started(lab, placement, 1, pair, {"method": "eagle3"}, **options) as engine:
        replies = ask_all_at_once(engine, case.prompts)
        report = engine.call("report")
        counted = count_graphs(engine.hosted.engine.vllm_config, is_drafter=False)
    assert tokens_of(replies) == case.expected
    assert report["captured"]["target"] == counted.full == 8  # two each of sizes, lengths and adapter counts
    assert report["replayed"]["target"] > 0
