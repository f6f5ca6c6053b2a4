"""What tracing costs a replica at a GPU's rates, and how much of that its directory holds.

No engine runs. The steps are made up, and all that follows them is real: the channel, the tracer, the files
and the exporters. `cost` runs in real time. `retention` skips through half an hour, with the budgets on its
clock.
"""

import argparse
import itertools
import multiprocessing
import os
import random
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from foredraft.cli.output.terminal import print_json
from foredraft.cluster.config import Slo, Tracing
from foredraft.telemetry.analysis.reading import TraceFiles
from foredraft.telemetry.analysis.requests import read_requests
from foredraft.telemetry.channel import ADDRESS_VARIABLE, RoundReader, StepWriter
from foredraft.telemetry.context import start_trace
from foredraft.telemetry.export.destinations import Destinations
from foredraft.telemetry.records import Interval, RemoteDraft, Round, Step, StepCounts, StepTimes
from foredraft.telemetry.tracing.budget import SpanBudget
from foredraft.telemetry.tracing.gateway_trace import GatewayTrace, Routing
from foredraft.telemetry.tracing.gathered import RequestTrace
from foredraft.telemetry.tracing.tracer import Tracer
from tests.support.collector import collector, grpc_collector

BATCH = 100
STEP_NS = 10_000_000  # so 10,000 rounds a second
PROPOSAL_LENGTH = 5
REQUESTS_PER_SECOND = 20  # on a node
REPLICAS = 8  # on a node
COST_CASES = [  # the mean rounds of a request, and the protocol of a collector beside the files
    (200, None),
    (200, "http/protobuf"),
    (200, "grpc"),
    (50, None),
    (50, "grpc"),
    (10_000, None),
]
BAGGAGE = {"baggage": "team=search,customer=c-20417"}
ATTRIBUTES = {
    "gen_ai.operation.name": "chat",
    "gen_ai.provider.name": "vllm",
    "gen_ai.request.model": "Qwen/Qwen3-8B",
    "gen_ai.response.model": "Qwen/Qwen3-8B",
    "foredraft.base_model": "Qwen/Qwen3-8B",
    "foredraft.method": "eagle3",
    "foredraft.placement": "disaggregated",
    "http.route": "/v1/chat/completions",
    "gen_ai.request.temperature": 0.7,
    "gen_ai.request.max_tokens": 32768,
    "http.response.status_code": 200,
}


def resource(role: str) -> dict[str, str]:
    return {
        "service.instance.id": random.randbytes(4).hex(),
        "host.name": "gpu-node-12",
        "host.id": random.randbytes(28).hex(),
        "foredraft.application": "llm",
        "foredraft.role": role,
    }


def new_request(received_ns: int) -> RequestTrace:
    context = replace(start_trace(BAGGAGE, 1), received_ns=received_ns)
    response_id = {"gen_ai.response.id": f"chatcmpl-{random.randbytes(16).hex()}"}
    return RequestTrace(context, ATTRIBUTES | response_id, input_tokens=random.randrange(2000))


def step_times(number: int, start: int) -> StepTimes:
    """A step with a remote drafter, which has the most spans a round."""
    verified = start + random.randrange(6_000_000, 7_000_000)
    drafted = verified + random.randrange(2_000_000, 2_900_000)
    transfer, queue, compute = (random.randrange(100_000, 600_000) for _ in range(3))
    remote = RemoteDraft("answered", "drafter1", "f" * 56, transfer, queue, compute)
    return StepTimes(number, Interval(start, verified), Interval(verified, drafted), remote)


def send_steps(mean_rounds: int) -> None:
    """Be an engine with a full batch, until killed. A request's name ends in its number of records."""
    writer = StepWriter()
    names = (
        f"chatcmpl-{index:032x}-{2 + int(random.expovariate(1 / mean_rounds))}" for index in itertools.count()
    )
    requests = [next(names) for _ in range(BATCH)]
    records = [0] * BATCH
    had = [0] * BATCH
    began = time.time_ns()
    for number in itertools.count():
        start = began + number * STEP_NS
        time.sleep(max(start + STEP_NS - time.time_ns(), 0) / 1e9)
        proposed = [PROPOSAL_LENGTH if tokens else 0 for tokens in had]
        sampled = [1 + random.randint(0, drafts) for drafts in proposed]
        has = [tokens + new for tokens, new in zip(had, sampled, strict=True)]
        writer.send(StepCounts(number, requests, proposed, sampled, had, has))
        writer.send(step_times(number, start))
        had = has
        for slot, name in enumerate(requests):
            records[slot] += 1
            if records[slot] == records_of(name):
                requests[slot] = next(names)
                records[slot] = 0
                had[slot] = 0


