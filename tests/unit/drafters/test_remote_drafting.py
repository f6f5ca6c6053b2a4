"""The target's session and the drafter's server, over real sockets, around a model with known drafts."""

import contextlib
import random
import socket
import threading
import time

import pytest
import torch

from foredraft.drafters.service import state
from foredraft.drafters.service.batcher import Batcher
from foredraft.drafters.wire import link, protocol
from foredraft.drafters.wire.connection import Connection, Frame
from foredraft.drafters.wire.dialer import Address, Dialer
from foredraft.drafters.wire.features import pack_rows
from foredraft.drafters.wire.link import Link
from foredraft.drafters.wire.protocol import (
    HEADER,
    LOST,
    REFUSED,
    Answer,
    Ask,
    Features,
    ProtocolError,
    Update,
)
from foredraft.drafters.wire.session import Session
from foredraft.drafters.wire.steps import Progress
from tests.support.drafting import SECRET, SumModel, continuation, serving
from tests.support.serving import wait_for


class Target:
    """Plays a target's engine: verifies each proposal up to a random point, and adds a token of its own."""

    def __init__(self, port, deadline=10.0, name="target", eight_bit=False):
        self.dialer, self.name, self.eight_bit = Dialer(SECRET), name, eight_bit
        self.session = Session(Link(self.dialer, 97, deadline))
        self.random, self.tokens, self.computed, self.drafts = random.Random(0), {}, {}, {}
        self.use(port)

    def use(self, port):
        self.dialer.want(Address("127.0.0.1", port), self.name, "node")
        wait_for(lambda: self.dialer.connection)

    def add(self, name, length, cached=0):
        self.tokens.setdefault(name, self.random.choices(range(97), k=length))
        self.computed[name], self.drafts[name] = cached, []
        self.session.add(name, self.tokens[name])

    def finish(self, name):
        del self.tokens[name]
        self.session.finish([name])

    def step(self, chunk=16, hidden_states=()):
        batch, row = [], 0
        for name, tokens in self.tokens.items():
            start, drafts, sampled = self.computed[name], self.drafts[name], None
            if len(tokens) - start <= chunk:
                tokens += [
                    *drafts[: self.random.randint(0, len(drafts))],
                    sampled := self.random.randrange(97),
                ]
            self.computed[name] = start + chunk if sampled is None else len(tokens) - 1
            batch.append(Progress(name, start, tokens[start : self.computed[name]], sampled, row))
            row += len(batch[-1].kept) + 1  # as if one draft had been rejected
        features = None
        if hidden_states:
            features = pack_rows(hidden_states, torch.arange(len(hidden_states[0])), self.eight_bit)
        (proposals, _), exchange = self.session.propose(batch, 3, features)
        self.drafts = dict(zip(self.tokens, proposals, strict=True))
        for name, drafts in self.drafts.items() if not hidden_states else ():
            assert drafts in ([], continuation(self.tokens[name], 3))
        return exchange

    def step_until_all_draft(self):
        wait_for(lambda: [self.step() for _ in range(3)] and all(self.drafts.values()), 10)


@contextlib.contextmanager
def connected(port, secret=SECRET):
    with contextlib.closing(Connection(socket.create_connection(("127.0.0.1", port)))) as connection:
        connection.authenticate(secret, "peer", "node", as_drafter=False)
        yield connection


def ask(connection, *updates):
    connection.send(Ask(0, 3, list(updates), []))
    return connection.receive(10).message.proposals


def test_each_round_computes_only_what_is_new_and_rolls_rejected_drafts_back():
    with serving(model := SumModel()) as server:
        target = Target(server.port)
        target.add("a", 5)
        target.add("b", 9)
        for _ in range(20):
            assert target.step().outcome == "answered"
            assert all(target.drafts.values())
        assert len(model.passes) == 20
        assert sum(map(sum, model.passes)) == sum(target.computed.values())


