"""vLLM's engine client and OpenAI app, started in this process and tied to the tracer.

The replica sets `current_request` and calls the OpenAI app. The app calls `TracedEngine.generate`, which
finds the request there, and records its sequences and tokens as they pass.

On the way, a request is checked three times: by `screening.py` before the app reads it, by `grammar_trial.py`
once its grammar is known, and by `sequence_checks.py` in the very form that the engine would get.

Relies on the output processor seeing each sequence, under the id that the scheduler will report, before
the engine does, on its first use following `_run_output_handler`, and on `generate` yielding exactly the
tokens that the reply counts.
"""

from argparse import Namespace
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, cast

from starlette.middleware import Middleware
from vllm.config import VllmConfig
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.app import build_app
from vllm.exceptions import GenerationError, VLLMClientError
from vllm.inputs.engine import split_enc_dec_input
from vllm.lora.request import LoRARequest
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.sampling_params import SamplingParams
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineGenerateError
from vllm.v1.engine.output_processor import OutputProcessor, RequestOutputCollector
from vllm.v1.engine.parallel_sampling import ParentRequest

from foredraft.drafters.learning.examples import SAMPLE_KEY
from foredraft.engine.core.resuming import RESUME_KEY
from foredraft.engine.core.scheduler import scheduler_class
from foredraft.engine.launch.grammar_trial import GrammarTrials
from foredraft.engine.launch.request_errors import (
    as_refusal,
    describe,
    is_about_the_request,
    shorten_client_errors,
)
from foredraft.engine.launch.screening import Screen
from foredraft.engine.launch.sequence_checks import check_sequence, refusal
from foredraft.telemetry.tracing.gathered import ADAPTER_ATTRIBUTE, Choice, RequestTrace
from foredraft.telemetry.tracing.tracer import Tracer

if TYPE_CHECKING:
    from fastapi import FastAPI
    from vllm.engine.protocol import StreamingInput
    from vllm.inputs import EngineInput, PromptType

_GRAMMAR_CONFLICT = (
    "came to a point where it allows no token that the request does; "
    "loosen it, or `allowed_token_ids`, `bad_words`, `stop_token_ids` or `min_tokens`."
)


@dataclass
class Serving:
    """A request that is being served: what the replica tells the engine of it, and what it gets back."""

    trace: RequestTrace
    on_sequence: Callable[[str], None]  # called with each sequence's id, before the engine has the sequence
    resume: Sequence[int] = ()  # the tokens that another target had generated
    # Given a number of sequences, it returns how many tokens of each to sample for learning, or 0.
    tokens_to_sample: Callable[[int], int] = lambda sequences: 0
    fresh: list[int] = field(default_factory=list)  # tokens generated here, for the replica to take
    ending: list[int] = field(default_factory=list)  # the same, for those that came with the finish reason


current_request: ContextVar[Serving] = ContextVar("current_request")


class AnnouncingProcessor(OutputProcessor):
    """An output processor that checks each sequence, and announces it with its prompt and its choice."""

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
        if request_index == 0:  # the other choices differ only in their seeds
            check_sequence(request, choices=1 if parent_req is None else parent_req.n)
        self._announce(request, prompt, request_index)
        super().add_request(request, prompt, parent_req, request_index, queue)