def records_of(request: str) -> int:
    return int(request.rpartition("-")[2])


class Replica:
    """Begins and ends requests as their records say, in place of the API server."""

    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        self.requests = 0
        self._ending: dict[int, list[RequestTrace]] = {}  # by step

    def on_step(self, step: Step) -> None:
        if len(step.rounds) > len(step.decoding):
            for record in step.rounds:
                if record.prefill:
                    trace = new_request(record.verify.start)
                    self.tracer.follow(trace, record.request)
                    self._ending.setdefault(step.number + records_of(record.request) - 1, []).append(trace)
        self.tracer.on_rounds(step.rounds)
        for trace in self._ending.pop(step.number, ()):
            deliver_all(trace)
            self.tracer.end(trace)
            self.requests += 1


def deliver_all(trace: RequestTrace) -> None:
    for choice in trace.choices.values():
        choice.delivered = choice.committed
        choice.finish_reason = "stop"


def receive_spans(protocol: str, addresses: multiprocessing.Queue) -> None:
    with (grpc_collector if protocol == "grpc" else collector)() as (endpoint, spans):
        addresses.put(endpoint)
        while True:
            time.sleep(1)
            spans.clear()


def measure_cost(
    mean_rounds: int, protocol: str | None, seconds: int, results: multiprocessing.Queue
) -> None:
    """Measure this whole process, with the reading of the channel, once the budget's first fill is spent."""
    processes = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        settings: dict[str, object] = {"directory": folder / "traces"}
        if protocol:
            addresses = processes.Queue()
            receiver = processes.Process(target=receive_spans, args=(protocol, addresses))
            receiver.start()
            stack.callback(receiver.kill)
            settings |= {"otlp_endpoint": addresses.get(timeout=60), "otlp_protocol": protocol}
        replica = Replica(Tracer(Tracing(**settings), resource("target")))
        replica.tracer.slo = Slo()
        stack.callback(replica.tracer.close)
        reader = RoundReader(folder, replica.on_step)
        stack.callback(reader.close)
        os.environ[ADDRESS_VARIABLE] = reader.address
        engine = processes.Process(target=send_steps, args=(mean_rounds,))
        engine.start()
        stack.callback(engine.kill)

        time.sleep(seconds / 3)
        rounds = replica.tracer.totals.rounds
        requests = replica.requests
        processor_seconds = time.process_time()
        megabytes = []
        for _ in range(4):
            time.sleep(seconds / 4)
            megabytes.append(round(psutil.Process().memory_info().rss / 1e6))
        results.put(
            {
                "mean_rounds": mean_rounds,
                "collector": protocol,
                "rounds_per_second": round((replica.tracer.totals.rounds - rounds) / seconds),
                "requests_per_second": round((replica.requests - requests) / seconds, 1),
                "share_of_a_core": round((time.process_time() - processor_seconds) / seconds, 3),
                "megabytes_by_quarter": megabytes,
                "dropped_spans": replica.tracer.dropped_spans,
            }
        )


def cost(seconds: int) -> Iterator[dict]:
    """Measure each case in a process of its own."""
    processes = multiprocessing.get_context("spawn")
    for mean_rounds, protocol in COST_CASES:
        results = processes.Queue()
        process = processes.Process(target=measure_cost, args=(mean_rounds, protocol, seconds, results))
        process.start()
        yield results.get(timeout=2 * seconds + 120)
        process.join()


def made_up_records(start_ns: int, rounds: int, most_accepted: int = PROPOSAL_LENGTH) -> list[Round]:
    request = random.randbytes(8).hex()
    records = []
    for number in range(rounds + 1):
        times = step_times(number, start_ns + number * STEP_NS + random.randrange(100_000))
        proposed = PROPOSAL_LENGTH if number else 0
        accepted = random.randint(0, min(proposed, most_accepted))
        proposal = [random.randrange(50_000) for _ in range(proposed)]
        batch = random.randrange(40, 60)
        record = Round(
            request,
            not number,
            proposed,
            accepted,
            accepted + 1,
            batch,
            times.verify,
            times.draft,
            times.remote,
            proposal,
        )
        records.append(record)
    return records