def test_chunked_prefill_a_prefix_hit_and_preemption_all_end_in_right_drafts():
    with serving(model := SumModel()) as server:
        target = Target(server.port)
        target.add("chunked", 70)
        target.add("cached", 90, cached=80)
        target.step_until_all_draft()
        target.add("chunked", 0)  # preempted: its prefill starts again
        target.step_until_all_draft()
        assert sum(map(sum, model.passes)) == sum(target.computed.values())  # nothing was computed twice


def test_a_prompt_sent_ahead_is_computed_before_the_target_has_finished_it_and_only_once():
    with serving(model := SumModel(), overlap=True) as server:
        target = Target(server.port)
        target.add("long", 40)
        target.add("single", 1)
        target.session.send_prompts(["long", "single", "gone"])
        wait_for(lambda: sum(map(sum, model.passes)) == 39)
        target.finish("single")
        while not target.drafts["long"]:
            target.step()
        assert sum(map(sum, model.passes)) == 40


def test_finishing_or_leaving_frees_the_drafters_state():
    with serving(SumModel()) as server:
        staying, leaving = Target(server.port), Target(server.port, name="other")
        for target in (staying, leaving):
            target.add("a", 5)
            target.add("b", 5)
            target.step()
        staying.finish("a")
        staying.step()
        assert server.status().requests == 3
        staying.finish("b")  # no step follows this one
        leaving.dialer.hang_up()
        wait_for(lambda: (server.status().requests, server.status().kv_blocks_used) == (0, 0))


def test_targets_that_ask_during_a_pass_share_the_next_one():
    with serving(model := SumModel()) as server, contextlib.ExitStack() as stack:
        peers = [stack.enter_context(connected(server.port)) for _ in range(3)]
        wait_for(lambda: [ask(peer, Update(9, 0, [1, 1], True)) for peer in peers])
        model.may_run.clear()
        for index, peer in enumerate(peers):
            peer.send(Ask(0, 3, [Update(0, 0, [index, 5], True)], []))
            time.sleep(0.1)
        model.may_run.set()
        answers = [peer.receive(10).message for peer in peers]
        assert [answer.proposals for answer in answers] == [
            [continuation([index, 5], 3)] for index in range(3)
        ]
        assert server.status().shared_passes == 1
        assert answers[1].queue_ns > 0.1e9  # it lay unread while the model ran


def test_a_full_drafter_refuses_newcomers_and_evicts_only_idle_requests(monkeypatch):
    with serving(SumModel(blocks=6)) as server, connected(server.port) as peer:
        first, second = Update(0, 0, [1] * 13, True), Update(1, 0, [2] * 13, True)
        assert ask(peer, first, second) == [continuation(first.tokens, 3), REFUSED]
        monkeypatch.setattr(state, "IDLE_SECONDS", 0)
        assert ask(peer, second) == [continuation(second.tokens, 3)]
        assert ask(peer, Update(0, 12, [1, 1], True)) == [LOST]
        assert (server.status().evictions, server.status().kv_blocks_used) == (1, 4)


def test_a_request_past_the_drafters_context_goes_on_without_drafts_beside_one_that_has_them():
    with serving(SumModel(context=30)) as server:
        target = Target(server.port)
        target.add("long", 28, cached=20)
        target.add("short", 3)
        target.step()
        assert [bool(drafts) for drafts in target.drafts.values()] == [False, True]


def test_a_target_resends_what_the_drafter_has_lost(monkeypatch):
    monkeypatch.setattr(state, "IDLE_SECONDS", 0)
    with serving(SumModel(slots=1)) as server, connected(server.port) as rival, serving(SumModel()) as fresh:
        target = Target(server.port)
        target.add("a", 5)
        target.step()
        ask(rival, Update(0, 0, [1, 2], True))
        assert [target.step() and bool(target.drafts["a"]) for _ in range(2)] == [False, True]
        target.use(fresh.port)
        target.step()
        assert target.drafts["a"]


