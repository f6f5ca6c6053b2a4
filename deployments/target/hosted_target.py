"""A target's engine with its tracing and its policies, apart from Ray.

Requests go down through vLLM's OpenAI app to the engine core, which is another process. The core reports each
step back over a socket, and a thread here hands those records to the tracer, the policies and the metrics.
A `StallWatcher` sees to it that nothing here waits for ever on an engine that takes no steps.
"""

import asyncio
import contextvars
import logging
import os
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import ExitStack, aclosing, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from foredraft.cluster.config import Config
from foredraft.cluster.config.model_names import base_names
from foredraft.cluster.errors import DeployError
from foredraft.cluster.policies.capacity import Load
from foredraft.cluster.policies.stall import Health
from foredraft.cluster.status import EngineStatus
from foredraft.deployments.messages import Body, Call, Head, Part, Prefilled
from foredraft.deployments.routes import ROUTES
from foredraft.deployments.target.asgi import PieceQueue, call_app
from foredraft.deployments.target.learning import TargetLearning
from foredraft.deployments.target.probe import is_only_a_probe, probe
from foredraft.deployments.target.request_timing import Observer, RequestTimer, TimedRequest
from foredraft.deployments.target.stall_watcher import StallWatcher, WatchedCall
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.learning.messages import HalfLoadedError, LocalVersion, VersionError
from foredraft.engine import failures
from foredraft.engine.cpu.prefork import start_fork_server
from foredraft.engine.launch.processes import EngineProcesses, engine_core_pids
from foredraft.engine.launch.steering_setup import steering_for
from foredraft.engine.length_table import create_length_table
from foredraft.engine.startup import without_collection
from foredraft.telemetry.adapters import AdapterTally
from foredraft.telemetry.channel import ADDRESS_VARIABLE, RoundReader
from foredraft.telemetry.context import TraceContext, response_id_in
from foredraft.telemetry.guard import Guard
from foredraft.telemetry.records import Step
from foredraft.telemetry.tracing.gathered import CANCELLED, RequestTrace
from foredraft.telemetry.tracing.span import FIRST_SERVER_ERROR, Attributes
from foredraft.telemetry.tracing.tracer import Tracer

if TYPE_CHECKING:
    from foredraft.engine.launch.frontend import Serving

_MEASURE_SECONDS = 1  # the least time between two measurements of the load
_FINISH_REASON = b'"finish_reason":"'  # as vLLM writes one that is not null
_RECONFIGURE_SECONDS = 5  # for which a change waits for the workers to take it
# With several ranks, vLLM would end an engine whose step takes five minutes, as a first compilation may.
_STEP_TIMEOUT_VARIABLE = "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS"
_STEP_TIMEOUT_SECONDS = 24 * 3600

logger = logging.getLogger(__name__)


