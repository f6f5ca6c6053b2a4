"""The bytes of a frame, and what the decoder and the batcher make of arbitrary ones."""

import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foredraft.drafters.service.batcher import Batcher
from foredraft.drafters.wire import protocol
from foredraft.drafters.wire.connection import Frame
from foredraft.drafters.wire.protocol import HEADER, LOST, Answer, Ask, Features, ProtocolError, Update
from tests.support.drafting import SumModel

SEEDED = settings(max_examples=300, derandomize=True, deadline=None, database=None)

ASK_WITH_FEATURES = Ask(
    serial=1,
    length=3,
    updates=[Update(0, 0, [1, 2, 3], True, feature_rows=2), Update(1, 0, [4, 5], False, feature_rows=1)],
    finished=[7],
    features=Features(sources=1, width=4, dtype="float32", eight_bit=False),
)
ITS_PAYLOAD_BYTES = 3 * 4 * 4  # rows, width, float32
ASK_THAT_NAMES_A_REQUEST_TWICE = Ask(
    serial=1, length=3, updates=[Update(0, 0, [1, 2, 3], True), Update(0, 2, [4, 5], False)], finished=[]
)
ANSWER = Answer(serial=1, proposals=[[1, 2], LOST], queue_ns=5, compute_ns=5, confidences=[[0.5, 0.5], []])


@st.composite
def mutated_bodies(draw):
    """One of the messages above, with up to three small edits of its bytes."""
    message = draw(st.sampled_from([ASK_WITH_FEATURES, ASK_THAT_NAMES_A_REQUEST_TWICE, ANSWER]))
    body = bytearray(protocol.encode(message)[HEADER.size :])
    for _ in range(draw(st.integers(0, 3))):
        start = draw(st.integers(0, len(body)))
        end = start + draw(st.integers(0, 1))
        body[start:end] = draw(st.binary(max_size=2))
    return bytes(body)


def test_an_ask_is_a_header_and_a_messagepack_array_of_its_fields_in_order():
    update = Update(request=5, start=6, tokens=[7, 8], wants_drafts=True, feature_rows=1, scope=9)
    frame = protocol.encode(Ask(serial=2, length=3, updates=[update], finished=[4]), payload_bytes=258)
    header = "4644 0100 13000000 02010000"
    body = "98 00 02 03 91 96 05 06 92 07 08 c3 01 09 91 04 c0 c0 00"
    assert frame == bytes.fromhex(header + body)


def test_an_ask_from_a_target_that_sends_no_prices_is_understood():
    ask = protocol.decode(bytes.fromhex("96 00 02 03 90 91 04 c0"))
    assert ask == Ask(serial=2, length=3, updates=[], finished=[4], prices=None)


@SEEDED
@given(
    body=mutated_bodies() | st.binary(max_size=40),
    payload_bytes=st.sampled_from([0, ITS_PAYLOAD_BYTES, ITS_PAYLOAD_BYTES - 1]),
    width=st.sampled_from([0, 4]),
)
def test_any_frame_is_served_or_refused_as_a_protocol_error(body, payload_bytes, width):
    batcher = Batcher(SumModel(feature_width=width))
    payload = memoryview(bytearray(payload_bytes))
    with contextlib.suppress(ProtocolError):
        batcher.accept("target", Frame(protocol.decode(body), payload, arrived_ns=0))
        batcher.run_pass()
    batcher.forget("target")
    assert batcher.state.used_blocks == 0
    assert batcher.state.requests == {}


@SEEDED
@given(sizes=st.binary(min_size=8, max_size=8))
def test_no_header_passes_the_size_limit(sizes):
    with contextlib.suppress(ProtocolError):
        body_bytes, payload_bytes = protocol.decode_header(b"FD\x01\x00" + sizes, limit=2**30)
        assert 0 < body_bytes + payload_bytes <= 2**30


def test_another_version_is_named():
    with pytest.raises(ProtocolError, match="version 2, and this release speaks 1"):
        protocol.decode_header(HEADER.pack(b"FD", 2, 10, 0), limit=100)