def test_a_frozen_drafter_costs_one_deadline_and_is_used_again_when_it_wakes():
    with serving(model := SumModel()) as server:
        target = Target(server.port, deadline=0.3)
        target.add("a", 5)
        model.may_run.clear()
        assert [target.step().outcome for _ in range(4)] == [
            "timeout",
            "unavailable",
            "unavailable",
            "unavailable",
        ]
        model.may_run.set()
        target.step_until_all_draft()


@pytest.mark.parametrize(
    "reply",
    [
        b"HTTP/1.1 400 Bad Request\r\n\r\n",
        protocol.encode(Answer(1, [[97]], 0, 0)),
        protocol.encode(Answer(1, [[-1]], 0, 0)),
        protocol.encode(Answer(1, [[1, 2, 3, 4]], 0, 0)),
        protocol.encode(Answer(1, [], 0, 0)),
        protocol.encode(Answer(7, [[1]], 0, 0)),
        b"",
    ],
)
def test_a_bad_answer_gives_no_drafts(reply):
    def misbehave():
        with contextlib.closing(Connection(listener.accept()[0])) as connection:
            connection.authenticate(SECRET, "drafter", "node", as_drafter=True)
            connection.receive(10)
            connection.socket.send(reply)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=misbehave, daemon=True).start()
        target = Target(listener.getsockname()[1])
        target.add("a", 5)
        assert (target.step().outcome, target.drafts) == ("unavailable", {"a": []})


def test_an_answer_that_never_comes_whole_ends_the_connection(monkeypatch):
    monkeypatch.setattr(link, "_OVERDUE_SECONDS", 0.01)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(10)
        (dialer := Dialer(SECRET)).want(Address(*listener.getsockname()), "target", "node")
        ours = Link(dialer, vocab=97, deadline=0.02)
        with contextlib.closing(Connection(listener.accept()[0])) as theirs:
            theirs.authenticate(SECRET, "drafter", "node", as_drafter=True)
            wait_for(ours.ready)
            theirs.socket.send(protocol.encode(Answer(1, [[1]], 0, 0))[:-1])
            assert ours.exchange(Ask(1, 3, [Update(0, 0, [1, 2], True)], []), memoryview(b"")) == "timeout"
            wait_for(lambda: not ours.is_working() and dialer.connection is None)
            listener.accept()[0].close()  # it dials again


@pytest.mark.parametrize("eight_bit", [False, True])
def test_the_hidden_states_of_the_kept_rows_reach_the_model(eight_bit):
    hidden_states = torch.randn(2, 12, 50_000).bfloat16()  # more than a socket's buffer holds
    with serving(model := SumModel(feature_width=100_000)) as server:
        target = Target(server.port, eight_bit=eight_bit)
        target.add("a", 4)
        target.add("cached", 20, cached=15)
        target.step(hidden_states=list(hidden_states))
    for features, rows in zip(model.features, (slice(0, 4), slice(5, 10)), strict=True):
        tolerance = {"rtol": 0.07, "atol": 1e-4} if eight_bit else {"rtol": 0, "atol": 0}
        torch.testing.assert_close(features, torch.cat([*hidden_states[:, rows]], 1), **tolerance)


def test_a_repeated_prompt_is_computed_once_and_only_within_its_scope():
    prompt = list(range(18))
    with serving(model := SumModel()) as server, connected(server.port) as peer:
        for number, scope in enumerate((0, 0, 7)):
            assert ask(peer, Update(number, 0, prompt, True, scope=scope)) == [continuation(prompt, 3)]
        assert model.passes == [[17], [1], [17]]
        assert ask(peer, Update(0, 3, [5, 5], True)) == [LOST]  # it would write to a shared block
        assert ask(peer, Update(1, 17, [17, 4], True)) == [continuation([*prompt, 4], 3)]


