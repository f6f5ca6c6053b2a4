"""Hidden states, from a target's tensors to the drafter's model."""

import pytest
import torch

from foredraft.drafters.service.batcher import Batcher
from foredraft.drafters.wire.connection import Frame
from foredraft.drafters.wire.features import pack_rows
from foredraft.drafters.wire.protocol import Update
from tests.support.drafting import SumModel, continuation, serving
from tests.unit.drafters.peers import LENGTH, StandInTarget, ask_for


@pytest.mark.parametrize(
    ("eight_bit", "tolerance"), [(False, {"rtol": 0, "atol": 0}), (True, {"rtol": 0.07, "atol": 1e-4})]
)
def test_the_hidden_states_of_the_kept_rows_reach_the_model(eight_bit, tolerance):
    layers = list(torch.randn(2, 12, 50_000).bfloat16())  # more than a socket's buffer holds
    model = SumModel(feature_width=100_000)
    with serving(model) as server:
        target = StandInTarget(server.port, eight_bit=eight_bit)
        target.add("a", 4)
        target.add("cached", 20, cached=15)
        target.step(hidden_states=layers)

    joined = torch.cat(layers, dim=1)  # [rows, feature_width]
    of_a, of_cached = model.features
    torch.testing.assert_close(of_a, joined[0:4], **tolerance)
    torch.testing.assert_close(of_cached, joined[5:10], **tolerance)  # row 4 is a rejected draft's


def test_tokens_whose_features_never_came_are_cut_out_unless_their_blocks_are_cached():
    layers = [torch.ones(40, 4)]
    with serving(SumModel(feature_width=4)) as server:
        target = StandInTarget(server.port)
        target.add("first", 22, cached=12)
        for _ in range(2):
            target.step(hidden_states=layers)
            assert target.drafts["first"] == continuation(target.tokens["first"][12:], LENGTH)

        target.add("whole", 14)
        target.step(hidden_states=layers)
        target.add_prompt("again", target.tokens["whole"][:12] + [96] * 5, cached=12)
        target.step(hidden_states=layers)
        assert target.drafts["again"] == continuation(target.tokens["again"], LENGTH)


def test_features_wait_with_their_tokens_while_the_drafter_is_behind():
    chunk = 10  # more than a pass takes
    model = SumModel(feature_width=4, pass_tokens=8)
    batcher = Batcher(model)
    hidden_states = torch.arange(3.0 * chunk)[:, None].expand(-1, 4).contiguous()  # each row is its number
    for start in range(0, len(hidden_states), chunk):
        packed = pack_rows([hidden_states], torch.arange(start, start + chunk), eight_bit=False)
        update = Update(
            request=0, start=start, tokens=[1] * (chunk + 1), wants_drafts=False, feature_rows=chunk
        )
        payload = packed.payload(list(range(chunk)))
        batcher.accept("target", Frame(ask_for(update, features=packed.layout), payload, arrived_ns=0))
        batcher.run_pass()
        assert len(list(batcher.answers())) == 1
    while batcher.state.behind:
        batcher.run_pass()
    assert torch.equal(torch.cat(model.features), hidden_states)
