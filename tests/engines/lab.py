"""Real engines on a tiny model, without Ray. They fork from one warm server, so each starts in seconds."""

import asyncio
import contextlib
import json
import multiprocessing.forkserver
import os
import random
import tempfile
import threading
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import psutil
import pytest
import torch

from foredraft.cluster.config import parse_config
from foredraft.cluster.config.live import with_settings
from foredraft.cluster.engine_settings import EngineSettings, Trimming
from foredraft.cluster.prices import Prices
from foredraft.deployments.gateway.relay import deliver
from foredraft.deployments.messages import Call
from foredraft.deployments.routes import CHAT, COMPLETIONS
from foredraft.deployments.target.hosted_target import HostedTarget
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.learning import channel
from foredraft.engine.failures import FILE_VARIABLE
from foredraft.engine.launch.processes import engine_core_pids
from foredraft.engine.length_table import TABLE_VARIABLE, write_prices, write_shapes
from foredraft.engine.names import SECRET_VARIABLE
from foredraft.engine.plugins import cpu_environment, register
from foredraft.replies import Reply, make_call
from foredraft.telemetry.channel import ADDRESS_VARIABLE
from foredraft.telemetry.context import start_trace
from tests.engines.standin.platform import configuring
from tests.support.drafting import ON_GPU, SECRET, DrafterProcess
from tests.support.serving import read_events, read_trace
from tests.support.source import ROOT

# Several engines share a GPU, and float32 keeps near ties from changing a token.
SHARED_GPU = {"attention_backend": "TRITON_ATTN", "block_size": 32, "gpu_memory_utilization": 0.2}
DEVICE = {"dtype": "float32"} | (SHARED_GPU if ON_GPU else {})
ENGINE = DEVICE | {"kv_cache_memory_bytes": "8M", "max_num_batched_tokens": 48, "max_num_seqs": 32}
# Proposals that depend on the drafter's checkpoint alone, so that tests can compare them.
EXACT_DRAFTING = {"num_speculative_tokens": 3, "lookup": False, "quantization": "none"}


class Engine:
    """A running target, which takes requests as it would from the gateway."""

    def __init__(self, hosted, runner, traces):
        self.hosted = hosted
        self.run = runner.run  # runs a coroutine on the engine's event loop
        self.traces = traces  # their directory

    def relay(self, call, send=None):
        """The reply's parts, as the gateway would pass them on. `send` takes the place of the target."""
        context = start_trace({}, 1)
        self.last_trace = context.trace_id
        if send is None:
            send = partial(self.hosted.handle, context=context)
        return deliver(call, call.fields(1e9), send, context.trace_id)

    async def ask(self, prompt, path=COMPLETIONS, **options):
        key = "messages" if path == CHAT else "prompt"
        reply = Reply()
        async for part in self.relay(make_call(path, {key: prompt}, options)):
            reply.feed(part)
        return reply.generation()

    async def chat(self, messages, **options):
        return await self.ask(messages, path=CHAT, **options)

    async def stream(self, prompt, **options):
        if isinstance(prompt[0], dict):
            call = make_call(CHAT, {"messages": prompt}, options, stream=True)
        else:
            call = make_call(COMPLETIONS, {"prompt": prompt}, options, stream=True)
        reply = Reply()
        async for part in self.relay(call):
            for chunk in reply.feed(part):
                yield chunk
        reply.end_stream()

    async def post(self, body, send=None):
        """The status, and the reply or the list of a stream's events."""
        call = Call(CHAT if "messages" in body else COMPLETIONS, json.dumps(body).encode())
        head, *parts = [part async for part in self.relay(call, send)]
        data = b"".join(parts)
        if head.is_event_stream:
            return head.status, read_events(data)
        return head.status, json.loads(data)

    def together(self, coroutines):
        async def gather():
            return await asyncio.gather(*coroutines)

        return self.run(gather())

    def generate(self, prompts, **options):
        return self.together(self.ask(prompt, **options) for prompt in prompts)

    def sample(self, prompt, **options):
        """The token ids of each of several choices."""
        _, reply = self.run(self.post({"prompt": prompt, "return_token_ids": True, **options}))
        return [choice["token_ids"] for choice in reply["choices"]]

    def call(self, method, *args):
        """What a method of the first worker returns."""
        return self.run(self.hosted.engine.collective_rpc(method, args=args))[0]

    def use(self, drafter):
        """Connect to `drafter`, and wait until it answers."""
        deadline = time.monotonic() + 30
        address = ("127.0.0.1", drafter.port, "target", "node")
        while not any(self.run(self.hosted.engine.collective_rpc("use_drafter", args=address))):
            assert time.monotonic() < deadline

    def reconfigure(self, **sections):
        """Change keys of the live sections of the config, as Serve would have the replica do."""
        self.run(self.hosted.reconfigure(with_settings(self.hosted._config, sections)))

    def processes(self):
        """The engine's cores, each followed by its ranks."""
        cores = map(psutil.Process, engine_core_pids(self.hosted.engine))
        return [process for core in cores for process in (core, *core.children(recursive=True))]

    def record_steps(self):
        """A list to which each of the engine's steps is added from now on."""
        steps = []
        self.hosted.observers.append(SimpleNamespace(on_step=steps.append, on_reply=lambda *_, **__: None))
        return steps

    def wait_for_records(self, replies):
        """Wait until the steps that made these replies have been reported, which is after they were sent."""
        for reply in replies:
            read_trace(self.traces, reply.trace_id)

    def take_over_lengths(self):
        """Take the controller's place: it goes on measuring, but writes nothing more to the length table.

        Drafts are made free, since the prices that it leaves behind would trim the lengths that a test sets.
        """
        steering = self.hosted.steering
        with steering._lock:  # it may be in the middle of a step, and about to write
            steering._planner = None
        if EngineSettings.of(self.hosted.engine.vllm_config).trimming is Trimming.ON_HOST:
            self.set_prices(draft_pass=0, row=0)

    def set_length(self, length):
        """Write one proposal length to the length table, for every batch size that the tests reach."""
        write_shapes(self.hosted._length_table, bytes([length]) * 64, bytes([length]) * 64)

    def set_prices(self, draft_pass, row):
        """Write the same prices to the length table for every batch size, on a CPU that trims proposals."""
        controller = self.hosted.steering._controller
        prices = Prices(draft_pass, row, tuple(row * width for width in controller.model.widths))
        write_prices(self.hosted._length_table, controller.tiers, [prices] * len(controller.tiers))