def test_cached_blocks_give_way_to_new_requests():
    with serving(SumModel(blocks=6)) as server, connected(server.port) as peer:
        for first in (1, 2, 1, 3, 3):
            prompt = [first] * 18
            assert ask(peer, Update(0, 0, prompt, True)) == [continuation(prompt, 3)]
        assert server.status().cached_tokens == 16


def test_tokens_whose_features_never_came_are_cut_out_unless_their_blocks_are_cached():
    features = [torch.ones(40, 4)]
    with serving(SumModel(feature_width=4)) as server:
        target = Target(server.port)
        target.add("first", 22, cached=12)
        target.step(hidden_states=features)
        assert target.drafts["first"] == continuation(target.tokens["first"][12:], 3)
        target.step(hidden_states=features)
        assert target.drafts["first"] == continuation(target.tokens["first"][12:], 3)
        target.add("whole", 14)
        target.step(hidden_states=features)
        target.tokens["again"] = target.tokens["whole"][:12] + [96] * 5
        target.add("again", 0, cached=12)
        target.step(hidden_states=features)
        assert target.drafts["again"] == continuation(target.tokens["again"], 3)


def test_features_wait_with_their_tokens_while_the_drafter_is_behind():
    model = SumModel(feature_width=4, pass_tokens=8)
    batcher, rows = Batcher(model), torch.arange(30.0)[:, None].expand(30, 4).contiguous()
    for start in (0, 10, 20):
        packed = pack_rows([rows], torch.arange(start, start + 10), False)
        layout, payload = packed.layout, packed.payload(list(range(10)))
        update = Update(0, start, [1] * 11, False, 10)
        batcher.accept("target", Frame(Ask(0, 3, [update], [], layout), payload, 0))
        batcher.run_pass()
        list(batcher.answers())
    while batcher.state.behind:
        batcher.run_pass()
    assert torch.equal(torch.cat(model.features), rows)


def is_dropped(connection):
    with pytest.raises(ConnectionError):
        [connection.receive(10) for _ in range(3)]
    return True


def test_a_peer_without_the_secret_is_refused():
    with serving(model := SumModel()) as server:
        with pytest.raises(ProtocolError, match="secret"), connected(server.port, b"guess"):
            pass
        for opening in (
            protocol.encode(Ask(0, 3, [Update(0, 0, [1, 2], True)], [])),
            HEADER.pack(b"FD", 1, 600, 0),
        ):
            stranger = Connection(socket.create_connection(("127.0.0.1", server.port)))
            stranger.socket.send(opening)
            assert is_dropped(stranger)
        assert (server.status().targets, model.passes) == ({}, [])


@pytest.mark.parametrize(
    "frame",
    [
        HEADER.pack(b"FD", 2, 10, 0),
        HEADER.pack(b"FD", 1, 10, 2**31),
        protocol.encode(Answer(0, [], 0, 0)),
        protocol.encode(Ask(0, 3, [Update(0, 0, [1, 97], True)], [])),
        protocol.encode(Ask(0, 3, [Update(0, 0, [1], True)], [])),
        protocol.encode(Ask(0, 3, [Update(0, 0, [1, 2], True)] * 2, [])),
        protocol.encode(Ask(0, 3, [Update(0, 0, [1, 2], True, 1)], [])),
        protocol.encode(Ask(0, 3, [Update(0, 0, [1, 2], True, 1)], [], Features(1, 4, "float32", False)), 3)
        + b"abc",
    ],
)
def test_a_bad_frame_drops_its_sender_and_no_one_else(frame):
    with serving(SumModel()) as server, connected(server.port) as good, connected(server.port) as bad:
        bad.socket.send(frame)
        assert is_dropped(bad)
        assert ask(good, Update(0, 0, [1, 2], True)) == [continuation([1, 2], 3)]


def test_another_version_is_named():
    with pytest.raises(ProtocolError, match="version 2, and this release speaks 1"):
        protocol.decode_header(HEADER.pack(b"FD", 2, 10, 0), 100)
