"""vLLM's engine client and OpenAI app, started in this process and tied to the tracer.

Relies on the output processor seeing each sequence, under the id that the scheduler will report, before
the engine does, on its first use following `_run_output_handler`, and on `generate` yielding exactly the
tokens that the reply counts.
"""

from argparse import Namespace
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import aclosing
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from types import SimpleNamespace
from typing import Any

from vllm.config import VllmConfig
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.app import build_app
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.output_processor import OutputProcessor, RequestOutputCollector
from vllm.v1.engine.parallel_sampling import ParentRequest

from foredraft.engine.core.resuming import RESUME_KEY
from foredraft.engine.core.scheduler import scheduler_class
from foredraft.telemetry.tracing.spans import Choice, RequestTrace
from foredraft.telemetry.tracing.tracer import Tracer


@dataclass
class Serving:
    """The request that is being served."""

    trace: RequestTrace
    on_sequence: Callable[[str], None]  # called before the engine has it
    resume: Sequence[int] = ()  # what another target had generated
    fresh: list[int] = field(default_factory=list)  # generated here, for the caller to take
    ending: list[int] = field(default_factory=list)  # those that came with the finish reason


current_request: ContextVar[Serving] = ContextVar("current_request")


class AnnouncingProcessor(OutputProcessor):
    """An output processor that announces each sequence, its prompt, and which choice of its request it is."""

    def __init__(
        self, plain: OutputProcessor, announce: Callable[[EngineCoreRequest, str | None, int], None]
    ) -> None:
        super().__init__(
            plain.tokenizer,
            collect_stats=plain.collect_stats,
            stream_interval=plain.stream_interval,
            tracing_enabled=plain.tracing_enabled,
            admission_stats=plain.admission_stats,
        )
        self._announce = announce

    def add_request(
        self,
        request: EngineCoreRequest,
        prompt: str | None,
        parent_req: ParentRequest | None = None,
        request_index: int = 0,
        queue: RequestOutputCollector | None = None,
    ) -> None:
        self._announce(request, prompt, request_index)
        super().add_request(request, prompt, parent_req, request_index, queue)


class TracedEngine(AsyncLLM):
    output_processor: OutputProcessor

    def attach(self, tracer: Tracer) -> None:
        self._tracer = tracer
        if self.renderer.tokenizer is not None:
            tracer.token_text = cache(lambda token: self.renderer.tokenizer.decode([token]))
        self._choices: dict[tuple[int, str], dict[int, Choice]] = {}

    def _run_output_handler(self) -> None:
        if not isinstance(self.output_processor, AnnouncingProcessor):
            self.output_processor = AnnouncingProcessor(self.output_processor, self._follow)
        super()._run_output_handler()

    def _follow(self, request: EngineCoreRequest, prompt: str | None, index: int) -> None:
        serving = current_request.get()
        trace = serving.trace
        serving.on_sequence(request.request_id)
        choice = self._tracer.follow(trace, request.request_id)
        self._choices[id(trace), request.external_req_id][index] = choice
        if index == 0:
            trace.input_tokens += len(request.prompt_token_ids or ())
            trace.prompts.append(prompt or "")

    async def generate(
        self, prompt: Any, sampling_params: Any, request_id: str, **options: Any
    ) -> AsyncIterator[Any]:
        serving = current_request.get()
        trace, repeated = serving.trace, len(serving.resume)
        if repeated and repeated >= sampling_params.max_tokens:  # which vLLM has cut to this target's context
            raise ValueError("its context is too short for the reply so far.")
        if repeated or sampling_params.extra_args:  # a client may not set it
            sampling_params.extra_args = (sampling_params.extra_args or {}) | {
                RESUME_KEY: list(serving.resume)
            }
        trace.attributes.setdefault("gen_ai.response.id", request_id)
        trace.attributes["gen_ai.request.temperature"] = float(sampling_params.temperature)
        trace.attributes["gen_ai.request.max_tokens"] = sampling_params.max_tokens or 0
        choices = self._choices[id(trace), request_id] = {}
        try:
            async with aclosing(super().generate(prompt, sampling_params, request_id, **options)) as results:
                async for result in results:
                    for output in result.outputs:
                        choice = choices[output.index]
                        new = output.token_ids[max(repeated - choice.delivered, 0) :]
                        (serving.ending if output.finish_reason else serving.fresh).extend(new)
                        choice.delivered += len(output.token_ids)
                        choice.finish_reason = output.finish_reason
                        if self._tracer.capture_text:
                            choice.text += output.text
                            choice.token_ids += output.token_ids
                    yield result
        finally:
            del self._choices[id(trace), request_id]


async def start_frontend(
    arguments: Namespace, config: VllmConfig, tracer: Tracer
) -> tuple[TracedEngine, Any]:
    """The engine, loaded, and the ASGI app that serves it."""
    config.scheduler_config.scheduler_cls = scheduler_class(config.scheduler_config.async_scheduling)
    engine: TracedEngine = TracedEngine.from_vllm_config(
        config,
        usage_context=UsageContext.OPENAI_API_SERVER,
        enable_log_requests=arguments.enable_log_requests,
        disable_log_stats=arguments.disable_log_stats,
    )
    engine.attach(tracer)
    try:
        tasks = await engine.get_supported_tasks()
        app = build_app(arguments, tasks, engine.model_config)
        await init_app_state(engine, app.state, arguments, tasks)
    except BaseException:
        engine.shutdown()
        raise
    app.state.server = SimpleNamespace()  # vLLM's error handlers flag a dead engine on uvicorn's server
    return engine, app
