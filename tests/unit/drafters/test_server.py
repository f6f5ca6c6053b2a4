"""The drafter's server: whom it admits, whom it drops, and how its targets share a pass."""

import contextlib
import socket
import time

import pytest

from foredraft.drafters.wire import protocol
from foredraft.drafters.wire.connection import Connection
from foredraft.drafters.wire.protocol import HEADER, Answer, Features, ProtocolError, Update
from tests.support.drafting import SumModel, continuation, serving
from tests.unit.drafters.peers import LENGTH, VOCAB, ask, ask_for, assert_dropped, connected

GOOD_UPDATE = Update(request=0, start=0, tokens=[1, 2], wants_drafts=True)
UPDATE_WITH_A_ROW = Update(request=0, start=0, tokens=[1, 2], wants_drafts=True, feature_rows=1)
LAYOUT = Features(sources=1, width=4, dtype="float32", eight_bit=False)


def encoded_ask(*updates, features=None, payload=b""):
    return protocol.encode(ask_for(*updates, features=features), len(payload)) + payload


BAD_FRAMES = {
    "another version": HEADER.pack(b"FD", 2, 10, 0),
    "too large a payload": HEADER.pack(b"FD", 1, 10, 2**31),
    "an answer": protocol.encode(Answer(serial=0, proposals=[], queue_ns=0, compute_ns=0)),
    "a token outside the vocabulary": encoded_ask(Update(0, 0, [1, VOCAB], True)),
    "no computed token": encoded_ask(Update(0, 0, [1], True)),
    "one request twice": encoded_ask(GOOD_UPDATE, GOOD_UPDATE),
    "features without a layout": encoded_ask(UPDATE_WITH_A_ROW),
    "features that it does not take": encoded_ask(UPDATE_WITH_A_ROW, features=LAYOUT, payload=b"abc"),
}


def test_targets_that_ask_during_a_pass_share_the_next_one():
    model = SumModel()
    prompts = [[0, 5], [1, 5], [2, 5]]
    with serving(model) as server, contextlib.ExitStack() as stack:
        peers = [stack.enter_context(connected(server.port)) for _ in prompts]
        for peer in peers:  # an answer shows that the loop has admitted it
            ask(peer, Update(9, 0, [1, 1], True))

        model.may_run.clear()
        for peer, prompt in zip(peers, prompts, strict=True):
            peer.send(ask_for(Update(0, 0, prompt, True)))
            time.sleep(0.1)
        model.may_run.set()

        answers = [peer.receive(10).message for peer in peers]
        for answer, prompt in zip(answers, prompts, strict=True):
            assert answer.proposals == [continuation(prompt, LENGTH)]
        assert server.status().shared_passes == 1
        assert answers[1].queue_ns > 0.1e9  # it lay unread while the model ran


def test_a_peer_with_the_wrong_secret_is_refused():
    with serving(SumModel()) as server:
        with pytest.raises(ProtocolError, match="secret"), connected(server.port, secret=b"guess"):
            pass
        assert server.status().targets == {}


@pytest.mark.parametrize(
    "opening", [encoded_ask(GOOD_UPDATE), HEADER.pack(b"FD", 1, 600, 0)], ids=["an ask", "a large frame"]
)
def test_a_peer_that_skips_the_handshake_is_refused(opening):
    model = SumModel()
    with serving(model) as server, socket.create_connection(("127.0.0.1", server.port)) as sock:
        stranger = Connection(sock)
        stranger.socket.send(opening)
        assert_dropped(stranger)
        assert server.status().targets == {}
        assert model.passes == []


@pytest.mark.parametrize("frame", BAD_FRAMES.values(), ids=BAD_FRAMES)
def test_a_bad_frame_drops_its_sender_and_no_one_else(frame):
    with serving(SumModel()) as server, connected(server.port) as good, connected(server.port) as bad:
        bad.socket.send(frame)
        assert_dropped(bad)
        assert ask(good, GOOD_UPDATE) == [continuation(GOOD_UPDATE.tokens, LENGTH)]
