"""What remote drafting adds to a round, on loopback, apart from the draft model's own work.

Two processes run the real session, sockets, batcher and state. The model answers at once, so the whole time
from the verifier's tensors to the tensor of drafts is overhead. Each request commits 1 to 5 tokens a round.
"""

import multiprocessing
import random
import statistics
import time
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch

from foredraft.cli.terminal import print_json
from foredraft.drafters.batcher import Drafts
from foredraft.drafters.dialer import Address, Dialer
from foredraft.drafters.link import Link
from foredraft.drafters.server import DraftServer
from foredraft.drafters.session import Session
from foredraft.drafters.state import Capacity
from foredraft.drafters.steps import read_progress, to_slots

LENGTH, VOCAB, PROMPT, ROUNDS, WARM_UP = 4, 150_000, 200, 1000, 50
WIDTH = 4096  # of bfloat16: 8 KiB a token
SECRET = b"benchmark"


class InstantModel:
    capacity = Capacity(
        slots=64,
        blocks=1 << 16,
        block_size=16,
        context=1 << 16,
        vocab=VOCAB,
        length=LENGTH,
        pass_tokens=16_384,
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


def measure(port: int, batch_size: int, features: bool) -> dict[str, Any]:
    dialer, rng = Dialer(SECRET), random.Random(0)
    dialer.want(Address("127.0.0.1", port), "target", "node")
    while dialer.connection is None:
        time.sleep(0.01)
    session = Session(Link(dialer, VOCAB, 10))
    hidden_states = [torch.randn(batch_size * (LENGTH + 1), WIDTH).bfloat16()] if features else []
    names, rows = [str(index) for index in range(batch_size)], LENGTH + 1
    for name in names:
        session.add(name, rng.choices(range(VOCAB), k=PROMPT + 1))
    starts = torch.arange(batch_size + 1, dtype=torch.int32) * rows
    batch = SimpleNamespace(req_ids=names, idx_mapping=torch.arange(batch_size), query_start_loc=starts)
    computed, times = torch.full((batch_size,), PROMPT, dtype=torch.int32), []
    for _ in range(WARM_UP + ROUNDS):
        batch.seq_lens, batch.input_ids = computed + rows, torch.randint(VOCAB, (batch_size * rows,)).int()
        sampled, last = torch.randint(1, rows + 1, (batch_size,)).int(), torch.randint(VOCAB, (batch_size, 1))
        rejected, computed = rows - sampled, computed + sampled
        started = time.perf_counter()
        (proposals, _), _ = session.propose(
            read_progress(batch, sampled, rejected, last), LENGTH, hidden_states
        )
        to_slots(proposals, LENGTH, InstantModel.device)
        times.append(1e3 * (time.perf_counter() - started))
        if not all(proposals):
            raise SystemExit("a round got no drafts")
    session.finish(names)
    times = times[WARM_UP:]
    spread = {
        "mean_ms": statistics.mean(times),
        "p50_ms": statistics.median(times),
        "p99_ms": statistics.quantiles(times, n=100)[-1],
    }
    return {"batch": batch_size, "feature_bytes_per_token": 2 * WIDTH * features, **spread}


def main() -> None:
    torch.set_num_threads(1)
    results = []
    for features in (False, True):
        ours, theirs = multiprocessing.Pipe()
        multiprocessing.get_context("spawn").Process(
            target=serve, args=(theirs, features), daemon=True
        ).start()
        port = ours.recv()
        results += [measure(port, batch_size, features) for batch_size in (1, 64)]
    print_json(results)


if __name__ == "__main__":
    main()
