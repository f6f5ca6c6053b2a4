"""A target and a drafter of different configs, as they meet while a change rolls through their pools."""

import random

import pytest
import torch

from foredraft.drafters.wire.features import pack_rows
from foredraft.drafters.wire.protocol import Update
from tests.support import language
from tests.support.drafting import SumModel, serving
from tests.support.models import TRAINED
from tests.support.serving import wait_for
from tests.unit.drafters.peers import ask_for, connected

pytestmark = pytest.mark.engine

GREEDY = {"max_tokens": 40, "temperature": 0}


def acceptance_of(replies):
    """The mean number of drafts that were accepted in a round."""
    return sum(reply.acceptance.accepted for reply in replies) / sum(
        reply.acceptance.rounds for reply in replies
    )


def assert_never_dropped(engine):
    status = engine.hosted.status()
    assert (status.rounds_without_drafter, status.drafter_timeouts) == (0, 0)


def drafts_for_features_in(dtype, drafter):
    """A head's drafts after a made-up prompt. An engine on a CPU can itself send only float32."""
    states = torch.randn(4, 64, generator=torch.Generator().manual_seed(0)).mul(8).round().div(8)
    features = pack_rows([states.to(dtype)], torch.arange(4), eight_bit=False)
    update = Update(request=0, start=0, tokens=[1, 2, 3, 4, 5], wants_drafts=True, feature_rows=4)
    with connected(drafter.port) as connection:
        connection.send(ask_for(update, features=features.layout), features.payload([0, 1, 2, 3]))
        (drafts,) = connection.receive(30).message.proposals
    return drafts


def test_a_draft_model_serves_a_target_with_other_lengths_limits_and_overlap(lab, drafter):
    longer = {"speculation": {"num_speculative_tokens": 5}, "max_num_batched_tokens": 1024}
    with lab.engine("disaggregated", drafter={"overlap": True}, **longer) as engine:
        # The shared drafter has no overlap. This one has too short a context for the longest prompt.
        with lab.drafter(overlap=True, max_model_len=200) as short:
            for each in (short, drafter):
                engine.use(each)
                replies = engine.generate(lab.prompts, **GREEDY)
                assert [reply.token_ids for reply in replies] == lab.expected
                assert acceptance_of(replies) > 0.5
        assert_never_dropped(engine)


def test_a_head_serves_a_target_with_another_length_number_format_and_way_of_verifying(lab):
    pair = TRAINED["dspark"]
    prompts = [language.sample("A", length, random.Random(length)) for length in (3, 31, 110)]
    adaptive = {"method": "dspark", "num_speculative_tokens": 2, "enable_adaptive_verification": True}
    target = {"speculation": adaptive, "drafter": {"eight_bit_features": True}}
    with (
        lab.engine("disaggregated", pair=pair, **target) as engine,
        lab.drafter(pair=pair, speculation={"method": "dspark"}) as other,
    ):
        engine.use(other)
        engine.take_over_lengths()
        replies = engine.generate(prompts, **GREEDY)
        assert_never_dropped(engine)
        expected = drafts_for_features_in(torch.float32, other)
        assert len(expected) == 3
        for dtype in (torch.bfloat16, torch.float16):
            assert drafts_for_features_in(dtype, other) == expected
    for prompt, reply in zip(prompts, replies, strict=True):
        assert prompt + reply.text == language.continued(prompt, GREEDY["max_tokens"])
    assert acceptance_of(replies) > 1


def test_a_target_gets_back_to_drafting_once_its_broken_drafter_is_replaced(lab, drafter):
    def length_after_more_requests():
        engine.generate(lab.prompts[:4], **GREEDY)
        return engine.hosted.status().proposal_length

    stand_in = SumModel(vocab=256, blocks=512, slots=32, pass_tokens=256)  # its drafts are as good as random
    with lab.engine("disaggregated") as engine, serving(stand_in) as broken:
        engine.use(broken)
        wait_for(lambda: length_after_more_requests() == 0, 120, "the alarm")
        assert "the drafter is broken" in engine.hosted.status().alarm
        engine.use(drafter)
        wait_for(lambda: length_after_more_requests() == 3, 120, "a probe to succeed")
        assert engine.hosted.status().alarm is None