@contextlib.contextmanager
def shuffled_lengths(engine, *lengths):
    """Take the controller's place, and change the length faster than the engine steps."""
    rng = random.Random(0)
    done = threading.Event()
    engine.take_over_lengths()
    engine.set_length(lengths[-1])

    def shuffle():
        while not done.wait(0.002):
            engine.set_length(rng.choice(lengths))

    thread = threading.Thread(target=shuffle)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


class Lab:
    """Starts targets and drafters, on the tiny pair unless it is given another."""

    def __init__(self, tiny, private, traces):
        self._tiny = tiny
        self._private = private
        self._traces = traces

    def config(
        self,
        placement,
        ranks=1,
        drafter=None,
        speculation=None,
        pair=None,
        tracing=None,
        limits=None,
        learning=None,
        **engine_args,
    ):
        if ON_GPU and ranks > torch.cuda.device_count():
            pytest.skip(f"it needs {ranks} GPUs")
        pair = pair or self._tiny
        drafting = {"model": pair.drafter, **EXACT_DRAFTING, **(speculation or {})}
        args = {
            "model": pair.target,
            "speculation": "none" if placement == "plain" else drafting,
            "target": {"tensor_parallel_size": ranks, "engine_args": ENGINE | engine_args},
            "limits": {"stream_messages_per_second": 1e6, **(limits or {})},  # each round is a message
            "tracing": {"directory": self._traces, "max_spans_per_second": None, **(tracing or {})},
        }
        if learning is not None:
            args["learning"] = {"directory": "unused", "tokens_per_second": 1e9, **learning}
        if placement == "disaggregated":
            pool = {"deadline_ms": 20_000, "engine_args": {"kv_cache_memory_bytes": "8M"}} | (drafter or {})
            pool["engine_args"] = DEVICE | pool["engine_args"]
            args |= {"placement": placement, "drafter": pool}
        return parse_config(args)

    @contextlib.contextmanager
    def engine(self, *args, **options):
        (self._private / "failure").unlink(missing_ok=True)
        config = self.config(*args, **options)
        with asyncio.Runner() as runner:
            hosted = HostedTarget(Pair.open(config, Path()), {}, self._private)
            with contextlib.closing(hosted):
                with configuring(config.target):
                    runner.run(hosted.start(not ON_GPU))
                yield Engine(hosted, runner, self._traces)

    def drafter(
        self, pair=None, speculation=None, overlap=False, eight_bit=False, learning=None, **engine_args
    ):
        pool = {"overlap": overlap, "eight_bit_features": eight_bit}
        pool["engine_args"] = {"kv_cache_memory_bytes": "8M", **engine_args}
        return contextlib.closing(
            DrafterProcess(
                self.config(
                    "disaggregated", drafter=pool, speculation=speculation, pair=pair, learning=learning
                )
            )
        )


@contextlib.contextmanager
def open_lab(tiny, traces, threads=1):
    env = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"} if ON_GPU else cpu_environment(threads)
    env |= {
        SECRET_VARIABLE: SECRET.hex(),
        "VLLM_LOGGING_LEVEL": "WARNING",
        "PYTHONPATH": str(ROOT),
    }
    with tempfile.TemporaryDirectory() as private, patch.dict(os.environ, env):
        # The fork server keeps the environment that it starts with.
        os.environ |= {
            ADDRESS_VARIABLE: f"{private}/rounds",
            channel.ADDRESS_VARIABLE: f"{private}/examples",
            FILE_VARIABLE: f"{private}/failure",
            TABLE_VARIABLE: f"{private}/lengths",
        }
        if not ON_GPU:
            multiprocessing.set_forkserver_preload(["tests.engines.preload"])
            multiprocessing.forkserver.ensure_running()
        register()  # vLLM runs its plugins once, perhaps for an earlier test and without these variables
        yield Lab(tiny, Path(private), traces)
