"""How many tokens a second one gateway streams, apart from any engine.

The gateway, Serve's proxy and the target's side of the relay are the real ones. In the engine's place is an
app that gives every stream one token a round, which is the most events that an engine could make of them.
"""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextvars import Context
from itertools import pairwise
from typing import Any

import psutil
import ray
from ray import serve

from foredraft.cli.output.terminal import print_json
from foredraft.cluster.config import Limits, parse_config
from foredraft.cluster.placement.pools import deployment_specs
from foredraft.deployments.gateway.continuation import DONE, event
from foredraft.deployments.messages import CHAT, GATEWAY, Body, Call, Part
from foredraft.deployments.router import NamedReplicaRouter
from foredraft.deployments.startup.builder import bind_gateway
from foredraft.deployments.startup.nodes import this_machine
from foredraft.deployments.target.asgi import call_app, pause_for

STREAMS, SECONDS, PORT = 128, 10, 8765
ROUND_SECONDS = (0.01, 0.005)
CHUNK = {"id": "chatcmpl-" + "0" * 16, "object": "chat.completion.chunk", "created": 0, "model": "stand-in"}
TOKEN = event(
    CHUNK
    | {"choices": [{"index": 0, "delta": {"content": " token"}, "logprobs": None, "finish_reason": None}]}
)


class StandIn:
    def __init__(self) -> None:
        self._ongoing = 0

    async def load(self) -> dict[str, Any]:
        name = serve.get_replica_context().replica_id.unique_id
        return {"id": name, "ongoing": self._ongoing, "max_batch": STREAMS, "speed": None}

    async def handle(self, call: Call, context: Any, replica: str | None = None) -> AsyncIterator[Part]:
        async def app(scope: Any, receive: Any, send: Any) -> None:
            headers = [(b"content-type", b"text/event-stream")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            began, period = time.monotonic(), json.loads(call.body)["round_seconds"]
            for done in range(round(SECONDS / period)):
                await asyncio.sleep(began + done * period - time.monotonic())
                await send({"type": "http.response.body", "body": TOKEN, "more_body": True})
            await send({"type": "http.response.body", "body": DONE})

        self._ongoing += 1
        async for part in call_app(
            app, call, Context(), asyncio.Queue(), lambda: pause_for(self._ongoing, Limits(), on_cpu=False)
        ):
            yield Body(part, [1] * (len(part) // len(TOKEN))) if isinstance(part, bytes) else part
        self._ongoing -= 1


async def read_stream(round_seconds: float) -> tuple[int, list[float]]:
    """Its tokens, and the gaps between their arrivals. A bare socket leaves the cores to what is measured."""
    body = json.dumps({"messages": [], "stream": True, "round_seconds": round_seconds})
    reader, writer = await asyncio.open_connection("127.0.0.1", PORT)
    writer.write(f"POST {CHAT} HTTP/1.1\r\nhost: x\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode())
    data, times = bytearray(), []
    while DONE not in data[-64:]:
        data += await asyncio.wait_for(reader.read(1 << 20), 60)
        times.append(time.perf_counter())
    writer.close()
    return data.count(b'" token"'), [later - earlier for earlier, later in pairwise(times)]


async def measure(round_seconds: float, processes: dict[str, psutil.Process]) -> dict[str, Any]:
    before, began = {name: sum(each.cpu_times()[:2]) for name, each in processes.items()}, time.perf_counter()
    streams = await asyncio.gather(*(read_stream(round_seconds) for _ in range(STREAMS)))
    seconds, gaps = time.perf_counter() - began, sorted(gap for _, gaps in streams for gap in gaps)
    return {
        "offered_tokens_per_second": STREAMS / round_seconds,
        "tokens_per_second": sum(tokens for tokens, _ in streams) / seconds,
        "gap_ms": {"p50": 1e3 * gaps[len(gaps) // 2], "p99": 1e3 * gaps[len(gaps) * 99 // 100]},
        "cores": {
            name: (sum(each.cpu_times()[:2]) - before[name]) / seconds for name, each in processes.items()
        },
    }


def main() -> None:
    config = parse_config({"hardware": "cpu"})
    wanted = deployment_specs(config, [this_machine()])
    router = {"request_router_class": NamedReplicaRouter}
    options = {"ray_actor_options": {"num_cpus": 0}, "max_ongoing_requests": 2 * STREAMS}
    target = serve.deployment(StandIn, name=wanted[0].name, request_router_config=router, **options).bind()
    with ray.init("local", log_to_driver=False):
        serve.start(http_options={"port": PORT})
        serve.run(bind_gateway(config, wanted, {wanted[0].name: target}))
        time.sleep(3)
        family = psutil.Process().children(recursive=True)
        processes = {
            name: next(each for each in family if name in " ".join(each.cmdline()))
            for name in (GATEWAY, "ProxyActor", wanted[0].name)
        }
        asyncio.run(measure(SECONDS, processes))  # a warm-up
        print_json([asyncio.run(measure(seconds, processes)) for seconds in ROUND_SECONDS])


if __name__ == "__main__":
    main()
