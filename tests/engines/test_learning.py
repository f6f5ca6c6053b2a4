"""What real engines do for learning: they sample features, and change their drafter's weights."""

import asyncio
import contextlib
import random
import time

import pytest
import torch
from transformers import AutoModelForCausalLM

from foredraft.drafters.learning.examples import SAMPLE_KEY, Example
from foredraft.drafters.learning.messages import LocalVersion, VersionError
from tests.engines.standin import GPU_DEFAULTS
from tests.engines.test_gpu_start import SIZES, our_waits
from tests.support import language
from tests.support.drafting import ON_GPU
from tests.support.learning import add_noise, changed_copy, version_in
from tests.support.models import TRAINED, Pair
from tests.support.serving import read_trace, wait_for

pytestmark = pytest.mark.engine

EAGLE3 = TRAINED["eagle3"]
GREEDY = {"max_tokens": 30, "temperature": 0}
# Topic C has rejected drafts, and the longer prompts take several chunks and fill blocks of the cache.
PROMPTS = [language.sample(topic, n, random.Random(n)) for topic, n in zip("CAC", (5, 70, 110), strict=True)]
TEXTS = [language.continued(prompt, 30)[len(prompt) :] for prompt in PROMPTS]
SPY = {"worker_cls": "tests.engines.spy.SpyWorker"}
PLACEMENTS = ("colocated", "disaggregated")


def options_for(drafter=EAGLE3.drafter, learning=None, **speculation):
    pair = Pair(EAGLE3.target, drafter and str(drafter))
    return {"pair": pair, "speculation": {"method": "eagle3", **speculation}, "learning": learning or {}}


@contextlib.contextmanager
def started(lab, placement, options, ranks=1, drafter_args=None, **engine_args):
    """A target, and the drafter that it is connected to if that is remote."""
    with contextlib.ExitStack() as stack:
        engine = stack.enter_context(lab.engine(placement, ranks, **options, **engine_args))
        drafter = None
        if placement == "disaggregated":
            drafter = stack.enter_context(lab.drafter(**options, **drafter_args or {}))
            engine.use(drafter)
        yield engine, drafter


def use(engine, drafter, version):
    if drafter:
        drafter.use_version(version)
    engine.run(engine.hosted.use_version(version))


def take_examples(engine, count):
    """The next examples, the shortest prompt's first."""
    examples = []
    learning = engine.hosted.learning
    wait_for(lambda: examples.extend(learning.take_examples()) or len(examples) >= count, what="the examples")
    return sorted(map(Example.decode, examples), key=lambda example: example.reply_start)


def require_true_features(examples, replies):
    """Compare each example with what transformers computes for its request."""
    model = AutoModelForCausalLM.from_pretrained(EAGLE3.target, dtype=torch.float32)
    for example, reply in zip(examples, replies, strict=True):
        tokens = reply.raw["choices"][0]["prompt_token_ids"] + reply.token_ids
        states = model(torch.tensor([tokens]), output_hidden_states=True).hidden_states
        expected = torch.cat([states[layer][0] for layer in (1, 2, 3, -1)], dim=1).detach()
        span = slice(example.start, example.start + len(example.tokens))
        assert example.tokens.tolist() == tokens[span]
        features = torch.tensor(example.features).view(torch.bfloat16).float()
        assert (features - expected[span]).norm(dim=1).max() < 0.05 * expected.norm(dim=1).min()


def proposals(engine):
    engine.call("take_proposals")
    replies = engine.generate(PROMPTS, **GREEDY)
    assert [reply.text for reply in replies] == TEXTS
    return engine.call("take_proposals")


def cached_tokens(engine):
    (reply,) = engine.generate(PROMPTS[-1:], **GREEDY)
    return reply.raw["usage"]["prompt_tokens_details"]["cached_tokens"]


def accepted(replies):
    return sum(reply.acceptance.accepted for reply in replies)


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """A drafter in which every tensor differs from the trained one's, even its vocabulary."""

    def change(weights):
        add_noise(weights, scale=0.03)
        weights["lm_head.weight"] = weights["lm_head.weight"].roll(-1, 0)
        weights["d2t"] += 1

    return changed_copy(EAGLE3.drafter, tmp_path_factory.mktemp("models") / "other", change)


