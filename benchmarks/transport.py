"""What remote drafting adds to a round, on loopback, apart from the draft model's own work.

Two processes run the real session, sockets, batcher and state. The model is a stand-in that answers at once,
so the whole time from the verifier's tensors to the tensor of drafts is overhead. Each request commits 1 to
5 tokens a round.
"""

import logging
import multiprocessing
import random
import statistics
import time
from dataclasses import asdict, dataclass
from multiprocessing.connection import Connection
from types import SimpleNamespace

import psutil
import torch

from foredraft.cli.output.terminal import print_json
from foredraft.drafters.service.model import PassWork
from foredraft.drafters.service.server import DraftServer
from foredraft.drafters.service.state import DrafterCapacity
from foredraft.drafters.wire.dialer import Address, Dialer
from foredraft.drafters.wire.drafts import Drafts
from foredraft.drafters.wire.features import pack_rows
from foredraft.drafters.wire.link import Link
from foredraft.drafters.wire.session import Session
from foredraft.drafters.wire.steps import kept_rows, read_step, to_slots

LENGTH = 4  # of a proposal
ROWS = LENGTH + 1  # that a step computes for each request
VOCAB = 150_000
WIDTH = 4096  # of a hidden state, which makes 8 KiB a token
DTYPE = torch.bfloat16
DEVICE = torch.device("cpu")
ROUNDS = 300
WARM_UP_ROUNDS = 50
DEADLINE_SECONDS = 10
SECRET = b"benchmark"


@dataclass(frozen=True)
class Case:
    """One load on a drafter."""

    batch: int  # the requests of each target
    context: int = 1000  # the tokens of each prompt
    targets: int = 1
    feature_width: int = 0  # 0 if no hidden states travel


CASES = (
    Case(batch=1),
    Case(batch=6),
    Case(batch=64),
    Case(batch=64, context=14_000),
    Case(batch=64, targets=10),
    Case(batch=1, feature_width=WIDTH),
    Case(batch=64, feature_width=WIDTH),
)


@dataclass(frozen=True)
class Result:
    """A case and its figures, as they are printed."""

    batch: int
    context: int
    targets: int
    feature_bytes_per_token: int
    mean_ms: float
    p99_ms: float
    drafter_bytes_per_request_round: float  # the growth of its resident memory


@dataclass(frozen=True)
class Round:
    """One target's exchange with the drafter."""

    milliseconds: float
    all_drafted: bool


class InstantModel:
    """A stand-in for the draft model, which takes no time."""

    device = DEVICE

    def __init__(self, feature_width: int) -> None:
        self.capacity = DrafterCapacity(
            slots=640,
            blocks=1 << 18,
            block_size=16,
            context=1 << 16,
            vocab=VOCAB,
            length=LENGTH,
            pass_tokens=1 << 17,
            feature_width=feature_width,
        )

    def draft(self, work: PassWork, length: int, prices: object = None) -> Drafts:
        return Drafts([[VOCAB - 1] * length for _ in work])


def serve(pipe: Connection, feature_width: int) -> None:
    """The drafter's process. It sends its port through the pipe."""
    torch.set_num_threads(1)
    server = DraftServer(InstantModel(feature_width), "127.0.0.1", SECRET, replica="drafter", node="node")
    pipe.send(server.port)
    server.serve()


class StandInTarget:
    """A real session, fed with made-up results of a verifier in stand-ins for vLLM's batch and state."""

    def __init__(self, port: int, case: Case) -> None:
        dialer = Dialer(SECRET)
        dialer.want(Address("127.0.0.1", port), "target", "node")
        while dialer.connection is None:
            time.sleep(0.01)
        self._session = Session(Link(dialer, VOCAB, DEADLINE_SECONDS))

        rng = random.Random(0)
        self._names = [str(index) for index in range(case.batch)]
        for name in self._names:
            self._session.add(name, rng.choices(range(VOCAB), k=case.context + 1))
        self._computed = torch.full((case.batch,), case.context, dtype=torch.int32)  # [requests]
        self._hidden_states = None
        if case.feature_width:
            self._hidden_states = torch.randn(case.batch * ROWS, case.feature_width).to(DTYPE)

    def play_round(self) -> Round:
        requests = len(self._names)
        batch = SimpleNamespace(
            req_ids=self._names,
            num_reqs=requests,
            num_tokens=requests * ROWS,
            idx_mapping=torch.arange(requests),
            query_start_loc=torch.arange(requests + 1, dtype=torch.int32) * ROWS,
            seq_lens=self._computed + ROWS,
            input_ids=torch.randint(VOCAB, (requests * ROWS,)).int(),
        )
        num_sampled = torch.randint(1, ROWS + 1, (requests,)).int()
        num_rejected = ROWS - num_sampled
        states = SimpleNamespace(last_sampled_tokens=torch.randint(VOCAB, (requests, 1)))
        self._computed += num_sampled

        started = time.perf_counter()
        features = None
        if self._hidden_states is not None:
            features = pack_rows([self._hidden_states], kept_rows(batch, num_rejected), eight_bit=False)
        reading = read_step(batch, num_sampled, num_rejected, states, known={})
        drafts, _ = self._session.propose(reading.progress, LENGTH, features)
        to_slots(drafts.tokens, LENGTH, DEVICE)
        seconds = time.perf_counter() - started
        return Round(milliseconds=1e3 * seconds, all_drafted=all(drafts.tokens))


def play(targets: list[StandInTarget], rounds: int) -> list[Round]:
    """Let the targets ask in turn, so that the time is the drafter's and not a queue's."""
    return [target.play_round() for _ in range(rounds) for target in targets]


def warm_up(targets: list[StandInTarget]) -> None:
    """Play until the drafter has caught up with every prompt."""
    while True:
        last_of_each = play(targets, WARM_UP_ROUNDS)[-len(targets) :]
        if all(round_.all_drafted for round_ in last_of_each):
            return


def measure(case: Case) -> Result:
    ours, theirs = multiprocessing.Pipe()
    spawning = multiprocessing.get_context("spawn")
    drafter = spawning.Process(target=serve, args=(theirs, case.feature_width), daemon=True)
    drafter.start()
    theirs.close()  # so that the drafter's death ends the wait for its port
    port = ours.recv()
    targets = [StandInTarget(port, case) for _ in range(case.targets)]
    warm_up(targets)

    drafter_process = psutil.Process(drafter.pid)
    bytes_before = drafter_process.memory_info().rss
    rounds = play(targets, ROUNDS)
    bytes_grown = drafter_process.memory_info().rss - bytes_before
    drafter.kill()
    if not all(round_.all_drafted for round_ in rounds):
        raise SystemExit("a round got no drafts")

    milliseconds = [round_.milliseconds for round_ in rounds]
    return Result(
        batch=case.batch,
        context=case.context,
        targets=case.targets,
        feature_bytes_per_token=case.feature_width * DTYPE.itemsize,
        mean_ms=statistics.mean(milliseconds),
        p99_ms=statistics.quantiles(milliseconds, n=100)[-1],
        drafter_bytes_per_request_round=bytes_grown / len(rounds) / case.batch,
    )


def main() -> None:
    torch.set_num_threads(1)
    logging.getLogger("foredraft").setLevel(logging.ERROR)
    print_json([asdict(measure(case)) for case in CASES])


if __name__ == "__main__":
    main()
