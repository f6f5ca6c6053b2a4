"""How many tokens a second one gateway streams, apart from any engine.

The gateway, Serve's proxy and the target's side of the relay are the real ones. In the engine's place is an
app that gives every stream one token a round, which is the most events that an engine could make of them.
"""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextvars import Context
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import psutil
import ray
from ray import serve
from starlette.types import Receive, Scope, Send

from foredraft.cli.output.terminal import print_json
from foredraft.cluster.config import Limits, parse_config
from foredraft.cluster.placement.pools import deployment_specs
from foredraft.deployments.events import DONE_EVENT, encode_event
from foredraft.deployments.messages import GATEWAY, Body, Call, Part, TargetLoad
from foredraft.deployments.router import NamedReplicaRouter
from foredraft.deployments.routes import CHAT
from foredraft.deployments.startup.builder import bind_gateway
from foredraft.deployments.startup.nodes import this_machine
from foredraft.deployments.target.asgi import call_app
from foredraft.deployments.target.pacing import pause_for
from foredraft.telemetry.context import TraceContext

STREAMS = 128
STREAM_SECONDS = 10
PORT = 8765
ROUND_SECONDS = (0.01, 0.005)
TOKEN_EVENT = encode_event(
    {
        "id": "chatcmpl-" + "0" * 16,
        "object": "chat.completion.chunk",
        "created": 0,
        "model": "stand-in",
        "choices": [{"index": 0, "delta": {"content": " token"}, "logprobs": None, "finish_reason": None}],
    }
)


async def stream_tokens(round_seconds: float, scope: Scope, receive: Receive, send: Send) -> None:
    """An ASGI app that stands in for vLLM's, and sends one token a round."""
    headers = [(b"content-type", b"text/event-stream")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    began = time.monotonic()
    for rounds_done in range(round(STREAM_SECONDS / round_seconds)):
        await asyncio.sleep(began + rounds_done * round_seconds - time.monotonic())
        await send({"type": "http.response.body", "body": TOKEN_EVENT, "more_body": True})
    await send({"type": "http.response.body", "body": DONE_EVENT})


class StandInTarget:
    """A Target replica with no engine, which paces its messages as one on a GPU does."""

    def __init__(self) -> None:
        self._ongoing = 0

    async def load(self) -> TargetLoad:
        replica = serve.get_replica_context().replica_id.unique_id
        return TargetLoad(id=replica, ongoing_requests=self._ongoing, max_batch=STREAMS, speed=None)

    async def handle(
        self, call: Call, context: TraceContext, replica: str | None = None
    ) -> AsyncIterator[Part]:
        app = partial(stream_tokens, json.loads(call.body)["round_seconds"])
        self._ongoing += 1
        async for piece in call_app(app, call, Context(), asyncio.Queue(), self._pause):
            if isinstance(piece, bytes):
                tokens = len(piece) // len(TOKEN_EVENT)
                yield Body(piece, [1] * tokens)
            else:
                yield piece
        self._ongoing -= 1

    def _pause(self) -> float:
        return pause_for(self._ongoing, Limits(), on_cpu=False)


@dataclass(frozen=True)
class Received:
    """What a client got of one stream."""

    tokens: int
    gap_seconds: list[float]  # between one arrival of bytes and the next


async def read_stream(round_seconds: float) -> Received:
    """Read one stream. A bare socket leaves the cores to what is measured."""
    body = json.dumps({"messages": [], "stream": True, "round_seconds": round_seconds})
    reader, writer = await asyncio.open_connection("127.0.0.1", PORT)
    writer.write(f"POST {CHAT} HTTP/1.1\r\nhost: x\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode())
    data = bytearray()
    arrivals = []
    while DONE_EVENT not in data[-64:]:
        data += await asyncio.wait_for(reader.read(1 << 20), 60)
        arrivals.append(time.perf_counter())
    writer.close()
    gaps = [later - earlier for earlier, later in pairwise(arrivals)]
    return Received(data.count(b'" token"'), gaps)


def cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


async def measure(round_seconds: float, processes: dict[str, psutil.Process]) -> dict[str, object]:
    """Read all the streams at once, and return the throughput, the gaps and each process's use of cores."""
    cpu_before = {name: cpu_seconds(process) for name, process in processes.items()}
    began = time.perf_counter()
    streams = await asyncio.gather(*(read_stream(round_seconds) for _ in range(STREAMS)))
    seconds = time.perf_counter() - began
    gaps = sorted(gap for stream in streams for gap in stream.gap_seconds)
    cores = {name: (cpu_seconds(process) - cpu_before[name]) / seconds for name, process in processes.items()}
    return {
        "offered_tokens_per_second": STREAMS / round_seconds,
        "tokens_per_second": sum(stream.tokens for stream in streams) / seconds,
        "gap_ms": {"p50": 1e3 * gaps[len(gaps) // 2], "p99": 1e3 * gaps[len(gaps) * 99 // 100]},
        "cores": cores,
    }


def find_process(name: str) -> psutil.Process:
    """Return the process of our own cluster whose title has this name."""
    family = psutil.Process().children(recursive=True)
    return next(process for process in family if name in " ".join(process.cmdline()))


def main() -> None:
    config = parse_config({"hardware": "cpu"})
    specs = deployment_specs(config, [this_machine()])
    pool = specs[0].name
    target = serve.deployment(
        StandInTarget,
        name=pool,
        request_router_config={"request_router_class": NamedReplicaRouter},
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=2 * STREAMS,
    )
    with ray.init("local", log_to_driver=False):
        serve.start(http_options={"port": PORT})
        serve.run(bind_gateway(config, specs, {pool: target.bind()}))
        time.sleep(3)  # for the router's first poll
        processes = {name: find_process(name) for name in (GATEWAY, "ProxyActor", pool)}
        asyncio.run(measure(STREAM_SECONDS, processes))  # a warm-up of one round
        print_json([asyncio.run(measure(seconds, processes)) for seconds in ROUND_SECONDS])


if __name__ == "__main__":
    main()
