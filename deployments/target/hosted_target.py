"""A target's engine with its tracing and its policies, apart from Ray.

Requests go down through vLLM's OpenAI app to the engine core, which is another process. The core reports each
step back over a socket, and a thread here hands those records to the tracer, the policies and the metrics.
"""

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

from foredraft.cluster.config import Config
from foredraft.cluster.errors import DeployError
from foredraft.cluster.policies.capacity import Load
from foredraft.cluster.status import EngineStatus
from foredraft.deployments.messages import CHAT, COMPLETIONS, Body, Call, Head, Part, Prefilled
from foredraft.deployments.target.asgi import PieceQueue, call_app
from foredraft.deployments.target.pacing import pause_for
from foredraft.deployments.target.request_timing import Observer, RequestTimer, TimedRequest
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.engine import failures
from foredraft.engine.cpu.prefork import start_fork_server
from foredraft.engine.launch.steering import steering_for
from foredraft.engine.length_table import create_length_table
from foredraft.engine.startup import without_collection
from foredraft.telemetry.channel import ADDRESS_VARIABLE, RoundReader
from foredraft.telemetry.context import TraceContext, start_trace
from foredraft.telemetry.records import Step
from foredraft.telemetry.tracing.spans import Attributes, RequestTrace
from foredraft.telemetry.tracing.tracer import Tracer

if TYPE_CHECKING:
    from foredraft.engine.launch.frontend import Serving

_MEASURE_SECONDS = 1  # the least time between two measurements of the load
_FINISH_REASON = b'"finish_reason":"'  # as vLLM writes one that is not null


