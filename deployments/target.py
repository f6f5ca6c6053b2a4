"""The Target deployment: one vLLM engine behind its own OpenAI app."""

import asyncio
import contextvars
import logging
import os
import socket
import tempfile
from collections.abc import AsyncIterator
from contextlib import ExitStack, aclosing
from pathlib import Path
from typing import Any

import msgspec
from ray import serve

from foredraft.cluster.errors import DeployError
from foredraft.deployments import preflight
from foredraft.deployments.asgi import call_app
from foredraft.deployments.messages import CHAT, COMPLETIONS, MODELS, Call, Head
from foredraft.deployments.replica import Launch, prepare_process
from foredraft.drafters.checkpoints import read_ahead
from foredraft.engine import failures
from foredraft.engine.cpu.prefork import start_fork_server
from foredraft.engine.options import cache_bytes, target_options
from foredraft.engine.startup import without_collection
from foredraft.telemetry.channel import ADDRESS_VARIABLE, RoundReader
from foredraft.telemetry.context import TraceContext, start_trace
from foredraft.telemetry.spans import RequestTrace
from foredraft.telemetry.tracer import Tracer

logger = logging.getLogger(__name__)


class Target:
    async def __init__(self, launch: Launch) -> None:  # type: ignore[misc]  # Serve awaits it
        self._launch, config = launch, launch.config
        self._resources = ExitStack()
        self._ongoing = 0
        prepare_process(launch, config.target.env)
        models = preflight.checkpoints(config, launch.base)
        for model in models:
            preflight.check_model(*model)
        if launch.on_cpu:
            cache = cache_bytes(config.target.engine_args) * config.target.ranks
            preflight.check_memory(models, cache, preflight.available_memory())
            for _, name, revision in models:
                read_ahead(name, revision)
        logger.info("Loading %s on %s.", " and ".join(model for _, model, _ in models), launch.hardware.name)
        try:
            with without_collection():
                await self._start()
        except Exception as error:
            cause = failures.first_cause(error)
            self._resources.close()
            raise DeployError(f"vLLM could not start: {cause}") from None

    async def _start(self) -> None:
        launch, config = self._launch, self._launch.config
        self._id = serve.get_replica_context().replica_id.unique_id
        private = Path(self._resources.enter_context(tempfile.TemporaryDirectory(prefix="foredraft-")))
        replica = {"service.instance.id": self._id, "host.name": socket.gethostname()}
        self._tracer = Tracer(config.tracing, {**replica, "foredraft.hardware": launch.hardware.name})
        self._resources.callback(self._tracer.close)
        reader = RoundReader(private, self._tracer.on_rounds)
        self._resources.callback(reader.close)
        os.environ.update(
            {ADDRESS_VARIABLE: reader.address, failures.FILE_VARIABLE: str(private / "failure")}
        )
        if launch.on_cpu:
            start_fork_server()

        from foredraft.engine.frontend import start_frontend  # imports vLLM

        self._engine, self._app = await start_frontend(
            target_options(config, launch.on_cpu, launch.base), self._tracer
        )
        self._resources.callback(self._engine.shutdown)
        await self._warm_up()

    async def _warm_up(self) -> None:
        """Do the first request's one-off work, and prove that the engine runs, before taking traffic."""
        body = msgspec.json.encode({"prompt": [0], "max_tokens": 1, "temperature": 0})
        head, *reply = [part async for part in self.handle(Call(COMPLETIONS, body), start_trace({}, 0))]
        if isinstance(head, Head) and head.status != 200:
            raise DeployError(f"a first request failed: {reply!r}")

    async def handle(self, call: Call, context: TraceContext) -> AsyncIterator[Head | bytes]:
        from foredraft.engine.frontend import current_trace

        config = self._launch.config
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
        variables.run(current_trace.set, trace)
        self._ongoing += 1
        try:
            async with aclosing(call_app(self._app, call, variables)) as parts:
                async for part in parts:
                    if isinstance(part, Head):
                        trace.attributes["http.response.status_code"] = part.status
                        trace.error = str(part.status) if part.status >= 400 else None
                    yield part
        except BaseException as error:
            left = isinstance(error, asyncio.CancelledError | GeneratorExit)
            if not (
                left and trace.choices and all(choice.finish_reason for choice in trace.choices.values())
            ):
                trace.error = "cancelled" if left else type(error).__name__
            raise
        finally:
            self._ongoing -= 1
            if call.path != MODELS:
                self._tracer.end(trace)

    async def status(self) -> dict[str, Any]:
        return {
            "id": self._id,
            "hardware": self._launch.hardware.name,
            "max_model_len": self._engine.model_config.max_model_len,
            "async_scheduling": self._engine.vllm_config.scheduler_config.async_scheduling,
            "ongoing_requests": self._ongoing,
            **msgspec.structs.asdict(self._tracer.totals),
            "dropped_spans": self._tracer.dropped_spans,
        }

    async def check_health(self) -> None:
        await self._engine.check_health()

    def __del__(self) -> None:
        """Serve calls this once the replica has drained: stop the engine, then flush the traces."""
        self._resources.close()
