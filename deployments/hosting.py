"""A target's engine with its tracing, apart from Ray."""

import asyncio
import contextvars
import os
from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing
from pathlib import Path
from typing import Any

import msgspec

from foredraft.cluster.errors import DeployError
from foredraft.deployments.asgi import call_app
from foredraft.deployments.messages import CHAT, COMPLETIONS, MODELS, Call, Head
from foredraft.drafters.methods import longest_proposal
from foredraft.drafters.pair import Pair
from foredraft.engine import failures
from foredraft.engine.cpu.prefork import start_fork_server
from foredraft.engine.options import target_options
from foredraft.engine.startup import without_collection
from foredraft.telemetry.channel import ADDRESS_VARIABLE, RoundReader
from foredraft.telemetry.context import TraceContext, start_trace
from foredraft.telemetry.spans import Attributes, RequestTrace
from foredraft.telemetry.tracer import Tracer


class HostedTarget:
    def __init__(self, pair: Pair, replica: Attributes, private_directory: Path) -> None:
        self._pair, self._config, self._ongoing = pair, pair.config, 0
        self._resources = ExitStack()
        self._tracer = Tracer(self._config.tracing, replica)
        self._resources.callback(self._tracer.close)
        reader = RoundReader(private_directory, self._tracer.on_rounds)
        self._resources.callback(reader.close)
        os.environ[ADDRESS_VARIABLE] = reader.address
        os.environ[failures.FILE_VARIABLE] = str(private_directory / "failure")

    async def start(self, on_cpu: bool) -> None:
        try:
            with without_collection():
                if on_cpu:
                    start_fork_server()
                from foredraft.engine.frontend import start_frontend  # imports vLLM

                self.engine, self._app = await start_frontend(
                    target_options(self._pair, on_cpu), self._tracer
                )
                self._resources.callback(self.engine.shutdown)
                await self._warm_up()
        except Exception as error:
            self.close()
            raise DeployError(f"vLLM could not start: {failures.first_cause(error)}") from None

    def close(self) -> None:
        """Stop the engine, then flush the traces."""
        self._resources.close()

    async def _warm_up(self) -> None:
        """Do the first request's one-off work, and prove that the engine runs, before taking traffic."""
        body = msgspec.json.encode({"prompt": [0], "max_tokens": 1, "temperature": 0})
        head, *reply = [part async for part in self.handle(Call(COMPLETIONS, body), start_trace({}, 0))]
        if isinstance(head, Head) and head.status != 200:
            raise DeployError(f"a first request failed: {reply!r}")

    async def handle(self, call: Call, context: TraceContext) -> AsyncGenerator[Head | bytes]:
        from foredraft.engine.frontend import current_trace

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

    def status(self) -> dict[str, Any]:
        return {
            "max_model_len": self.engine.model_config.max_model_len,
            "async_scheduling": self.engine.vllm_config.scheduler_config.async_scheduling,
            "proposal_length": longest_proposal(self._pair),
            "ongoing_requests": self._ongoing,
            **msgspec.structs.asdict(self._tracer.totals),
            "dropped_spans": self._tracer.dropped_spans,
        }
