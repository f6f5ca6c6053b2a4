"""vLLM's GPU start-up, graphs and asynchronous scheduling, on the stand-in for a GPU."""

import contextlib
import random
import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.engines.lab import shuffled_lengths
from tests.engines.standin import GPU_DEFAULTS, UNFUSED_WORKER
from tests.support import language
from tests.support.drafting import ON_GPU
from tests.support.models import TRAINED, Pair
from tests.support.serving import read_trace

pytestmark = [pytest.mark.engine, pytest.mark.skipif(ON_GPU, reason="the other tests start on the real one")]

GREEDY = {"max_tokens": 24, "temperature": 0}
# Three at once pad the graph for four, and the longest prompt takes two chunks.
PROMPTS = [language.sample(topic, n, random.Random(n)) for topic, n in zip("ACB", (4, 19, 60), strict=True)]
TARGET = TRAINED["eagle3"].target
PAIRS = TRAINED | dict.fromkeys(("none", "ngram", "suffix"), Pair(TARGET, None))
SIZES = {"max_num_seqs": 4, "compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY"}}
SIZES["compilation_config"]["decode_cudagraph_capture_request_sizes"] = [1, 2, 4]
REMOTE = ("draft_model", "mtp", "eagle3", "dflash", "dspark")


@pytest.fixture(scope="module")
def plain(lab):
    @cache
    def texts(target):
        with lab.engine("plain", pair=Pair(target, None)) as engine:
            return [reply.text for reply in engine.generate(PROMPTS, **GREEDY)]

    return texts


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """The draft model is the target with a little noise."""
    noisy = shutil.copytree(TARGET, tmp_path_factory.mktemp("models") / "drafter")
    weights = load_file(noisy / "model.safetensors")
    generator = torch.Generator().manual_seed(0)
    for weight in weights.values():
        weight += 0.02 * torch.randn(weight.shape, generator=generator)
    save_file(weights, noisy / "model.safetensors")
    return PAIRS | {"draft_model": Pair(TARGET, str(noisy))}


@contextlib.contextmanager
def started(lab, placement, method, pair, ranks=1, pool=None, **engine_args):
    """A target under `auto`, and its drafter if it is remote. They are not yet connected.

    It has one length a step, since Triton's interpreter is slow at adaptive verification. `test_lookup.py`
    has that, and lookups.
    """
    speculation = {"method": method, "num_speculative_tokens": "auto", "enable_adaptive_verification": False}
    options = {"pair": pair, "speculation": speculation, **GPU_DEFAULTS, **SIZES, **engine_args}
    pool = pool or {}
    with contextlib.ExitStack() as stack:
        target = lab.engine(placement, ranks, drafter=pool, async_scheduling=True, **options)
        engine = stack.enter_context(target)
        drafter = None
        if placement == "disaggregated":
            options["kv_cache_memory_bytes"] = "8M"  # on a GPU too, a drafter's is set
            modes = {
                "overlap": pool.get("overlap", False),
                "eight_bit": pool.get("eight_bit_features", False),
            }
            drafter = stack.enter_context(lab.drafter(**modes, **options))
        yield engine, drafter


def our_waits(steps):
    """For each step, the waits for the device that are not vLLM's one, for the step's output."""
    every = [wait for _, waits in steps for wait in waits]
    theirs = "vllm.v1.worker.gpu.async_utils: an event"
    assert every.count(theirs) <= len(steps)
    return [[wait for wait in waits if wait != theirs] for _, waits in steps]


CASES = [
    *(("colocated", method, 1, {}) for method in (*PAIRS, "draft_model")),
    *(("disaggregated", method, 1, {}) for method in REMOTE),
    *(("colocated", method, 2, {}) for method in ("draft_model", "mtp", "dspark")),
    ("disaggregated", "eagle3", 2, {}),
    ("disaggregated", "dflash", 2, {"eight_bit_features": True}),
    ("disaggregated", "draft_model", 2, {"overlap": True}),
]


