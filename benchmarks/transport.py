"""What remote drafting adds to a round, on loopback, apart from the draft model's own work.

Two processes run the real session, sockets, batcher and state. The model answers at once, so the whole time
from the verifier's tensors to the tensor of drafts is overhead. Each request commits 1 to 5 tokens a round.
"""

import logging
import multiprocessing
import random
import statistics
import time
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import psutil
import torch

from foredraft.cli.output.terminal import print_json
from foredraft.drafters.service.server import DraftServer
from foredraft.drafters.service.state import Capacity
from foredraft.drafters.wire.dialer import Address, Dialer
from foredraft.drafters.wire.drafts import Drafts
from foredraft.drafters.wire.features import pack_rows
from foredraft.drafters.wire.link import Link
from foredraft.drafters.wire.session import Session
from foredraft.drafters.wire.steps import kept_rows, read_step, to_slots

LENGTH, ROWS, VOCAB, ROUNDS, WARM_UP = 4, 5, 150_000, 300, 50
CASES = (  # batch, context, targets, and whether hidden states travel
    (1, 1000, 1, False),
    (6, 1000, 1, False),
    (64, 1000, 1, False),
    (64, 14_000, 1, False),
    (64, 1000, 10, False),
    (1, 1000, 1, True),
    (64, 1000, 1, True),
)
WIDTH = 4096  # of bfloat16: 8 KiB a token
SECRET = b"benchmark"


class InstantModel:
    capacity = Capacity(
        slots=640,
        blocks=1 << 18,
        block_size=16,
        context=1 << 16,
        vocab=VOCAB,
        length=LENGTH,
        pass_tokens=1 << 17,
    )
    device = torch.device("cpu")

    def draft(self, work: Any, length: int) -> Drafts:
        return Drafts([[VOCAB - 1] * length for _ in work])


def serve(pipe: Any, features: bool) -> None:
    torch.set_num_threads(1)
    model = InstantModel()
    model.capacity = replace(model.capacity, feature_width=WIDTH * features)
    server = DraftServer(model, "127.0.0.1", SECRET, "drafter", "node")
    pipe.send(server.port)
    server.serve()


class Target:
    def __init__(self, port: int, batch_size: int, context: int, features: bool) -> None:
        dialer, rng = Dialer(SECRET), random.Random(0)
        dialer.want(Address("127.0.0.1", port), "target", "node")
        while dialer.connection is None:
            time.sleep(0.01)
        self.session, self._size = Session(Link(dialer, VOCAB, 10)), batch_size
        self._hidden_states = [torch.randn(batch_size * ROWS, WIDTH).bfloat16()] if features else []
        self.names = [str(index) for index in range(batch_size)]
        for name in self.names:
            self.session.add(name, rng.choices(range(VOCAB), k=context + 1))
        self._computed = torch.full((batch_size,), context, dtype=torch.int32)

    def round(self) -> tuple[float, bool]:
        """Its milliseconds, and whether every request got drafts."""
        size = self._size
        batch = SimpleNamespace(
            req_ids=self.names,
            num_reqs=size,
            num_tokens=size * ROWS,
            idx_mapping=torch.arange(size),
            query_start_loc=torch.arange(size + 1, dtype=torch.int32) * ROWS,
            seq_lens=self._computed + ROWS,
            input_ids=torch.randint(VOCAB, (size * ROWS,)).int(),
        )
        sampled, last = torch.randint(1, ROWS + 1, (size,)).int(), torch.randint(VOCAB, (size, 1))
        rejected, self._computed = ROWS - sampled, self._computed + sampled
        started = time.perf_counter()
        features = None
        if self._hidden_states:
            features = pack_rows(self._hidden_states, kept_rows(batch, rejected), eight_bit=False)
        reading = read_step(batch, sampled, rejected, SimpleNamespace(last_sampled_tokens=last), known={})
        (proposals, _), _ = self.session.propose(reading.progress, LENGTH, features)
        to_slots(proposals, LENGTH, InstantModel.device)
        return 1e3 * (time.perf_counter() - started), all(proposals)


def measure(batch: int, context: int, targets: int, features: bool) -> dict[str, Any]:
    """Several targets ask in turn, so that the time is the drafter's and not a queue's."""
    ours, theirs = multiprocessing.Pipe()
    (
        drafter := multiprocessing.get_context("spawn").Process(
            target=serve, args=(theirs, features), daemon=True
        )
    ).start()
    port, memory = ours.recv(), psutil.Process(drafter.pid).memory_info
    pool = [Target(port, batch, context, features) for _ in range(targets)]
    while not all([target.round()[1] for _ in range(WARM_UP) for target in pool][-targets:]):
        pass  # the drafter is catching up with the prompts
    before = memory().rss
    times, drafted = zip(*(target.round() for _ in range(ROUNDS) for target in pool), strict=True)
    grown = memory().rss - before
    drafter.kill()
    if not all(drafted):
        raise SystemExit("a round got no drafts")
    return {
        "batch": batch,
        "context": context,
        "targets": targets,
        "feature_bytes_per_token": 2 * WIDTH * features,
        "mean_ms": statistics.mean(times),
        "p99_ms": statistics.quantiles(times, n=100)[-1],
        "drafter_bytes_per_request_round": grown / len(times) / batch,
    }


def main() -> None:
    torch.set_num_threads(1)
    logging.getLogger("foredraft").setLevel(logging.ERROR)
    print_json([measure(*case) for case in CASES])


if __name__ == "__main__":
    main()
