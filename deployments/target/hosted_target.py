"""A target's engine with its tracing, apart from Ray."""

import asyncio
import contextvars
import os
import time
from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from foredraft.cluster.errors import DeployError
from foredraft.cluster.policies.capacity import Load
from foredraft.cluster.status import EngineStatus
from foredraft.deployments.messages import CHAT, COMPLETIONS, MODELS, Body, Call, Head, Part, Prefilled
from foredraft.deployments.target.asgi import Piece, call_app, pause_for
from foredraft.deployments.target.watching import Observer, Watch, Watcher
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.engine import failures
from foredraft.engine.cpu.prefork import start_fork_server
from foredraft.engine.launch.steering import steering_for
from foredraft.engine.length_table import create_plan
from foredraft.engine.startup import without_collection
from foredraft.telemetry.channel import ADDRESS_VARIABLE, RoundReader
from foredraft.telemetry.context import TraceContext, start_trace
from foredraft.telemetry.records import Step
from foredraft.telemetry.tracing.spans import Attributes, RequestTrace
from foredraft.telemetry.tracing.tracer import Tracer

if TYPE_CHECKING:
    from foredraft.engine.launch.frontend import Serving


def _body(data: bytes, serving: "Serving", streams: bool) -> Body:
    """The last tokens go only with the finish reason, since a reply cannot be taken up after its end."""
    tokens, serving.fresh = serving.fresh, []
    if serving.ending and b'"finish_reason":"' in data:
        tokens, serving.ending = tokens + serving.ending, []
    return Body(data, tokens if streams else (), serving.trace.input_tokens)


class HostedTarget:
    def __init__(self, pair: Pair, replica: Attributes, private_directory: Path) -> None:
        self._pair, self._config, self.ongoing = pair, pair.config, 0
        self._began = self._measured = time.monotonic()
        self._load: Load | None = Load()
        self._watcher = Watcher(lambda count: None, [])  # the warm-up is no demand
        self._resources = ExitStack()
        self._tracer = Tracer(self._config.tracing, replica)
        self._resources.callback(self._tracer.close)
        reader = RoundReader(private_directory, self._on_step)
        self._resources.callback(reader.close)
        os.environ[ADDRESS_VARIABLE] = reader.address
        os.environ[failures.FILE_VARIABLE] = str(private_directory / "failure")
        self._plan = create_plan(private_directory / "plan")

    async def start(self, on_cpu: bool) -> None:
        self._on_cpu = on_cpu
        try:
            with without_collection():
                if on_cpu:
                    start_fork_server()
                from foredraft.engine.launch.configuration import configure_target  # imports vLLM
                from foredraft.engine.launch.frontend import start_frontend

                arguments, vllm_config = configure_target(self._pair, on_cpu)
                self.engine, self._app = await start_frontend(arguments, vllm_config, self._tracer)
                self._resources.callback(self.engine.shutdown)
                self.steering = steering_for(self._pair, self.engine.vllm_config, self._plan)
                await self._warm_up()
                self.observers: list[Observer] = [self.steering]
                self._watcher = Watcher(self.steering.arrive, self.observers)
                self._startup_seconds = time.monotonic() - self._began
        except Exception as error:
            self.close()
            raise DeployError(f"vLLM could not start: {failures.first_cause(error)}") from None

    def close(self) -> None:
        """Stop the engine, then flush the traces."""
        self._resources.close()

    def measure(self) -> Load | None:
        if (now := time.monotonic()) - self._measured >= 1:
            self._measured, self._load = now, self.steering.measure(self.ongoing, self._startup_seconds)
        return self._load

    def _pause(self, share: float) -> float:
        """`share` is this replica's part of the gateway's requests, as it was when the stream began."""
        return pause_for(self.ongoing / share, self._config.limits, self._on_cpu)

    def _on_step(self, step: Step) -> None:
        self._tracer.on_rounds(step.rounds)
        self._watcher.on_step(step)

    async def _warm_up(self) -> None:
        """Do the first request's one-off work, and prove that the engine runs, before taking traffic."""
        body = msgspec.json.encode({"prompt": [0], "max_tokens": 1, "temperature": 0})
        parts = self.handle(Call(COMPLETIONS, body), start_trace({}, 0))
        head, *reply = [part async for part in parts if not isinstance(part, Prefilled)]
        if isinstance(head, Head) and head.status != 200:
            raise DeployError(f"a first request failed: {reply!r}")

    async def handle(self, call: Call, context: TraceContext) -> AsyncGenerator[Part]:
        from foredraft.engine.launch.frontend import Serving, current_request

        config = self._config
        trace = RequestTrace(
            context,
            {
                "gen_ai.operation.name": "chat" if call.path == CHAT else "text_completion",
                "gen_ai.provider.name": "vllm",
                "gen_ai.request.model": config.model,
                "foredraft.method": config.speculation.method,
                "foredraft.placement": config.placement,
            },
        )
        variables = contextvars.copy_context()
        queue, loop, watcher = asyncio.Queue[Piece | None](), asyncio.get_running_loop(), self._watcher
        watch = Watch(trace, partial(loop.call_soon_threadsafe, queue.put_nowait, Prefilled()), call.refused)
        variables.run(
            current_request.set, serving := Serving(trace, partial(watcher.follow, watch), call.resume)
        )
        self.ongoing, streams = self.ongoing + 1, False
        pause = partial(self._pause, min(self.ongoing / (call.neighbours + 1), 1))
        try:
            async with aclosing(call_app(self._app, call, variables, queue, pause)) as parts:
                async for part in parts:
                    # vLLM would pass these on as an error of the request's own, or as a reply that just ends.
                    if self.engine.errored or any(c.finish_reason == "abort" for c in trace.choices.values()):
                        raise ConnectionError("the engine has stopped")
                    if isinstance(part, Head):
                        trace.attributes["http.response.status_code"] = part.status
                        trace.error = str(part.status) if part.status >= 400 else None
                        streams = part.is_event_stream
                    yield _body(part, serving, streams) if isinstance(part, bytes) else part
        except BaseException as error:
            left = isinstance(error, asyncio.CancelledError | GeneratorExit)
            if not (
                left and trace.choices and all(choice.finish_reason for choice in trace.choices.values())
            ):
                trace.error = "cancelled" if left else type(error).__name__
            raise
        finally:
            self.ongoing -= 1
            watcher.end(watch)
            if call.path != MODELS:
                self._tracer.end(trace)

    def status(self) -> EngineStatus:
        self.measure()
        return EngineStatus.model_validate(
            {
                "max_model_len": self.engine.model_config.max_model_len,
                "async_scheduling": self.engine.vllm_config.scheduler_config.async_scheduling,
                "ongoing_requests": self.ongoing,
                **self.steering.status().model_dump(),
                **msgspec.structs.asdict(self._tracer.totals),
                "dropped_spans": self._tracer.dropped_spans,
            }
        )