@pytest.fixture(scope="module")
def proposals_of_other(lab, other):
    with started(lab, "colocated", options_for(other), **SPY) as (engine, _):
        return proposals(engine)


def test_examples_hold_the_targets_own_features_of_the_requests_that_allow_it(lab):
    with started(lab, "colocated", options_for()) as (engine, _):
        learning = engine.hosted.learning
        replies = engine.generate(PROMPTS, **GREEDY)
        whole = take_examples(engine, 3)
        repeated = engine.generate(PROMPTS[-1:], **GREEDY)
        after_a_hit = take_examples(engine, 1)

        for header in ("false", "No", "flase"):
            asking_anyway = {"extra_headers": {"X-Foredraft-Learn": header}, "vllm_xargs": {SAMPLE_KEY: 99}}
            engine.generate(PROMPTS[:1], **GREEDY, **asking_anyway)
        engine.generate(PROMPTS[:1], **GREEDY, cache_salt="a tenant")
        learning.is_wanted = False
        engine.generate(PROMPTS[:1], **GREEDY)
        learning.is_wanted = True

        engine.reconfigure(learning={"request_tokens": 32})
        long = engine.generate([language.sample("B", 100, random.Random(0))], **GREEDY)
        cut = take_examples(engine, 1)
        engine.reconfigure(learning={"tokens_per_second": 0})
        engine.generate(PROMPTS[:1], **GREEDY)
        time.sleep(0.3)
        assert learning.status().sampled_requests == 5

    assert sum(reply.acceptance.proposed for reply in replies) > accepted(replies) > 20
    assert [example.reply_start for example in whole] == [5, 70, 110]
    assert all(example.start == 0 and len(example.tokens) >= example.reply_start + 29 for example in whole)
    assert after_a_hit[0].start == repeated[0].raw["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
    assert (cut[0].start, len(cut[0].tokens)) == (84, 32)
    require_true_features(whole + after_a_hit + cut, replies + repeated + long)


@pytest.mark.parametrize(("placement", "ranks"), [("colocated", 1), ("colocated", 2), ("disaggregated", 1)])
def test_after_a_change_it_proposes_what_an_engine_that_started_with_those_weights_does(
    lab, other, proposals_of_other, placement, ranks
):
    """The prompts are in the prefix cache by then, with what the first drafter made of them."""
    with started(
        lab, placement, options_for(), ranks, enable_prefix_caching=placement == "colocated", **SPY
    ) as both:
        engine, drafter = both
        first = proposals(engine)
        use(engine, drafter, version_in(other))
        assert first != proposals(engine) == proposals_of_other
        if placement == "colocated":
            assert cached_tokens(engine) > 0  # of this version
        else:
            use(engine, drafter, LocalVersion())
            assert proposals(engine) == first
            assert drafter.status().cached_tokens == 0


def test_a_reload_that_fails_on_one_rank_leaves_all_of_them_as_they_were(lab, other, proposals_of_other):
    worker = "tests.engines.reloading.ReloadingWorker"
    with started(lab, "colocated", options_for(), 2, enable_prefix_caching=False, worker_cls=worker) as (
        engine,
        _,
    ):
        addresses = engine.call("drafter_addresses")
        before = proposals(engine)
        engine.call("fail_once_on_the_last_rank")
        with pytest.raises(VersionError, match="out of memory"):
            use(engine, None, version_in(other))
        assert proposals(engine) == before
        use(engine, None, version_in(other))
        assert proposals(engine) == proposals_of_other
        assert engine.run(engine.hosted.engine.collective_rpc("drafter_addresses"))[0] == addresses


def test_while_the_two_ends_have_different_versions_nothing_is_drafted(lab, other):
    with started(lab, "disaggregated", options_for()) as (engine, drafter):
        drafter.use_version(version_in(other))
        apart = engine.generate(PROMPTS, **GREEDY)
        use(engine, None, version_in(other))
        together = engine.generate(PROMPTS, **GREEDY)
    assert [reply.text for reply in apart + together] == TEXTS * 2
    assert sum(reply.acceptance.proposed for reply in apart) == 0
    assert accepted(together) > 10


def test_it_decodes_plainly_from_nothing_and_a_change_in_the_middle_of_a_reply_leaves_its_text(lab, tmp_path):
    def with_norms(weights):
        del weights["embed_tokens.weight"]
        weights |= {f"fc_norm.{layer}.weight": torch.ones(64) for layer in range(3)}

    version = version_in(changed_copy(EAGLE3.drafter, tmp_path / "learnt", with_norms))
    options = options_for(None, {"draft_vocab_size": 32}, num_speculative_tokens="auto", quantization="int8")
    with started(lab, "colocated", options) as (engine, _):
        plain = engine.generate(PROMPTS * 4, **GREEDY)
        status = engine.hosted.status()

        async def change_while_streaming():
            text = ""
            changing = None
            async for chunk in engine.stream("Aab", max_tokens=150, temperature=0):
                changing = changing or asyncio.create_task(engine.hosted.use_version(version))
                text += chunk.text
            await changing
            return text

        text = engine.run(change_while_streaming())
        (request,) = [span for span in read_trace(engine.traces, engine.last_trace) if span.name == "request"]
        drafted = engine.generate(PROMPTS, **GREEDY)

    assert sum(reply.acceptance.proposed for reply in plain) == 0
    assert (status.alarm, status.length_reason) == (None, "no drafter has been learnt yet")
    assert "Aab" + text == language.continued("Aab", 150)
    assert (request.attributes["earlier_drafter_version"], request.attributes["drafter_version"]) == (0, 1)
    assert [reply.text for reply in plain + drafted] == TEXTS * 5
    assert accepted(drafted) > 0


def test_weights_that_could_fault_the_engine_are_refused_and_the_drafter_stays_as_it_was(lab, tmp_path):
    faults = {
        "not a number": lambda weights: weights["fc.weight"][0].fill_(torch.nan),
        "outside the target's vocabulary": lambda weights: weights["d2t"].add_(256),
        "lacks tensor norm.weight": lambda weights: weights.pop("norm.weight"),
        r"norm.weight is \[3\]": lambda weights: weights.update({"norm.weight": torch.ones(3)}),
    }
    with started(lab, "colocated", options_for(), enable_prefix_caching=False, **SPY) as (engine, _):
        before = proposals(engine)
        for index, (cause, fault) in enumerate(faults.items()):
            with pytest.raises(VersionError, match=cause):
                use(engine, None, version_in(changed_copy(EAGLE3.drafter, tmp_path / str(index), fault)))
        assert proposals(engine) == before
        assert engine.hosted.status().learning.version == 0


@pytest.mark.skipif(ON_GPU, reason="the other tests start on the real one")
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_on_the_stand_in_sampling_adds_no_wait_and_a_change_adds_no_graph(lab, tmp_path, placement):
    """A colocated target trims its proposals on the device, where only that knows each request's rows."""
    noisy = changed_copy(EAGLE3.drafter, tmp_path / "noisy", add_noise)
    gpu = GPU_DEFAULTS | SIZES
    options = options_for(noisy, enable_adaptive_verification=placement == "colocated")
    drafter_args = gpu | {"kv_cache_memory_bytes": "8M"}
    with started(lab, placement, options, 1, drafter_args, async_scheduling=True, **gpu) as (engine, drafter):
        before = (drafter or engine).call("report")
        engine.call("watch_steps")
        poor = engine.generate(PROMPTS[:2], max_tokens=10, temperature=0)
        examples = take_examples(engine, 2)
        use(engine, drafter, version_in(EAGLE3.drafter))
        good = engine.generate(["Aab"], **GREEDY)
        examples += take_examples(engine, 1)
        waits = our_waits(engine.call("watch_steps"))
        after = (drafter or engine).call("report")

    # Adaptive verification has that wait without learning too, and a remote drafter has the other.
    of_verification = "vllm.v1.worker.gpu.spec_decode.adaptive_verification: an event"
    expected = "foredraft.drafters.wire.steps: tolist" if drafter else of_verification
    assert {wait for step in waits for wait in step} == {expected}
    assert max(map(len, waits)) == 1
    assert after["captured"] == before["captured"]
    assert after["replayed"]["drafter"] > before["replayed"].get("drafter", 0)
    assert accepted(good) > 15 > 3 * accepted(poor)
    require_true_features(examples, poor + good)
