"""What a streamed message costs on its way from a target to a client, beside an earlier commit.

Each setup is a whole application under `serve run`. Only the engine is a stand-in: see `token_stream.py`. The
setups take turns while the others are paused. A turn gives the processor time of all the cluster's processes
for each message, less what they use when idle, and the time from each token's making to its arrival.

By default pacing is off, so that every token is a message. With `--paced`, streams are paced as from a GPU.

The setups `no-grpc` and `haproxy` take Serve's other paths. The latter listens on every interface, so run it
in a network namespace of its own, such as `unshare -rn` makes.
There, a commit installs only with `UV_OFFLINE=1`.
"""

import argparse
import asyncio
import contextlib
import json
import re
import shutil
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from benchmarks import token_stream
from benchmarks.release import CHECKOUT, install, serving
from benchmarks.spread import spread
from benchmarks.turns import paused, turn_order
from foredraft.cli.output.terminal import err, print_json
from foredraft.deployments.gateway.pacing import (
    MESSAGES_PER_SECOND_THROUGH_RAY,
    MESSAGES_PER_SECOND_TO_HAPROXY,
)
from tests.support.models import CHECKPOINTS
from tests.support.serving import ServeRun

SERVE_PATHS = {
    "no-grpc": {"RAY_SERVE_PROXY_USE_GRPC": "0"},
    "haproxy": {"RAY_SERVE_ENABLE_HA_PROXY": "1"},
}
ROLES = {"Target": "target", "Gateway": "gateway", "ProxyActor": "proxy", "haproxy": "proxy"}
UNPACED = 1e9  # messages a second
TURN_SECONDS = 6
TOKEN = re.compile(rb'"@([\d.]+)"')


@dataclass(frozen=True)
class Turn:
    """What the clients got in one turn, and what that took."""

    messages: int
    tokens: int
    delays: list[float]  # of the tokens made once every stream had begun
    cpu_seconds: Counter[str]  # by role
    seconds: float


class Reader(asyncio.Protocol):
    """The client of one stream. A bare socket leaves the cores to what is measured."""

    def __init__(self) -> None:
        self.pieces: list[tuple[float, bytes]] = []
        self.done = asyncio.Event()

    def data_received(self, data: bytes) -> None:
        self.pieces.append((time.monotonic(), data))
        if b"[DONE]" in data[-64:]:
            self.done.set()


async def read_stream(run: ServeRun, round_seconds: float) -> list[tuple[float, bytes]]:
    """Return the pieces of one stream, each with the time at which it came."""
    tokens = round(TURN_SECONDS / round_seconds)
    body = json.dumps({"messages": [], "stream": True, "max_tokens": tokens, "round_seconds": round_seconds})
    loop = asyncio.get_running_loop()
    transport, reader = await loop.create_connection(Reader, "127.0.0.1", urlsplit(run.url).port)
    head = f"POST /llm/v1/chat/completions HTTP/1.1\r\nhost: x\r\ncontent-length: {len(body)}\r\n\r\n"
    transport.write((head + body).encode())
    await asyncio.wait_for(reader.done.wait(), 20 * TURN_SECONDS)
    transport.close()
    return reader.pieces