class HostedTarget:
    """One vLLM engine and its OpenAI app. `start` adds its `engine`, `steering` and `watcher`."""

    def __init__(self, pair: Pair, replica: Attributes, private_directory: Path) -> None:
        """`replica` describes this replica in its spans. The engine's processes share `private_directory`."""
        self.ongoing = 0  # calls of any route, whether or not they have reached the engine
        self.observers: list[Observer] = []
        self._pair = pair
        self._config = pair.config
        self._created_at = time.monotonic()
        self._measured_at = self._created_at
        self._load: Load | None = Load()
        self._timer = RequestTimer(lambda requests: self.steering.arrive(requests), self.observers)
        self._adapters = AdapterTally(self._config)
        self._tracer_guard = Guard(logger, "The tracer missed a step")
        self._reconfiguring = asyncio.Lock()
        self._why_unfit: str | None = None
        self._workers_capture_text = self._config.tracing.capture_text

        self._resources = ExitStack()
        self._tracer = Tracer(self._config.tracing, replica)
        self._tracer.slo = self._config.slo
        self._resources.callback(self._tracer.close)
        self._reader = RoundReader(private_directory, self._on_step)
        self._resources.callback(self._reader.close)

        self.learning: TargetLearning | None = None
        if self._config.learning is not None:
            self.learning = TargetLearning(self._config.learning, private_directory)
            self._resources.callback(self.learning.close)

        # The engine's processes inherit the environment, and find these three by it.
        os.environ[ADDRESS_VARIABLE] = self._reader.address
        os.environ[failures.FILE_VARIABLE] = str(private_directory / "failure")
        self._length_table = create_length_table(private_directory / "lengths")
        os.environ.setdefault(_STEP_TIMEOUT_VARIABLE, str(_STEP_TIMEOUT_SECONDS))

    async def start(self, on_cpu: bool) -> None:
        """Load the models and serve a first request. Raises `DeployError` with the first cause of failure."""
        self._on_cpu = on_cpu
        try:
            with without_collection():
                await self._start_engine()
                self.steering = steering_for(self._pair, self.engine.vllm_config, self._length_table)
                self.steering.stall_s = self._config.limits.stall_s
                if self._config.starts_from_nothing:
                    self.steering.change_drafter(has_drafter=False)
                await self.watcher.warm_up()
                self.observers.append(self.steering)
                self._startup_seconds = time.monotonic() - self._created_at
        except Exception as error:
            self.close()
            raise DeployError(f"vLLM could not start: {failures.first_cause(error)}") from None

    async def reconfigure(self, config: Config) -> None:
        """Follow the SLO, the limits and the tracing of a changed config, even if the engine is frozen."""
        async with self._reconfiguring:
            self._config = config
            self.steering.set_slo(config.slo)
            self._tracer.slo = config.slo
            self.steering.stall_s = config.limits.stall_s
            if self.learning is not None and config.learning is not None:
                self.learning.settings = config.learning
            await self._tell_workers_to_capture_text(config.tracing.capture_text)
            await asyncio.to_thread(self._tracer.reconfigure, config.tracing)

    async def use_version(self, version: LocalVersion) -> None:
        """Have the engine draft with this version from its next step on.

        Raises `VersionError` if it cannot, and unless that is a `HalfLoadedError` keeps the one that it had.
        """
        assert self.learning is not None
        arguments = (version.file, version.key, self.learning.version.file)
        try:
            failure, *_ = await self.watcher.wait_for(
                self.engine.collective_rpc("use_version", args=arguments)
            )
        except Exception as error:
            self._why_unfit = f"its drafter could not be changed, and may be half loaded: {error}"
            raise HalfLoadedError(self._why_unfit) from None
        if failure is not None:
            raise VersionError(failure)
        self.learning.note_version(version)
        self.steering.change_drafter(has_drafter=version.number > 0 or not self._config.starts_from_nothing)
        if not self._pair.is_remote:
            self.engine.drafter_salt = version.name.digest

    def close(self) -> None:
        """Stop the engine, then flush the traces."""
        self._resources.close()

    async def handle(
        self, call: Call, context: TraceContext, pause: Callable[[], float] = lambda: 0
    ) -> AsyncGenerator[Part]:
        """Yield the reply to a call, and trace it. A stream gathers events for `pause()` seconds at a time.

        Raises `ConnectionError` if the engine has stopped or stalled, or if it does so meanwhile.
        """
        from foredraft.engine.launch.frontend import Serving, current_request

        trace = self._new_trace(call, context)
        queue: PieceQueue = asyncio.Queue()
        loop = asyncio.get_running_loop()
        send_prefilled = partial(loop.call_soon_threadsafe, queue.put_nowait, Prefilled())
        timed = TimedRequest(trace, on_first_token=send_prefilled, refused=call.refused)

        # vLLM's app stands between us and the engine, which finds this request in a context variable.
        serving = Serving(trace, partial(self._timer.add_sequence, timed), call.resume)
        learning = nullcontext() if self.learning is None else self.learning.serving(call, serving)
        variables = contextvars.copy_context()
        variables.run(current_request.set, serving)

        self.ongoing += 1
        is_stream = False
        response_id = context.failover.response_id if context.failover else ""
        try:
            watching = self.watcher.watching(timed, wake=send_prefilled, was_moved=call.attempt > 0)
            with learning, watching as watched:
                async with aclosing(call_app(self._app, call, variables, queue, pause)) as pieces:
                    async for piece in pieces:
                        self._require_running_engine(watched)
                        if isinstance(piece, bytes):
                            response_id = response_id or response_id_in(piece)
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
            if response_id and trace.choices:  # the engine's own id of a sequence may have more to it
                trace.attributes["gen_ai.response.id"] = response_id
            self._timer.end(timed)
            self._adapters.on_end(trace)
            self._tracer.end(trace)

    @property
    def is_stalled(self) -> bool:
        """Whether calls are being turned away, because the engine takes no steps."""
        is_well = self.watcher.diagnosis.health is Health.WELL
        return self.engine.errored or not is_well or self._why_unfit is not None

    async def check_health(self) -> None:
        """Raise if the engine has died or is hung. This never waits for the engine."""
        if self._why_unfit is not None:
            raise ConnectionError(self._why_unfit)
        diagnosis = self.watcher.diagnosis
        if diagnosis.health is Health.HUNG:
            raise ConnectionError(diagnosis.reason)
        await self.engine.check_health()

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
            stalled=self.is_stalled,
            adapters=self._adapters.status(),
            learning=None if self.learning is None else self.learning.status(),
        )

    async def _start_engine(self) -> None:
        if self._on_cpu:
            start_fork_server()
        from foredraft.engine.launch.configuration import configure_target  # imports vLLM
        from foredraft.engine.launch.frontend import start_frontend

        arguments, vllm_config = configure_target(self._pair, self._on_cpu)
        self.engine, self._app = await start_frontend(arguments, vllm_config, self._tracer)
        processes = EngineProcesses(engine_core_pids(self.engine), self._on_cpu)
        self._resources.callback(processes.kill)  # those that vLLM's shutdown, which comes first, has left
        self._resources.callback(self.engine.shutdown)
        self.watcher = StallWatcher(
            engine=self.engine,
            processes=processes,
            latest_steps=self._reader.latest_steps,
            probe=partial(probe, self._app),
            stall_s=lambda: self._config.limits.stall_s,
        )
        self._resources.callback(self.watcher.close)

    async def _tell_workers_to_capture_text(self, is_on: bool) -> None:
        is_lost = self.engine.errored or self.watcher.diagnosis.health is Health.HUNG
        if is_lost or is_on == self._workers_capture_text:
            return
        # The engine takes its messages in order, so one that is busy or frozen acts on this when it can.
        with suppress(TimeoutError):
            async with asyncio.timeout(_RECONFIGURE_SECONDS):
                await self.engine.collective_rpc("capture_text", args=(is_on,))
        self._workers_capture_text = is_on

    def _on_step(self, step: Step) -> None:
        """Take the record of one engine step. This runs on the thread that reads them."""
        if is_only_a_probe(step):
            return
        with self._tracer_guard:
            self._tracer.on_rounds(step.rounds)
        self._adapters.on_rounds(step.rounds)
        if self.learning is not None:
            self.learning.on_rounds(step.rounds)
        self._timer.on_step(step)

    def _new_trace(self, call: Call, context: TraceContext) -> RequestTrace:
        config = self._config
        route = ROUTES[call.path]
        own_name = base_names(config)[0]
        return RequestTrace(
            context,
            {
                "gen_ai.operation.name": route.operation,
                "gen_ai.provider.name": "vllm",
                "gen_ai.request.model": context.model or own_name,
                "gen_ai.response.model": own_name,  # until the engine is given an adapter
                "foredraft.base_model": config.model,
                "foredraft.method": config.speculation.method,
                "foredraft.placement": config.placement,
                "http.route": call.path,
            },
            generates=route.generates,
            taken_ns=time.time_ns(),
        )

    def _require_running_engine(self, call: WatchedCall) -> None:
        """Raise if the engine has stopped or stalled, so that the gateway takes the request elsewhere.

        vLLM would pass that on as an error of the request's own, or as a reply that just ends.
        """
        if call.why_withdrawn is not None:
            raise ConnectionError(call.why_withdrawn)
        was_aborted = any(choice.finish_reason == "abort" for choice in call.timed.trace.choices.values())
        if self.engine.errored or was_aborted or self._why_unfit is not None:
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
    if status >= FIRST_SERVER_ERROR:
        trace.error = str(status)


def _record_error(trace: RequestTrace, error: BaseException) -> None:
    """Mark a trace with what ended its request. A client that leaves after the last token is no error."""
    client_left = isinstance(error, asyncio.CancelledError | GeneratorExit)
    if not client_left:
        trace.error = type(error).__name__
        trace.is_lost = True
        return
    choices = trace.choices.values()
    is_finished = bool(choices) and all(choice.finish_reason for choice in choices)
    if not is_finished and not trace.error:
        trace.error = CANCELLED