class HostedTarget:
    """One vLLM engine and its OpenAI app. `engine` and `steering` exist once `start` has returned."""

    def __init__(self, pair: Pair, replica: Attributes, private_directory: Path) -> None:
        """`replica` describes this replica in its spans. The engine's processes share `private_directory`."""
        self.ongoing = 0  # calls of any route, whether or not they have reached the engine
        self.observers: list[Observer] = []
        self._pair = pair
        self._config = pair.config
        self._created_at = time.monotonic()
        self._measured_at = self._created_at
        self._load: Load | None = Load()
        # The warm-up is no demand, so this timer tells nobody of it.
        self._timer = RequestTimer(on_arrival=lambda count: None, observers=[])

        self._resources = ExitStack()
        self._tracer = Tracer(self._config.tracing, replica)
        self._resources.callback(self._tracer.close)
        reader = RoundReader(private_directory, self._on_step)
        self._resources.callback(reader.close)

        # The engine's processes inherit the environment, and find these three by it.
        os.environ[ADDRESS_VARIABLE] = reader.address
        os.environ[failures.FILE_VARIABLE] = str(private_directory / "failure")
        self._length_table = create_length_table(private_directory / "lengths")

    async def start(self, on_cpu: bool) -> None:
        """Load the models and serve a first request. Raises `DeployError` with the first cause of failure."""
        self._on_cpu = on_cpu
        try:
            with without_collection():
                await self._start_engine()
                self.steering = steering_for(self._pair, self.engine.vllm_config, self._length_table)
                await self._warm_up()
                self.observers.append(self.steering)
                self._timer = RequestTimer(self.steering.arrive, self.observers)
                self._startup_seconds = time.monotonic() - self._created_at
        except Exception as error:
            self.close()
            raise DeployError(f"vLLM could not start: {failures.first_cause(error)}") from None

    async def reconfigure(self, config: Config) -> None:
        """Follow the SLO, the limits and the tracing of a changed config."""
        before = self._config
        self._config = config
        self.steering.set_slo(config.slo)
        if config.tracing.capture_text != before.tracing.capture_text:
            await self.engine.collective_rpc("capture_text", args=(config.tracing.capture_text,))
        if config.tracing != before.tracing:
            await asyncio.to_thread(self._tracer.reconfigure, config.tracing)

    def close(self) -> None:
        """Stop the engine, then flush the traces."""
        self._resources.close()

    async def handle(self, call: Call, context: TraceContext) -> AsyncGenerator[Part]:
        """Yield the reply to a call, and trace it. Raises `ConnectionError` if the engine stops meanwhile."""
        from foredraft.engine.launch.frontend import Serving, current_request

        trace = self._new_trace(call, context)
        queue: PieceQueue = asyncio.Queue()
        loop = asyncio.get_running_loop()
        send_prefilled = partial(loop.call_soon_threadsafe, queue.put_nowait, Prefilled())
        timer = self._timer
        timed = TimedRequest(trace, on_first_token=send_prefilled, refused=call.refused)

        # vLLM's app stands between us and the engine, which finds this request in a context variable.
        serving = Serving(trace, partial(timer.add_sequence, timed), call.resume)
        variables = contextvars.copy_context()
        variables.run(current_request.set, serving)

        self.ongoing += 1
        share_of_gateway = min(self.ongoing / (call.neighbours + 1), 1)
        pause = partial(self._pause, share_of_gateway)
        is_stream = False
        try:
            async with aclosing(call_app(self._app, call, variables, queue, pause)) as pieces:
                async for piece in pieces:
                    self._require_running_engine(trace)
                    if isinstance(piece, bytes):
                        yield _with_tokens(piece, serving, is_stream)
                        continue
                    if isinstance(piece, Head):
                        _record_status(trace, piece.status)
                        is_stream = piece.is_event_stream
                    yield piece
        except BaseException as error:
            _record_error(trace, error)
            raise
        finally:
            self.ongoing -= 1
            timer.end(timed)
            if call.generates:
                self._tracer.end(trace)

    def measure(self) -> Load | None:
        """Return the load for the scaling policy, measuring it anew if the last is a second old."""
        now = time.monotonic()
        if now - self._measured_at >= _MEASURE_SECONDS:
            self._load = self.steering.measure(self.ongoing, self._startup_seconds)
            self._measured_at = now
        return self._load

    def status(self) -> EngineStatus:
        """Return the engine's limits, its policies' decisions and its counts."""
        self.measure()
        return EngineStatus(
            max_model_len=self.engine.model_config.max_model_len,
            async_scheduling=self.engine.vllm_config.scheduler_config.async_scheduling,
            ongoing_requests=self.ongoing,
            **self.steering.status().model_dump(),
            **msgspec.structs.asdict(self._tracer.totals),
            dropped_spans=self._tracer.dropped_spans,
        )

    async def _start_engine(self) -> None:
        if self._on_cpu:
            start_fork_server()
        from foredraft.engine.launch.configuration import configure_target  # imports vLLM
        from foredraft.engine.launch.frontend import start_frontend

        arguments, vllm_config = configure_target(self._pair, self._on_cpu)
        self.engine, self._app = await start_frontend(arguments, vllm_config, self._tracer)
        self._resources.callback(self.engine.shutdown)

    async def _warm_up(self) -> None:
        """Do the first request's one-off work, and prove that the engine runs, before taking traffic."""
        body = msgspec.json.encode({"prompt": [0], "max_tokens": 1, "temperature": 0})
        unsampled = start_trace({}, 0)
        parts = self.handle(Call(COMPLETIONS, body), unsampled)
        head, *reply = [part async for part in parts if not isinstance(part, Prefilled)]
        if isinstance(head, Head) and head.status != 200:
            raise DeployError(f"a first request failed: {reply!r}")

    def _on_step(self, step: Step) -> None:
        """Take the record of one engine step. This runs on the thread that reads them."""
        self._tracer.on_rounds(step.rounds)
        self._timer.on_step(step)

    def _new_trace(self, call: Call, context: TraceContext) -> RequestTrace:
        config = self._config
        return RequestTrace(
            context,
            {
                "gen_ai.operation.name": "chat" if call.path == CHAT else "text_completion",
                "gen_ai.provider.name": "vllm",
                "gen_ai.request.model": config.model,
                "foredraft.method": config.speculation.method,
                "foredraft.placement": config.placement,
            },
        )

    def _pause(self, share_of_gateway: float) -> float:
        """Return how long a stream gathers events before its next message.

        The gateway's streams are estimated from this replica's share of them when the stream began.
        """
        gateway_streams = self.ongoing / share_of_gateway
        return pause_for(gateway_streams, self._config.limits, self._on_cpu)

    def _require_running_engine(self, trace: RequestTrace) -> None:
        """Raise if the engine has stopped, so that the gateway takes the request elsewhere.

        vLLM would pass that on as an error of the request's own, or as a reply that just ends.
        """
        was_aborted = any(choice.finish_reason == "abort" for choice in trace.choices.values())
        if self.engine.errored or was_aborted:
            raise ConnectionError("the engine has stopped")


def _with_tokens(data: bytes, serving: "Serving", is_stream: bool) -> Body:
    """Return a piece of the reply with the tokens generated since the last, which only a stream needs.

    The last tokens go only with the finish reason, since a reply cannot be taken up after its end.
    """
    tokens = serving.fresh
    serving.fresh = []
    if serving.ending and _FINISH_REASON in data:
        tokens = tokens + serving.ending
        serving.ending = []
    return Body(data, tokens if is_stream else (), serving.trace.input_tokens)


def _record_status(trace: RequestTrace, status: int) -> None:
    trace.attributes["http.response.status_code"] = status
    trace.error = str(status) if status >= 400 else None


def _record_error(trace: RequestTrace, error: BaseException) -> None:
    """Mark a trace with what ended its request. A client that leaves after the last token is no error."""
    client_left = isinstance(error, asyncio.CancelledError | GeneratorExit)
    if not client_left:
        trace.error = type(error).__name__
        return
    choices = trace.choices.values()
    is_finished = bool(choices) and all(choice.finish_reason for choice in choices)
    if not is_finished:
        trace.error = "cancelled"