def cpu_by_role(run: ServeRun) -> Counter[str]:
    """Return the processor time that the cluster's processes have used so far."""
    used: Counter[str] = Counter()
    for process in psutil.Process(run.process.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            title = "".join(process.cmdline()[:1])
            role = next((role for name, role in ROLES.items() if name in title), "rest")
            times = process.cpu_times()
            used[role] += times.user + times.system
    return used


async def take_turn(run: ServeRun, streams: int, round_seconds: float) -> Turn:
    """Read this many streams at once. With none, it measures the idle cluster."""
    used = cpu_by_role(run)
    began = time.monotonic()
    readings = [read_stream(run, round_seconds) for _ in range(streams)]
    _, *replies = await asyncio.gather(asyncio.sleep(TURN_SECONDS), *readings)
    seconds = time.monotonic() - began
    pieces = [piece for reply in replies for piece in reply]
    tokens = [(float(made), arrival) for arrival, data in pieces for made in TOKEN.findall(data)]
    all_begun = max((reply[0][0] for reply in replies), default=began)
    delays = [arrival - made for made, arrival in tokens if made > all_begun]
    return Turn(len(pieces), len(tokens), delays, cpu_by_role(run) - used, seconds)


def take_turns(
    runs: Mapping[str, ServeRun], streams: int, round_seconds: float, turns: int
) -> dict[str, list[tuple[Turn, Turn]]]:
    """Return each setup's turns, each as an idle one and a busy one."""
    history: dict[str, list[tuple[Turn, Turn]]] = {name: [] for name in runs}
    for turn in range(turns):
        for name in turn_order(list(runs), turn):
            with contextlib.ExitStack() as others:
                for other in runs.keys() - {name}:
                    others.enter_context(paused(runs[other].process.pid))
                time.sleep(2)  # for what its timers owe from the pause
                idle = asyncio.run(take_turn(runs[name], 0, round_seconds))
                busy = asyncio.run(take_turn(runs[name], streams, round_seconds))
            history[name].append((idle, busy))
            err.print(f"{name}: {busy.messages} messages of {busy.tokens} tokens")
    return history


def summarise(turns: list[tuple[Turn, Turn]]) -> dict[str, object]:
    messages = sum(busy.messages for _, busy in turns)
    seconds = sum(busy.seconds for _, busy in turns)
    used: Counter[str] = Counter()
    for idle, busy in turns:
        for role, cpu_seconds in busy.cpu_seconds.items():
            used[role] += cpu_seconds - idle.cpu_seconds[role] * busy.seconds / idle.seconds
    delays = [delay for _, busy in turns for delay in busy.delays]
    percentiles = statistics.quantiles(delays, n=100)
    return {
        "tokens_per_second": round(sum(busy.tokens for _, busy in turns) / seconds),
        "messages_per_second": round(messages / seconds),
        "cpu_us_per_message": round(1e6 * sum(used.values()) / messages),
        "tokens_per_second_by_turn": spread([round(busy.tokens / busy.seconds) for _, busy in turns]),
        "cpu_us_by_role": {role: round(1e6 * used[role] / messages) for role in sorted(used)},
        "delay_ms": {"p50": round(1e3 * percentiles[49], 1), "p99": round(1e3 * percentiles[98], 1)},
    }


def start(setup: str, is_paced: bool, folder: Path) -> contextlib.AbstractContextManager[ServeRun]:
    """Serve the stand-in as this checkout, on one of `SERVE_PATHS` or not, or as a commit."""
    folder.mkdir()
    site = folder / "site"
    if setup != CHECKOUT and setup not in SERVE_PATHS:
        site = install(setup, folder)
    site.mkdir(exist_ok=True)
    shutil.copy(token_stream.__file__, site)
    gpu_rate = MESSAGES_PER_SECOND_TO_HAPROXY if setup == "haproxy" else MESSAGES_PER_SECOND_THROUGH_RAY
    messages_per_second = gpu_rate if is_paced else UNPACED
    engine_args = {"kv_cache_memory_bytes": "8M", "middleware": "token_stream.TokenStream"}
    arguments = {
        "model": str(CHECKPOINTS / "target"),
        "speculation": {"method": "none"},
        "target": {"engine_args": engine_args},
        "limits": {"stream_messages_per_second": messages_per_second, "max_queued_requests": 4096},
    }
    return serving(arguments, folder / "run", {"PYTHONPATH": str(site), **SERVE_PATHS.get(setup, {})})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "setups", nargs="*", default=["2ed99c4", CHECKOUT], help="or no-grpc, haproxy, or a commit"
    )
    parser.add_argument("--paced", action="store_true")
    parser.add_argument("--streams", type=int, nargs="+", default=[32])
    parser.add_argument("--round", type=float, default=0.05, help="the seconds between a stream's tokens")
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        runs = {
            setup: stack.enter_context(start(setup, options.paced, folder / str(index)))
            for index, setup in enumerate(options.setups)
        }
        results = {}
        for streams in options.streams:
            history = take_turns(runs, streams, options.round, options.turns)
            results[streams] = {setup: summarise(turns) for setup, turns in history.items()}
    print_json(results)


if __name__ == "__main__":
    main()
