"""Drafters for tests, outside Ray."""

import contextlib
import multiprocessing
import os
import threading
from pathlib import Path

import torch

from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.learning.messages import LocalVersion
from foredraft.drafters.service.server import DraftServer
from foredraft.drafters.service.state import DrafterCapacity
from foredraft.drafters.wire.drafts import Drafts
from tests.engines.standin.platform import configuring

ON_GPU = bool(os.environ.get("FOREDRAFT_TEST_GPU"))  # set by `make test-gpu`
SECRET = b"s" * 32


def _serve(config, pipe):
    from foredraft.engine.launch.drafting import load_drafter

    with configuring(config.drafter):
        model = load_drafter(Pair.open(config, Path()), not ON_GPU)
    server = DraftServer(model, "127.0.0.1", SECRET, "drafter", "node", config.drafter.overlap)

    def answer():
        for method in iter(pipe.recv, None):
            if isinstance(method, LocalVersion):
                pipe.send(server.change_version(method.key, model.prepare_version(method.file)).result())
            else:
                pipe.send(server.status() if method == "status" else model._core.collective_rpc(method)[0])

    threading.Thread(target=answer, daemon=True).start()
    pipe.send(server.port)
    server.serve()


class DrafterProcess:
    """The real drafter, on vLLM, in a process of its own."""

    def __init__(self, config):
        self._pipe, theirs = multiprocessing.Pipe()
        context = multiprocessing.get_context("spawn" if ON_GPU else "forkserver")
        self.process = context.Process(target=_serve, args=(config, theirs))
        self.process.start()
        theirs.close()
        self.port = self._pipe.recv()

    def status(self):
        return self.call("status")

    def use_version(self, version):
        self.call(version)

    def call(self, method):
        """What a method of its worker returns."""
        self._pipe.send(method)
        return self._pipe.recv()

    def close(self):
        self.process.kill()
        self.process.join()


def continuation(tokens, length):
    """What `SumModel` drafts: each token depends on the value and the place of every token before it."""
    tokens = list(tokens)
    for _ in range(length):
        tokens.append(sum(place * token for place, token in enumerate(tokens, 1)) % 97)
    return tokens[len(tokens) - length :]


class SumModel:
    """A stand-in for a drafter's model, which needs no vLLM.

    Its paged cache holds the tokens themselves, so a wrong or shared block shows in its drafts.
    """

    device = torch.device("cpu")

    def __init__(self, **limits):
        sizes = {
            "slots": 8,
            "blocks": 64,
            "block_size": 4,
            "context": 200,
            "vocab": 97,
            "length": 3,
            "pass_tokens": 32,
        }
        self.capacity = DrafterCapacity(**sizes | limits)
        self.passes = []  # the tokens of each request, in each pass
        self.features = []
        self.may_run = threading.Event()
        self.may_run.set()
        self._cache = {}

    def draft(self, work, length, prices=None):
        self.may_run.wait()
        self.passes.append([count for _, count in work])
        assert sum(count + 1 for _, count in work) <= self.capacity.pass_tokens
        drafts = []
        for request, count in work:
            end = request.computed + count + 1
            cells = self._cells_of(request)
            self._cache.update(
                zip(cells[request.computed : end], request.tokens[request.computed : end], strict=True)
            )
            drafts.append(continuation([self._cache[cell] for cell in cells[:end]], length))
            self._cache.update(zip(cells[end : end + length], drafts[-1], strict=True))
            runs = [tensor[first : first + rows] for tensor, first, rows in request.features]
            if runs:
                self.features.append(torch.cat(runs)[:count])
        return Drafts(drafts)

    def survey(self, work):
        """It expects its own draft, or else one of the two tokens above it."""
        self.draft(work, 0)
        found = []
        for request, count in work:
            cells = self._cells_of(request)
            ends = range(request.computed + 2, request.computed + count + 2)
            best = [continuation([self._cache[cell] for cell in cells[:end]], 1)[0] for end in ends]
            found.append([{token: 0.6, (token + 1) % 97: 0.3, (token + 2) % 97: 0.1} for token in best])
        return found

    def _cells_of(self, request):
        """The place in the cache of each of a request's positions."""
        return [(block, offset) for block in request.blocks for offset in range(self.capacity.block_size)]

    def copy_blocks(self, pairs):
        for source, copy in pairs:
            self._cache |= {(copy, i): self._cache.get((source, i)) for i in range(self.capacity.block_size)}


@contextlib.contextmanager
def serving(model, overlap=False):
    """A draft server for `model`, on a thread of this process."""
    server = DraftServer(model, "127.0.0.1", SECRET, "drafter", "node", overlap)
    thread = threading.Thread(target=server.serve, daemon=True)
    thread.start()
    try:
        yield server
    finally:
        model.may_run.set()
        server.stop()
        thread.join()
