"""Lookups beside the drafter, a length for each request, and an int8 drafter, on real engines."""

import contextlib
import random
import shutil
from itertools import pairwise

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.engines.lab import shuffled_lengths
from tests.engines.standin import GPU_DEFAULTS
from tests.support import language
from tests.support.drafting import ON_GPU
from tests.support.models import DEFAULT_SPECULATION, TRAINED, Pair
from tests.support.serving import read_trace, wait_for

pytestmark = pytest.mark.engine

GREEDY = {"max_tokens": 48, "temperature": 0}
SEEDED = {"max_tokens": 48, "temperature": 1.0, "seed": 3}
TARGET = TRAINED["eagle3"].target
AUTO = {"num_speculative_tokens": "auto", "lookup": "auto"}
# No drafter knows topic D, but its loop has come round once, so each reply repeats its prompt.
REPEATED = [language.continued(start, 104) for start in ("Dab", "Dcd")]
FRESH = [language.sample(topic, 6, random.Random(topic)) for topic in "ABC"]
PROMPTS = REPEATED + FRESH


@pytest.fixture(scope="module")
def plain(lab):
    with lab.engine("plain", pair=Pair(TARGET, None)) as engine:
        return texts(engine)


def texts(engine):
    return [reply.text for options in (GREEDY, SEEDED) for reply in engine.generate(PROMPTS, **options)]


def rounds_of(engine, prompt):
    """The attributes of each round of one greedy reply, but the last, which the reply's end cuts short."""
    engine.generate([prompt], **GREEDY)
    spans = read_trace(engine.traces, engine.last_trace)
    return [span.attributes for span in spans if span.name == "round"][:-1]


def widest_proposal(engine):
    return max(each["proposed"] for each in rounds_of(engine, REPEATED[0]))


@contextlib.contextmanager
def started(lab, placement, method, ranks=1, speculation=AUTO, **engine_args):
    options = {"pair": TRAINED[method], "speculation": {"method": method, **speculation}}
    with contextlib.ExitStack() as stack:
        engine = stack.enter_context(lab.engine(placement, ranks, **options, **engine_args))
        if placement == "disaggregated":
            engine.use(stack.enter_context(lab.drafter(**options)))
        yield engine


@pytest.mark.skipif(ON_GPU, reason="there a step takes its width from earlier steps")
@pytest.mark.parametrize(
    ("placement", "method", "ranks"),
    [("colocated", "eagle3", 2), ("colocated", "dflash", 1), ("disaggregated", "dspark", 1)],
)
def test_a_repeated_prompt_is_copied_further_than_the_drafter_drafts_and_nothing_changes(
    lab, plain, placement, method, ranks
):
    with started(lab, placement, method, ranks, max_num_seqs=5, max_num_batched_tokens=128) as engine:
        assert texts(engine) == plain
        engine.take_over_lengths()  # so that no probe comes between
        engine.set_length(23)
        repeated = rounds_of(engine, REPEATED[0])
        fresh = rounds_of(engine, FRESH[0])
        status = wait_for(lambda: engine.hosted.status().lookup_rounds and engine.hosted.status())
    assert {each["source"] for each in repeated} == {"lookup"}
    assert min(each["accepted"] for each in repeated) > 7
    assert fresh[0]["source"] == "drafter"
    assert 0 < status.lookup_accepted <= status.lookup_proposed < status.proposed
    assert 0 < status.right_first_drafts < status.first_drafts


def test_a_number_is_the_cap_of_both_sources_and_lookups_go_on_without_a_remote_drafter(lab, plain):
    speculation = {"method": "eagle3", "num_speculative_tokens": 3, "lookup": "auto"}
    with lab.engine("disaggregated", pair=TRAINED["eagle3"], speculation=speculation) as engine:
        assert texts(engine) == plain
        rounds = rounds_of(engine, REPEATED[0])
    assert {(each["source"], each["proposed"], each["accepted"]) for each in rounds} == {("lookup", 3, 3)}


def test_lookups_that_are_accepted_do_not_hide_a_broken_drafter_and_go_on_after_the_alarm(lab, tmp_path):
    broken = shutil.copytree(TRAINED["eagle3"].drafter, tmp_path / "eagle3")
    weights = load_file(broken / "model.safetensors")
    weights["d2t"] = torch.zeros_like(weights["d2t"])  # maps its drafts to the wrong tokens
    save_file(weights, broken / "model.safetensors")
    speculation = {"num_speculative_tokens": 3, "lookup": "auto"}
    with lab.engine("colocated", pair=Pair(TARGET, str(broken)), speculation=speculation) as engine:
        replies = engine.generate(REPEATED * 4, **GREEDY)
        assert min(reply.acceptance.rate for reply in replies) > 0.9
        assert "the drafter is broken" in wait_for(lambda: engine.hosted.status().alarm)
        replies = engine.generate(REPEATED, **GREEDY)
    assert min(reply.acceptance.accepted for reply in replies) > 20


