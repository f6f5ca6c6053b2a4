"""Stand-ins for the two ends of remote drafting, which talk to the real other end over real sockets.

The drafter in these tests serves `SumModel`, whose right drafts `continuation` gives.
"""

import contextlib
import random
import socket

import pytest
import torch

from foredraft.drafters.wire.connection import Connection, Frame
from foredraft.drafters.wire.dialer import Address, Dialer
from foredraft.drafters.wire.features import pack_rows
from foredraft.drafters.wire.link import Link
from foredraft.drafters.wire.protocol import NO_PAYLOAD, Ask
from foredraft.drafters.wire.session import Session
from foredraft.drafters.wire.steps import Progress
from tests.support.drafting import SECRET, continuation
from tests.support.serving import wait_for

VOCAB = 97  # `SumModel`'s
LENGTH = 3  # of a proposal
CHUNK = 16  # the most tokens of a prompt that one step computes


class StandInTarget:
    """A stand-in for a target's engine, around the real session, link and dialer.

    Each step accepts a random number of a request's drafts, and adds a random token of its own.
    """

    def __init__(self, port, deadline=10.0, name="target", eight_bit=False):
        self.dialer = Dialer(SECRET)
        self.session = Session(Link(self.dialer, VOCAB, deadline))
        # These three are by request.
        self.tokens = {}
        self.computed = {}
        self.drafts = {}
        self._name = name
        self._eight_bit = eight_bit
        self._random = random.Random(0)
        self.use(port)

    def use(self, port):
        self.dialer.want(Address("127.0.0.1", port), self._name, "node")
        wait_for(lambda: self.dialer.connection)

    def add(self, name, length, cached=0):
        """Add a request with a random prompt, whose first `cached` tokens are a prefix-cache hit."""
        self.add_prompt(name, self._random.choices(range(VOCAB), k=length), cached)

    def add_prompt(self, name, prompt, cached=0):
        self.tokens[name] = prompt
        self.computed[name] = cached
        self.drafts[name] = []
        self.session.add(name, prompt)

    def preempt(self, name):
        """Start the request's prefill again."""
        self.add_prompt(name, self.tokens[name])

    def finish(self, name):
        del self.tokens[name]
        self.session.finish([name])

    def step(self, hidden_states=None):
        """Take a step, and return how its exchange went. Without features it fails for any wrong draft."""
        batch = []
        row = 0
        for name in self.tokens:
            progress = self._compute(name, row)
            batch.append(progress)
            row += len(progress.kept) + 1  # as if one draft had been rejected
        features = None
        if hidden_states is not None:
            every_row = torch.arange(len(hidden_states[0]))
            features = pack_rows(hidden_states, every_row, self._eight_bit)

        drafts, exchange = self.session.propose(batch, LENGTH, features)
        self.drafts = dict(zip(self.tokens, drafts.tokens, strict=True))
        if features is None:
            for name, proposal in self.drafts.items():
                assert proposal in ([], continuation(self.tokens[name], LENGTH))
        return exchange

    def step_until_all_have_drafts(self):
        def all_have_drafts():
            for _ in range(3):
                self.step()
            return all(self.drafts.values())

        wait_for(all_have_drafts, 10)

    def _compute(self, name, row):
        tokens = self.tokens[name]
        start = self.computed[name]
        if len(tokens) - start > CHUNK:
            sampled = None
            end = start + CHUNK
        else:
            accepted = self._random.randint(0, len(self.drafts[name]))
            sampled = self._random.randrange(VOCAB)
            tokens += [*self.drafts[name][:accepted], sampled]
            end = len(tokens) - 1
        self.computed[name] = end
        return Progress(request=name, start=start, kept=tokens[start:end], sampled=sampled, row=row)


@contextlib.contextmanager
def connected(port, secret=SECRET):
    """A bare connection to a drafter, after the handshake."""
    with contextlib.closing(Connection(socket.create_connection(("127.0.0.1", port)))) as connection:
        connection.authenticate(secret, "peer", "node", as_drafter=False)
        yield connection


@contextlib.contextmanager
def accepted_as_drafter(listener):
    """The next connection to this socket, after the drafter's side of the handshake."""
    sock, _ = listener.accept()
    with contextlib.closing(Connection(sock)) as connection:
        connection.authenticate(SECRET, "drafter", "node", as_drafter=True)
        yield connection


def ask_for(*updates, features=None):
    return Ask(serial=0, length=LENGTH, updates=list(updates), finished=[], features=features)


def frame_of(*updates, arrived_ns=0):
    """An ask, as the server hands it to its batcher."""
    return Frame(ask_for(*updates), NO_PAYLOAD, arrived_ns)


def ask(connection, *updates):
    """The proposals with which the drafter answers these updates."""
    connection.send(ask_for(*updates))
    return connection.receive(10).message.proposals


def assert_dropped(connection):
    def read_to_the_end():
        while connection.receive(10) is not None:
            pass

    with pytest.raises(ConnectionError):
        read_to_the_end()


def tokens_computed_by(model):
    return sum(sum(counts) for counts in model.passes)