class TracedEngine(AsyncLLM):
    """vLLM's engine client, recording each request in its trace. Call `attach` before the first request."""

    grammar_trials: GrammarTrials | None = None
    # A colocated drafter's cache lies in the target's blocks, so each version of it has prefixes of its own.
    # Those of other versions are never hit again, and are evicted as room is needed.
    drafter_salt = ""

    def attach(self, tracer: Tracer) -> None:
        """Record requests with `tracer`, and give it the text of each token."""
        self._tracer = tracer
        # The choices of each running `generate`, by their index. Its key is the id of its trace, and its own.
        self._choices: dict[tuple[int, str | None], dict[int, Choice]] = {}
        tokenizer = self.renderer.tokenizer
        if tokenizer is not None:
            tracer.token_text = cache(lambda token: tokenizer.decode([token]))
        self.grammar_trials = GrammarTrials(self.vllm_config, tokenizer)

    def shutdown(self, timeout: float | None = None) -> None:
        if self.grammar_trials is not None:
            self.grammar_trials.close()
        super().shutdown(timeout)

    def _run_output_handler(self) -> None:
        if not isinstance(self.output_processor, AnnouncingProcessor):
            self.output_processor = AnnouncingProcessor(self.output_processor, self._follow_sequence)
        super()._run_output_handler()  # type: ignore[no-untyped-call]

    def _follow_sequence(self, request: EngineCoreRequest, prompt: str | None, choice_index: int) -> None:
        """Tie a sequence, by the id that the engine's reports will have, to the request being served."""
        serving = current_request.get()
        trace = serving.trace
        if self.drafter_salt:
            request.cache_salt = self.drafter_salt + (request.cache_salt or "")
        serving.on_sequence(request.request_id)
        choice = self._tracer.follow(trace, request.request_id)
        self._choices[id(trace), request.external_req_id][choice_index] = choice
        if choice_index == 0:  # the other choices have the same prompt
            trace.input_tokens += len(request.prompt_token_ids or ())
            trace.prompts.append(prompt or "")

    async def generate(
        self,
        prompt: "EngineCoreRequest | PromptType | EngineInput | AsyncGenerator[StreamingInput]",
        sampling_params: SamplingParams,
        request_id: str,
        **options: Any,
    ) -> AsyncGenerator[RequestOutput]:
        serving = current_request.get()
        _pass_on_earlier_tokens(serving.resume, sampling_params)
        is_salted = isinstance(prompt, dict) and prompt.get("cache_salt")  # its sender wants to be kept apart
        _mark_for_sampling(0 if is_salted else serving.tokens_to_sample(sampling_params.n), sampling_params)
        attributes = serving.trace.attributes
        attributes.setdefault("gen_ai.response.id", request_id)
        attributes["gen_ai.request.temperature"] = float(sampling_params.temperature)
        attributes["gen_ai.request.max_tokens"] = sampling_params.max_tokens or 0
        adapter: LoRARequest | None = options.get("lora_request")
        if adapter is not None:
            attributes[ADAPTER_ATTRIBUTE] = adapter.lora_name
            attributes["gen_ai.response.model"] = adapter.lora_name

        grammar = sampling_params.structured_outputs
        key = (id(serving.trace), request_id)
        choices: dict[int, Choice] = {}  # `_follow_sequence` fills it
        self._choices[key] = choices
        try:
            if grammar is not None and self.grammar_trials is not None:
                await self.grammar_trials.check(grammar, "structured_outputs")
            async with aclosing(super().generate(prompt, sampling_params, request_id, **options)) as results:
                async for result in results:
                    if result.finished:
                        prefill = len(result.prompt_token_ids or ()) - (result.num_cached_tokens or 0)
                        serving.trace.longest_prefill = max(serving.trace.longest_prefill, prefill)
                    for output in result.outputs:
                        self._record_output(output, choices[output.index], serving)
                        if grammar is not None and _ends_with_a_rejected_token(output):
                            raise refusal("structured_outputs", _GRAMMAR_CONFLICT)
                        if output.finish_reason == "error":  # a stream's status is 200 all the same
                            serving.trace.error = GenerationError.__name__
                    yield result
        except VLLMClientError as error:
            raise as_refusal(error) from None
        except EngineGenerateError as error:  # it has no message of its own
            cause = error.__cause__ or error
            if not choices and is_about_the_request(cause):
                raise as_refusal(cause) from cause
            serving.trace.error = GenerationError.__name__
            raise GenerationError(f"The engine failed with {describe(cause)}") from cause
        except GenerationError:
            serving.trace.error = GenerationError.__name__
            raise
        finally:
            del self._choices[key]
            if not choices:
                self._forget_media(prompt)

    def _forget_media(self, prompt: object) -> None:
        """Undo the renderer's record that the engine has a prompt's media, since it never got that prompt.

        The next request with the same media would otherwise go without them, and fail.
        """
        if not isinstance(prompt, dict) or "type" not in prompt:  # it has not been rendered
            return
        for side in split_enc_dec_input(cast("EngineInput", prompt)):
            if side is not None and side["type"] == "multimodal":
                for hashes in side["mm_hashes"].values():
                    self.renderer.queue_mm_cache_invalidations(hashes)

    def _record_output(self, output: CompletionOutput, choice: Choice, serving: Serving) -> None:
        """Add an output to its choice, and hand the replica those of its tokens that were generated here."""
        repeated = max(len(serving.resume) - choice.delivered, 0)
        new_tokens = output.token_ids[repeated:]
        if output.finish_reason:
            serving.ending.extend(new_tokens)
        else:
            serving.fresh.extend(new_tokens)
        choice.delivered += len(output.token_ids)
        choice.finish_reason = output.finish_reason
        if self._tracer.capture_text:
            choice.text += output.text
            choice.token_ids += output.token_ids