@pytest.mark.skipif(ON_GPU, reason="it is about the CPU platform")
@pytest.mark.parametrize("placement", ["colocated", "disaggregated"])
def test_an_int8_draft_model_stops_when_it_is_unsure_and_changes_no_token(lab, placement):
    with contextlib.ExitStack() as stack:
        engine = stack.enter_context(lab.engine(placement, speculation=DEFAULT_SPECULATION))
        if placement == "disaggregated":
            engine.use(stack.enter_context(lab.drafter(speculation=DEFAULT_SPECULATION)))
        for options, expected in (({"temperature": 0}, lab.expected), (lab.seeded, lab.expected_seeded)):
            replies = engine.generate(lab.prompts, max_tokens=40, **options)
            assert [reply.token_ids for reply in replies] == expected
        engine.wait_for_records(replies)

        engine.take_over_lengths()
        engine.set_length(7)
        engine.set_prices(draft_pass=0.1, row=0.15)
        steps = engine.record_steps()
        replies = engine.generate(lab.prompts, max_tokens=40, temperature=0, cache_salt="unread")
        engine.wait_for_records(replies)
    assert [reply.token_ids for reply in replies] == lab.expected
    assert sum(reply.acceptance.accepted for reply in replies) > 40
    assert len({step.passes for step in steps if step.decoding}) >= 3
    assert any(len({record.proposed for record in step.decoding}) >= 2 for step in steps)


@pytest.mark.skipif(ON_GPU, reason="there rounding depends on the batch")
def test_with_the_cpus_fastest_arithmetic_plain_and_speculative_decoding_still_agree_to_the_bit(lab):
    def log_probabilities(placement, **options):
        with lab.engine(placement, dtype="auto", **options) as engine:
            if placement != "plain":
                engine.take_over_lengths()
                engine.set_length(7)
            replies = engine.generate(lab.prompts, max_tokens=40, temperature=0, logprobs=1)
        if placement != "plain":
            assert sum(reply.acceptance.accepted for reply in replies) > 40
        return [reply.raw["choices"][0]["logprobs"]["token_logprobs"] for reply in replies]

    plain = log_probabilities("plain")
    assert all(plain)
    assert log_probabilities("colocated", speculation=DEFAULT_SPECULATION) == plain


@pytest.mark.parametrize("method", ["ngram", "suffix"])
def test_a_request_without_a_match_verifies_no_padding(lab, plain, method):
    speculation = {"method": method, "num_speculative_tokens": 15}
    with lab.engine("colocated", pair=Pair(TARGET, None), speculation=speculation) as engine:
        engine.take_over_lengths()
        (unmatched,) = engine.generate(["Aab"], max_tokens=2, temperature=0)
        assert texts(engine) == plain
        repeated = rounds_of(engine, REPEATED[1])
    assert unmatched.text[0] not in "Aab"
    assert (unmatched.acceptance.rounds, unmatched.acceptance.proposed) == (1, 0)
    assert max(each["accepted"] for each in repeated) > 7


@pytest.mark.parametrize(
    "options", [{"draft_sample_method": "probabilistic"}, {"rejection_sample_method": "block"}]
)
def test_where_a_seeds_output_depends_on_the_drafts_every_proposal_is_the_drafters_and_whole(lab, options):
    with started(lab, "colocated", "eagle3", speculation=AUTO | options) as engine:
        engine.generate(REPEATED[:1], max_tokens=4, temperature=0)
        spans = read_trace(engine.traces, engine.last_trace)
    rounds = [span.attributes for span in spans if span.name == "round"]
    assert {(each["source"], each["proposed"]) for each in rounds} == {("drafter", 7)}


@pytest.mark.skipif(ON_GPU, reason="the other tests start on the real one")
@pytest.mark.parametrize(
    ("placement", "method", "is_adaptive"),
    [("colocated", "eagle3", True), ("disaggregated", "dflash", True), ("colocated", "dflash", False)],
)
def test_on_the_stand_in_for_a_gpu_steps_widen_for_lookups_and_length_zero_is_reachable(
    lab, plain, placement, method, is_adaptive
):
    graphs = {"cudagraph_mode": "FULL_DECODE_ONLY", "decode_cudagraph_capture_request_sizes": [1, 2]}
    engine_args = GPU_DEFAULTS | {"max_num_seqs": 2, "compilation_config": graphs, "async_scheduling": True}
    speculation = AUTO if is_adaptive else AUTO | {"enable_adaptive_verification": False}
    with started(lab, placement, method, speculation=speculation, **engine_args) as engine:
        assert engine.hosted.engine.vllm_config.speculative_config.enable_adaptive_verification == is_adaptive
        assert texts(engine) == plain
        wait_for(lambda: widest_proposal(engine) > 7, 180, "a wide step, or a width's retrial", pause=0)

        engine.call("watch_steps")
        with shuffled_lengths(engine, 0):
            plain_rounds = rounds_of(engine, REPEATED[0])
        with shuffled_lengths(engine, 15):
            wide_rounds = rounds_of(engine, REPEATED[0])
        waits = {wait for _, waits in engine.call("watch_steps") for wait in waits}
    assert {each["proposed"] for each in plain_rounds} == {0}
    assert "lookup" in {each.get("source") for each in wide_rounds}
    ours = {wait for wait in waits if wait.startswith("foredraft")}
    assert ours <= {"foredraft.drafters.wire.steps: tolist"}


def test_without_a_lookup_a_plain_step_leaves_no_draft_to_be_graded(lab, plain):
    with (
        started(lab, "colocated", "eagle3", speculation=AUTO | {"lookup": False}) as engine,
        shuffled_lengths(engine, 0, 3),
    ):
        assert texts(engine) == plain
        steps = engine.record_steps()
        engine.generate([REPEATED[0]], max_tokens=100, temperature=0)
    graded = {
        (drafting.length, verifying.decoding[0].first_draft_right is not None)
        for drafting, verifying in pairwise(steps)
        if drafting.decoding and verifying.decoding and verifying.number == drafting.number + 1
    }
    assert graded == {(0, False), (3, True)}