@dataclass
class Clock:
    """A clock that moves only when it is set."""

    seconds: float = 0

    def __call__(self) -> float:
        return self.seconds


def serve(tracer: Tracer, trace: RequestTrace, records: list[Round]) -> None:
    """Take a request through a tracer."""
    choice = tracer.follow(trace, records[0].request)
    tracer.on_rounds(records)
    deliver_all(trace)
    choice.token_ids = [random.randrange(50_000) for _ in range(choice.delivered * tracer.capture_text)]
    choice.text = "".join(map(tracer.token_text, choice.token_ids))
    tracer.end(trace)


def catch_up(tracers: list[Tracer]) -> None:
    """Wait for the tracers and their exporters, which would otherwise be outrun as the clock skips."""
    queues = [queue for tracer in tracers for queue in tracer._destinations._queues.values()]
    while any(tracer._choices for tracer in tracers) or any(queue._queued_spans for queue in queues):
        time.sleep(0.01)


def retention(minutes: int) -> dict:
    """Fill one directory as a node's eight targets and a gateway would, and see how far back it reaches."""
    clock = Clock()
    began = time.time_ns()
    with tempfile.TemporaryDirectory() as name:
        config = Tracing(directory=name)
        tracers = [Tracer(config, resource("target")) for _ in range(REPLICAS)]
        for tracer in tracers:
            tracer._budget = SpanBudget(config.max_spans_per_second, clock)
        gateway = Destinations(config, resource("gateway"))
        requests = minutes * 60 * REQUESTS_PER_SECOND
        for index in range(requests):
            clock.seconds = index / REQUESTS_PER_SECOND
            if clock.seconds % 10 == 0:
                catch_up(tracers)
            trace = new_request(began + int(1e9 * clock.seconds))
            passage = GatewayTrace(trace.context, {})
            trace.context = passage.note_route("a1b2c3d4", Routing("shortest wait", 8, random.random()))
            passage.note_taken()
            passage.note_tokens()
            gateway.put(passage.spans(Slo()))
            rounds = 1 + int(random.expovariate(1 / 100))
            serve(tracers[index % REPLICAS], trace, made_up_records(trace.context.received_ns, rounds))
        for each in (*tracers, gateway):
            each.close()

        reading_began = time.perf_counter()
        starts = sorted(request.start_ns for request in read_requests(TraceFiles(Path(name)).spans()))
        # Files go one at a time, so the oldest minutes have gaps. What counts is the stretch without any.
        interval_ns = 1e9 / REQUESTS_PER_SECOND
        gaps = [later for earlier, later in itertools.pairwise(starts) if later - earlier > 1.5 * interval_ns]
        return {
            "minutes_written": minutes,
            "minutes_held_whole": round((starts[-1] - max(gaps, default=starts[0])) / 60e9, 1),
            "megabytes": round(megabytes_in(Path(name))),
            "seconds_to_read": round(time.perf_counter() - reading_began, 1),
            "dropped_spans": sum(each.dropped_spans for each in (*tracers, gateway)),
        }


def long_reply(capture_text: bool) -> dict:
    """The worst case: no draft is accepted, so each of 30,000 tokens is a round."""
    with tempfile.TemporaryDirectory() as name:
        tracer = Tracer(Tracing(directory=name, capture_text=capture_text), resource("target"))
        trace = new_request(time.time_ns())
        serve(tracer, trace, made_up_records(time.time_ns(), 29_999, most_accepted=0))
        tracer.close()
        return {"capture_text": capture_text, "megabytes": round(megabytes_in(Path(name)), 2)}


def megabytes_in(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.iterdir()) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=60, help="For which each cost is measured.")
    parser.add_argument("--minutes", type=int, default=45, help="Of traffic to write to the directory.")
    options = parser.parse_args()
    print_json(
        {
            "cost": list(cost(options.seconds)) if options.seconds else [],
            "retention": retention(options.minutes) if options.minutes else None,
            "long_reply": [long_reply(capture_text) for capture_text in (False, True)],
        }
    )


if __name__ == "__main__":
    main()