def _ends_with_a_rejected_token(output: CompletionOutput) -> bool:
    """Return whether a grammar has ended a sequence. The engine's own errors come before any token."""
    return output.finish_reason == "error" and bool(output.token_ids)


def _pass_on_earlier_tokens(earlier_tokens: Sequence[int], sampling_params: SamplingParams) -> None:
    """Tell the scheduler of the reply so far, which a request has if another target began it."""
    if earlier_tokens:
        max_tokens = sampling_params.max_tokens  # vLLM has cut it to this target's context
        if max_tokens is not None and len(earlier_tokens) >= max_tokens:
            raise ValueError("its context is too short for the reply so far.")
    # A client may send `extra_args` too. The key is overwritten then, so that no client can set it.
    if earlier_tokens or sampling_params.extra_args:
        extra_args = sampling_params.extra_args or {}
        sampling_params.extra_args = extra_args | {RESUME_KEY: list(earlier_tokens)}


def _mark_for_sampling(most_tokens: int, sampling_params: SamplingParams) -> None:
    """Tell the worker how much of a request to sample, over whatever a client has said under that key."""
    if most_tokens or sampling_params.extra_args:
        sampling_params.extra_args = (sampling_params.extra_args or {}) | {SAMPLE_KEY: most_tokens}


async def start_frontend(
    arguments: Namespace, config: VllmConfig, tracer: Tracer
) -> tuple[TracedEngine, "FastAPI"]:
    """Start the engine and load its model. Return it, and the ASGI app that serves it."""
    scheduler = config.scheduler_config
    scheduler.scheduler_cls = scheduler_class(bool(scheduler.async_scheduling))
    client = TracedEngine.from_vllm_config(
        config,
        usage_context=UsageContext.OPENAI_API_SERVER,
        enable_log_requests=arguments.enable_log_requests,
        disable_log_stats=arguments.disable_log_stats,
    )
    engine = cast(TracedEngine, client)
    engine.attach(tracer)
    try:
        tasks = await engine.get_supported_tasks()
        app = build_app(arguments, tasks, engine.model_config)
        _guard(app, engine)
        await init_app_state(engine, app.state, arguments, tasks)
    except BaseException:
        engine.shutdown()
        raise
    app.state.server = SimpleNamespace()  # vLLM's error handlers flag a dead engine on uvicorn's server
    return engine, app


def _guard(app: "FastAPI", engine: TracedEngine) -> None:
    """Put the screen before the app's routes, and after any middleware of the operator's."""
    assert engine.grammar_trials is not None
    parsers = (app.state.args.tool_call_parser, app.state.args.reasoning_parser)
    reads_tool_schemas = any(str(parser).startswith("cohere") for parser in parsers)
    screen = Middleware(Screen, engine, engine.grammar_trials, _has_reached_engine, reads_tool_schemas)
    app.user_middleware.append(screen)
    shorten_client_errors(app)
    app.middleware_stack = None  # Starlette builds it again at the first request


def _has_reached_engine() -> bool:
    return bool(current_request.get().trace.choices)
