"""Real engines on a tiny model, without Ray. They fork from one warm server, so each starts in seconds."""

import asyncio
import contextlib
import json
import multiprocessing.forkserver
import os
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

from foredraft.cluster.config import parse_config
from foredraft.deployments.hosting import HostedTarget
from foredraft.deployments.messages import COMPLETIONS, Call
from foredraft.drafters.pair import Pair
from foredraft.engine.failures import FILE_VARIABLE
from foredraft.engine.options import SECRET_VARIABLE
from foredraft.engine.plan import PLAN_VARIABLE
from foredraft.engine.plugins import cpu_environment
from foredraft.replies import Reply, make_call
from foredraft.telemetry.channel import ADDRESS_VARIABLE
from foredraft.telemetry.context import start_trace
from tests.drafting import SECRET, DrafterProcess

ENGINE = {"kv_cache_memory_bytes": "8M", "max_num_batched_tokens": 48, "max_num_seqs": 32}


class Engine:
    def __init__(self, hosted, runner, traces):
        self.hosted, self.run, self.traces = hosted, runner.run, traces

    async def ask(self, prompt, **options):
        reply, context = Reply(), start_trace({}, 1)
        async for part in self.hosted.handle(make_call(COMPLETIONS, {"prompt": prompt}, options), context):
            reply.feed(part)
        self.last_trace = context.trace_id
        return reply.generation()

    def generate(self, prompts, **options):
        async def together():
            return await asyncio.gather(*(self.ask(prompt, **options) for prompt in prompts))

        return self.run(together())

    def sample(self, prompt, **options):
        """The token ids of each of several choices."""

        async def collect():
            call = Call(
                COMPLETIONS, json.dumps({"prompt": prompt, "return_token_ids": True, **options}).encode()
            )
            body = [
                part async for part in self.hosted.handle(call, start_trace({}, 0)) if isinstance(part, bytes)
            ]
            return [choice["token_ids"] for choice in json.loads(b"".join(body))["choices"]]

        return self.run(collect())

    def call(self, method, *args):
        """What a method of the first worker returns."""
        return self.run(self.hosted.engine.collective_rpc(method, args=args))[0]

    def use(self, drafter):
        deadline, address = time.monotonic() + 30, ("127.0.0.1", drafter.port, "target", "node")
        while not any(self.run(self.hosted.engine.collective_rpc("use_drafter", args=address))):
            assert time.monotonic() < deadline


class Lab:
    def __init__(self, tiny, private, traces):
        self._tiny, self._private, self._traces = tiny, private, traces

    def config(self, placement, ranks=1, drafter=None, speculation=None, pair=None, **engine_args):
        pair = pair or self._tiny
        drafting = {"model": pair.drafter, "num_speculative_tokens": 3, **(speculation or {})}
        args = {
            "model": pair.target,
            "speculation": "none" if placement == "plain" else drafting,
            "target": {"tensor_parallel_size": ranks, "engine_args": ENGINE | engine_args},
            "tracing": {"directory": self._traces},
        }
        if placement == "disaggregated":
            pool = {"deadline_ms": 20_000, "engine_args": {"kv_cache_memory_bytes": "8M"}} | (drafter or {})
            args |= {"placement": placement, "drafter": pool}
        return parse_config(args)

    @contextlib.contextmanager
    def engine(self, *args, **options):
        with asyncio.Runner() as runner:
            hosted = HostedTarget(Pair.open(self.config(*args, **options), Path()), {}, self._private)
            with contextlib.closing(hosted):
                runner.run(hosted.start(True))
                yield Engine(hosted, runner, self._traces)

    def drafter(self, pair=None, speculation=None, **engine_args):
        pool = {"engine_args": {"kv_cache_memory_bytes": "8M", **engine_args}}
        return contextlib.closing(
            DrafterProcess(self.config("disaggregated", drafter=pool, speculation=speculation, pair=pair))
        )


@contextlib.contextmanager
def open_lab(tiny, traces, threads=1):
    env = cpu_environment(threads) | {SECRET_VARIABLE: SECRET.hex(), "VLLM_LOGGING_LEVEL": "WARNING"}
    with patch.dict(os.environ, env), tempfile.TemporaryDirectory() as private:
        multiprocessing.set_forkserver_preload(["tests.engines.preload"])
        with patch.dict(os.environ, {"PYTHONPATH": str(Path(__file__).parents[2])}):
            os.environ |= {ADDRESS_VARIABLE: f"ipc://{private}/rounds", FILE_VARIABLE: f"{private}/failure"}
            os.environ[PLAN_VARIABLE] = f"{private}/plan"
            multiprocessing.forkserver.ensure_running()
        yield Lab(tiny, Path(private), traces)
