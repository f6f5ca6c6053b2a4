"""`num_speculative_tokens: auto` on real engines."""

import contextlib
import json
import random
import shutil
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from foredraft.cli.main import app
from tests.engines.lab import shuffled_lengths
from tests.support import language
from tests.support.models import TRAINED, Pair
from tests.support.serving import read_trace, wait_for

pytestmark = pytest.mark.engine

AUTO = {"num_speculative_tokens": "auto"}
ROW_BOUND_WORKER = "tests.engines.slow.RowBoundWorker"


@pytest.mark.parametrize(("placement", "overlapped"), [("colocated", True), ("disaggregated", False)])
def test_greedy_and_seeded_output_equal_plain_decoding_whatever_the_lengths(lab, placement, overlapped):
    with contextlib.ExitStack() as stack:
        engine = stack.enter_context(lab.engine(placement, speculation=AUTO, async_scheduling=overlapped))
        drafter = None
        if placement == "disaggregated":  # the shared drafter would stop at three drafts
            drafter = stack.enter_context(lab.drafter(speculation=AUTO))
            engine.use(drafter)
        spans = []
        for options, expected in (({"temperature": 0}, lab.expected), (lab.seeded, lab.expected_seeded)):
            with shuffled_lengths(engine, *range(8)):
                replies = engine.generate(lab.prompts, max_tokens=40, **options)
            assert [reply.token_ids for reply in replies] == expected
            assert sum(reply.acceptance.accepted for reply in replies) > 20
            spans += [span for reply in replies for span in read_trace(engine.traces, reply.trace_id)]
        verified = {span.attributes["proposed"] for span in spans if span.name == "round"}
        assert len(verified) >= 5

        passes_before = drafter.status().passes if drafter else 0
        with shuffled_lengths(engine, 0):  # long enough for the drafter to be left out
            replies = engine.generate(lab.prompts, max_tokens=40, temperature=0)
        assert [reply.token_ids for reply in replies] == lab.expected
        if drafter:
            assert drafter.status().passes - passes_before < 25
        with shuffled_lengths(engine, 3):
            (reply,) = engine.generate([[9, 9]], max_tokens=40, temperature=0)
        assert reply.acceptance.rate > 0.3


def traffic(engine, topic, batches):
    rng = random.Random(topic)
    for _ in range(batches):
        prompts = [language.sample(topic, 8, rng) for _ in range(4)]
        replies = engine.generate(prompts, max_tokens=100, temperature=0)
        assert [p + r.text for p, r in zip(prompts, replies, strict=True)] == [
            language.continued(p, 100) for p in prompts
        ]
    engine.wait_for_records(replies)
    return engine.hosted.status().model_dump()


def length_at_full_batch(status):
    """`proposal_length` is for the last round's batch, and a straggler alone may be worth long proposals."""
    costs = status["costs"]
    return costs["chosen"][costs["batches"].index(4)]


@pytest.mark.alone
def test_the_length_follows_the_traffic_and_its_costs_feed_the_simulator(lab, tmp_path):
    speculation = AUTO | {"enable_adaptive_verification": False}
    engine_args = {"worker_cls": ROW_BOUND_WORKER, "max_num_seqs": 4}
    with lab.engine("colocated", pair=TRAINED["dflash"], speculation=speculation, **engine_args) as engine:
        easy = traffic(engine, "A", batches=4)
        hard = traffic(engine, "D", batches=4)
        again = traffic(engine, "B", batches=12)
    assert easy["costs"]["survival"][0] > 0.9 > 0.35 > hard["costs"]["survival"][0]
    assert length_at_full_batch(easy) >= 3 <= length_at_full_batch(again)
    assert length_at_full_batch(hard) < length_at_full_batch(easy)
    assert (easy["alarm"], hard["alarm"]) == (None, None)
    assert easy["capacity"]["tokens_per_second"] > hard["capacity"]["tokens_per_second"]
    (tmp_path / "status.json").write_text(json.dumps({"targets": [easy]}))
    result = CliRunner().invoke(app, ["simulate", "replica", str(tmp_path / "status.json"), "--json"])
    assert json.loads(result.stdout)["output_tokens_per_second"] > 0


def test_a_broken_drafter_is_turned_off_with_an_alarm_even_at_a_fixed_length(lab, tmp_path):
    broken = shutil.copytree(TRAINED["eagle3"].drafter, tmp_path / "eagle3")
    weights = load_file(broken / "model.safetensors")
    weights["d2t"] = torch.zeros_like(weights["d2t"])  # maps its drafts to the wrong tokens
    save_file(weights, broken / "model.safetensors")
    pair = Pair(TRAINED["eagle3"].target, str(broken))
    # Probes are rationed by the time that they lose, which on a tiny model would be mostly noise.
    with lab.engine("colocated", pair=pair, worker_cls=ROW_BOUND_WORKER) as engine:
        traffic(engine, "A", 1)
        assert "the drafter is broken" in wait_for(lambda: engine.hosted.status().alarm)
        status = traffic(engine, "B", 1)
        rounds = [span for span in read_trace(engine.traces, engine.last_trace) if span.name == "round"]
    assert (status["proposal_length"], status["length_reason"]) == (0, "the drafter is broken")
    assert Counter(span.attributes["proposed"] for span in rounds)[0] > 0.8 * len(rounds)