@pytest.mark.parametrize(("placement", "method", "ranks", "pool"), CASES, ids=str)
def test_it_starts_as_on_a_gpu_and_its_graphs_give_the_text_of_plain_decoding(
    lab, plain, pairs, placement, method, ranks, pool
):
    with started(lab, placement, method, pairs[method], ranks, pool) as (engine, drafter):
        workers = [engine, drafter] if drafter else [engine]
        before = [worker.call("report") for worker in workers]
        if drafter:
            engine.use(drafter)
        engine.call("watch_steps")
        replies = engine.generate(PROMPTS, **GREEDY)  # for which the controller may choose not to draft
        if method != "none":
            with shuffled_lengths(engine, 1, 2, 3, 4):
                drafted_for = engine.generate(PROMPTS, **GREEDY)
            replies += drafted_for
        waits = our_waits(engine.call("watch_steps"))
        after = [worker.call("report") for worker in workers]

    assert [reply.text for reply in replies] == plain(pairs[method].target) * (len(replies) // 3)
    assert before[0]["measured_its_cache"]
    assert {"_warmup_0_", "_v2_mixed_warmup_decode_"} <= set(before[0]["warm_up_requests"])
    assert after[0]["replayed"]["target"] > 5
    assert [report["first_uses"] for report in after] == [report["first_uses"] for report in before]
    assert max(len(each) for each in waits) == (1 if drafter else 0), waits
    if method in (*REMOTE, "gemma4_mtp"):
        assert after[-1]["replayed"]["drafter"] > 5
        assert sum(reply.acceptance.accepted for reply in drafted_for) > 20
    if drafter:
        assert after[1]["captured"].keys() == {"drafter"}
        assert before[0]["first_uses"]


@pytest.mark.parametrize(
    ("placement", "method"),
    [
        ("colocated", "eagle3"),
        ("colocated", "draft_model"),
        ("disaggregated", "eagle3"),
        ("disaggregated", "draft_model"),
    ],
)
def test_draft_steps_with_a_graph_each_follow_a_full_batch_that_proposed_nothing(
    lab, plain, pairs, placement, method
):
    """The full batch leaves empty slots in the row that then pads three requests to the graph for four."""
    with started(lab, placement, method, pairs[method], worker_cls=UNFUSED_WORKER) as (engine, drafter):
        if drafter:
            engine.use(drafter)
        with shuffled_lengths(engine, 0):
            engine.generate(["Aab", "Bcd", "Aef", "Bgh"], max_tokens=4, temperature=0)
        with shuffled_lengths(engine, 3):
            replies = engine.generate(PROMPTS, **GREEDY)
        replays = (drafter or engine).call("report")["replayed"]["drafter"]
    assert [reply.text for reply in replies] == plain(TARGET)
    assert sum(reply.acceptance.accepted for reply in replies) > 20
    assert replays > 5


def test_every_length_replays_a_graph_when_the_batch_is_full(lab):
    """vLLM's own schedule would leave the largest batch only the longest length."""
    with started(lab, "colocated", "eagle3", PAIRS["eagle3"]) as (engine, _):
        for length in (0, 1, 7):
            replays = engine.call("report")["replayed"].get("target", 0)
            engine.call("watch_steps")
            with shuffled_lengths(engine, length):
                engine.generate(["Aab", "Bcd", "Aef", "Bgh"], max_tokens=60, temperature=0)
            steps = len(engine.call("watch_steps"))
            assert engine.call("report")["replayed"]["target"] - replays >= steps - 4  # but for the prefills


def test_a_target_never_waits_while_its_drafter_skips_or_is_absent_and_then_tells_it_every_token(lab):
    """The drafter is the target itself, so a draft is rejected only if a token was lost or misplaced."""

    async def reply_with(interruption):
        text = ""
        async for chunk in engine.stream("Dab", max_tokens=500, temperature=0):
            if len(text) < 30 <= len(text + chunk.text):
                await interruption()
            text += chunk.text
        assert text == expected.text
        rounds = [
            span.attributes for span in read_trace(engine.traces, engine.last_trace) if span.name == "round"
        ]
        drafted = [each for each in rounds[:-1] if each["proposed"]]
        assert len(drafted) > 10
        assert all(each["accepted"] == each["proposed"] for each in drafted)

    async def connect():
        address = ("127.0.0.1", drafter.port, "target", "node")
        while not any(await engine.hosted.engine.collective_rpc("use_drafter", args=address)):
            pass

    async def resume():
        engine.set_length(3)

    with lab.engine("plain", pair=Pair(TARGET, None)) as engine:
        (expected,) = engine.generate(["Dab"], max_tokens=500, temperature=0)
    with started(lab, "disaggregated", "draft_model", Pair(TARGET, TARGET)) as (engine, drafter):
        engine.take_over_lengths()
        engine.run(resume())
        engine.call("watch_steps")
        engine.run(reply_with(connect))
        counts = [len(waits) for waits in our_waits(engine.call("watch_steps"))]
        assert counts[:25] == [0] * 25
        assert counts == sorted(counts)
        assert counts[-1] == 1

        engine.set_length(0)
        engine.run(reply_with(resume))
        steps = engine.call("watch_steps")
        assert sum(is_skipped for is_skipped, _ in steps) > 15
        assert [len(waits) for waits in our_waits(steps)] == [
            0 if is_skipped else 1 for is_skipped, _ in steps
        ]
