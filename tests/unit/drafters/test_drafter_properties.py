"""The protocol's decoder on arbitrary bytes, and the drafter's state under arbitrary use."""

import contextlib

from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from foredraft.drafters.service.batcher import Batcher
from foredraft.drafters.wire import protocol
from foredraft.drafters.wire.connection import Frame
from foredraft.drafters.wire.protocol import HEADER, Answer, Ask, Features, ProtocolError, Update
from tests.support.drafting import SumModel, continuation

SEEDED = settings(max_examples=300, derandomize=True, deadline=None, database=None)
BODIES = [
    protocol.encode(message)[HEADER.size :]
    for message in (
        Ask(
            1,
            3,
            [Update(0, 0, [1, 2, 3], True, 2), Update(1, 0, [4, 5], False, 1)],
            [7],
            Features(1, 4, "float32", False),
        ),
        Ask(1, 3, [Update(0, 0, [1, 2, 3], True), Update(0, 2, [4, 5], False)], []),
        Answer(1, [[1, 2], 1], 5, 5, [[0.5, 0.5], []]),
    )
]


@st.composite
def mutated(draw):
    body = bytearray(draw(st.sampled_from(BODIES)))
    for _ in range(draw(st.integers(0, 3))):
        at = draw(st.integers(0, len(body)))
        body[at : at + draw(st.integers(0, 1))] = draw(st.binary(max_size=2))
    return bytes(body)


@SEEDED
@given(mutated() | st.binary(max_size=40), st.sampled_from([0, 48, 47]), st.sampled_from([0, 4]))
def test_any_frame_is_served_or_refused_as_a_protocol_error(body, payload_bytes, width):
    batcher = Batcher(SumModel(feature_width=width))
    with contextlib.suppress(ProtocolError):
        batcher.accept("target", Frame(protocol.decode(body), memoryview(bytearray(payload_bytes)), 0))
        batcher.run_pass()
    batcher.forget("target")
    assert (batcher.state.used_blocks, batcher.state.requests) == (0, {})


@SEEDED
@given(st.binary(min_size=8, max_size=8))
def test_no_header_passes_the_size_limit(sizes):
    with contextlib.suppress(ProtocolError):
        assert 0 < sum(protocol.decode_header(b"FD\x01\x00" + sizes, 2**30)) <= 2**30


class Drafting(RuleBasedStateMachine):
    """Two tokens make shared prefixes common, and `SumModel`'s drafts show any wrong block."""

    def __init__(self):
        super().__init__()
        self.batcher, self.held = Batcher(SumModel(slots=3, blocks=12, context=40)), {}

    @rule(
        key=st.tuples(st.sampled_from("ab"), st.integers(0, 1)),
        back=st.integers(0, 30),
        tokens=st.lists(st.integers(1, 2), min_size=2, max_size=14),
    )
    def update(self, key, back, tokens):
        known = self.held.pop(key, [])
        start = max(len(known) - 1 - back * (back % 3 == 0), 0)
        self.batcher.accept(
            key[0], Frame(Ask(0, 3, [Update(key[1], start, tokens, True)], []), memoryview(b""), 0)
        )
        self.batcher.run_pass()
        ((_, answer),) = self.batcher.answers()
        if isinstance(drafts := answer.proposals[0], list):
            self.held[key] = known[:start] + tokens
            assert drafts in ([], continuation(self.held[key], 3))

    @rule(target_name=st.sampled_from("ab"))
    def leave(self, target_name):
        self.batcher.forget(target_name)
        self.held = {key: tokens for key, tokens in self.held.items() if key[0] != target_name}

    @invariant()
    def holds_exactly_the_live_requests_blocks(self):
        state = self.batcher.state
        assert state.requests.keys() <= self.held.keys()
        assert state.used_blocks == len(
            {block for request in state.requests.values() for block in request.blocks}
        )


TestDrafting = Drafting.TestCase
TestDrafting.settings = settings(SEEDED, max_examples=60, stateful_step_count=40)
