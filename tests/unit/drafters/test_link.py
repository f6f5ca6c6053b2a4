"""A drafter that freezes, stalls or answers nonsense costs its target drafts and a bounded wait."""

import socket
import threading

import pytest

from foredraft.drafters.wire import link, protocol
from foredraft.drafters.wire.dialer import Address, Dialer
from foredraft.drafters.wire.link import Link
from foredraft.drafters.wire.protocol import NO_PAYLOAD, Answer, Update
from tests.support.drafting import SECRET, SumModel, serving
from tests.support.serving import wait_for
from tests.unit.drafters.peers import VOCAB, StandInTarget, accepted_as_drafter, ask_for


def encoded_answer(proposals, serial=1, **fields):
    """By default, to a session's first ask."""
    return protocol.encode(Answer(serial, proposals, queue_ns=0, compute_ns=0, **fields))


BAD_REPLIES = {
    "another protocol": b"HTTP/1.1 400 Bad Request\r\n\r\n",
    "a token outside the vocabulary": encoded_answer([[VOCAB]]),
    "a negative token": encoded_answer([[-1]]),
    "too many drafts": encoded_answer([[1, 2, 3, 4]]),
    "too few proposals": encoded_answer([]),
    "another ask's serial": encoded_answer([[1]], serial=7),
    "too many confidences": encoded_answer([[1]], confidences=[[0.5] * 4]),
    "a hit of no update": encoded_answer([[1]], hits={1: True}),
    "nothing": b"",
}


def test_a_frozen_drafter_costs_one_deadline_and_is_used_again_when_it_wakes():
    model = SumModel()
    with serving(model) as server:
        target = StandInTarget(server.port, deadline=0.3)
        target.add("a", 5)
        model.may_run.clear()
        outcomes = [target.step().outcome for _ in range(4)]
        assert outcomes == ["timeout", "unavailable", "unavailable", "unavailable"]
        model.may_run.set()
        target.step_until_all_have_drafts()


@pytest.mark.parametrize("reply", BAD_REPLIES.values(), ids=BAD_REPLIES)
def test_a_bad_answer_gives_no_drafts(reply):
    def misbehave():
        with accepted_as_drafter(listener) as connection:
            connection.receive(10)
            connection.socket.send(reply)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=misbehave, daemon=True).start()
        _, port = listener.getsockname()
        target = StandInTarget(port)
        target.add("a", 5)
        assert target.step().outcome == "unavailable"
        assert target.drafts == {"a": []}


def test_an_answer_that_never_comes_whole_ends_the_connection(monkeypatch):
    monkeypatch.setattr(link, "_OVERDUE_SECONDS", 0.01)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(10)
        dialer = Dialer(SECRET)
        dialer.want(Address(*listener.getsockname()), "target", "node")
        ours = Link(dialer, vocab=VOCAB, deadline=0.02)
        with accepted_as_drafter(listener) as theirs:
            wait_for(ours.ready)
            theirs.socket.send(encoded_answer([[1]], serial=0)[:-1])
            assert ours.exchange(ask_for(Update(0, 0, [1, 2], True)), NO_PAYLOAD) == "timeout"
            wait_for(lambda: not ours.is_working() and dialer.connection is None)
            redialled, _ = listener.accept()
            redialled.close()
