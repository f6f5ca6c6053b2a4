"""Read each request before vLLM's OpenAI app does, and refuse at once what would stall or confuse that app.

vLLM's request models report every fault of a list, for every type that its items might have. That is eleven
errors for each message without a role, all built on the replica's event loop. The screen validates with the
same models, but stops at the first fault of each list. So it accepts what vLLM does.

Relies on pydantic building a validator from a changed copy of a model's schema.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache

import msgspec
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from pydantic_core import SchemaValidator, ValidationError
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from vllm.engine.protocol import EngineClient
from vllm.entrypoints.anthropic.protocol import AnthropicCountTokensRequest, AnthropicMessagesRequest
from vllm.entrypoints.anthropic.serving import AnthropicServingMessages
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.serve.exception_handling.handlers.validation import validation_exception_handler
from vllm.entrypoints.serve.tokenize.protocol import (
    DetokenizeRequest,
    TokenizeChatRequest,
    TokenizeCompletionRequest,
)
from vllm.entrypoints.serve.utils.api_utils import with_cancellation
from vllm.exceptions import VLLMClientError
from vllm.sampling_params import StructuredOutputsParams
from vllm.tool_parsers.utils import iter_response_function_tool_info

from foredraft.engine.launch.grammar_trial import GrammarTrials
from foredraft.engine.launch.request_errors import answer_error, as_refusal, is_about_the_request
from foredraft.engine.launch.text_limits import check_text_lengths, check_token_ids

_MODELS: dict[str, type[BaseModel]] = {
    "/v1/chat/completions": ChatCompletionRequest,
    "/v1/completions": CompletionRequest,
    "/v1/responses": ResponsesRequest,
    "/v1/messages": AnthropicMessagesRequest,
    "/v1/messages/count_tokens": AnthropicCountTokensRequest,
    "/tokenize": TokenizeCompletionRequest,  # or `TokenizeChatRequest`, if it has messages
    "/detokenize": DetokenizeRequest,
}
_COLLECTION_SCHEMAS = ("list", "dict")
_SOME_PROMPT = {"prompt": "a"}  # without one, a completion is refused before its other fields are read


@dataclass
class Screen:
    """ASGI middleware around vLLM's routes."""

    app: ASGIApp
    engine: EngineClient
    grammar_trials: GrammarTrials
    has_reached_engine: Callable[[], bool]  # whether the present request has
    reads_tool_schemas: bool  # whether the model's parser makes a grammar of every tool that it is given

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        model = _MODELS.get(scope.get("path", ""))
        if model is None:
            await self.app(scope, receive, send)
            return
        request = Request(scope, receive)
        body = await request.body()
        response: Response
        try:
            empty_reply = await self._check(request, model)
            respond = self.app if empty_reply is None else empty_reply
            await respond(scope, _replaying(body, receive), send)
            return
        except RequestValidationError as error:
            response = await validation_exception_handler(request, error)
        except Exception as error:
            if self.has_reached_engine() or not is_about_the_request(error):
                raise
            response = await answer_error(request, as_refusal(error))
        await response(scope, receive, send)

    @with_cancellation
    async def _check(self, http_request: Request, model: type[BaseModel]) -> None:
        """Raise to refuse the request. If its client leaves, the decorator returns an empty reply."""
        fields: dict[str, object] = msgspec.json.decode(await http_request.body(), type=dict)
        if model is TokenizeCompletionRequest and "messages" in fields:
            model = TokenizeChatRequest
        self._check_sizes(fields, model, http_request)
        for field, tag in _structural_tags(fields).items():
            await self.grammar_trials.check(StructuredOutputsParams(structural_tag=tag), field)
        request = _validate(fields, model)
        http_request.state.validated = request  # for `api_routes.py`
        if isinstance(request, AnthropicMessagesRequest | AnthropicCountTokensRequest):
            request = AnthropicServingMessages.to_chat_completion_request(request)
        if isinstance(request, ChatCompletionRequest | ResponsesRequest) and request.tools:
            await self._try_grammars_beside_tools(request)

    def _check_sizes(self, fields: Mapping[str, object], model: type[BaseModel], request: Request) -> None:
        tokenizer = self.engine.renderer.tokenizer
        if tokenizer is None:
            return
        model_config = self.engine.model_config
        check_text_lengths(fields, model_config.max_model_len, tokenizer)
        if model is DetokenizeRequest:
            most_tokens = request.app.state.serving_tokenization.max_tokenize_tokens
            largest_id = max(tokenizer.max_token_id, model_config.get_vocab_size() - 1)
            check_token_ids(fields.get("tokens"), most_tokens, largest_id)

    async def _try_grammars_beside_tools(self, request: ChatCompletionRequest | ResponsesRequest) -> None:
        """Try the grammars that a tool parser reads, which it does before the engine's client has them."""
        grammar = request.extract_structured_outputs()
        if grammar is not None:
            await self.grammar_trials.check(grammar, "structured_outputs")
        if not self.reads_tool_schemas:
            return
        for schema in _tool_schemas(request):
            if schema:
                await self.grammar_trials.check(StructuredOutputsParams(json=schema), "tools")


def _tool_schemas(request: ChatCompletionRequest | ResponsesRequest) -> list[dict[str, object] | None]:
    """Return the schema of the arguments of each function that the model may call."""
    if isinstance(request, ChatCompletionRequest):
        return [tool.function.parameters for tool in request.tools or ()]
    return [schema for tool in request.tools for _, schema in iter_response_function_tool_info(tool)]


def _replaying(body: bytes, receive: Receive) -> Receive:
    """Return a `receive` that gives the body again, and then whatever follows it."""
    unread: list[Message] = [{"type": "http.request", "body": body, "more_body": False}]

    async def receive_again() -> Message:
        return unread.pop() if unread else await receive()

    return receive_again


def _structural_tags(fields: Mapping[str, object]) -> dict[str, str]:
    """Return the request's structural tags by field. These are the grammars that validation itself parses."""
    tags = {}
    response_format = fields.get("response_format")
    if isinstance(response_format, dict) and response_format.get("type") == "structural_tag":
        tags["response_format"] = msgspec.json.encode(response_format).decode()
    structured_outputs = fields.get("structured_outputs")
    if isinstance(structured_outputs, dict) and isinstance(structured_outputs.get("structural_tag"), str):
        tags["structured_outputs"] = structured_outputs["structural_tag"]
    return tags


def _validate(fields: dict[str, object], model: type[BaseModel]) -> BaseModel:
    """Return the request. Raises what FastAPI would, or a refusal where vLLM's own validators would crash."""
    validator = _hasty_validator(model)
    try:
        request: BaseModel = validator.validate_python(fields)
    except ValidationError as error:
        faults = [{**fault, "loc": ("body", *fault["loc"])} for fault in error.errors(include_url=False)]
        raise RequestValidationError(faults) from None
    except VLLMClientError:
        raise
    except Exception as error:
        known_fields = {name: fields[name] for name in model.model_fields if name in fields}
        raise as_refusal(error, _field_that_raises(type(error), known_fields, validator)) from None
    return request


def _field_that_raises(
    kind: type[Exception], fields: Mapping[str, object], validator: SchemaValidator
) -> str | None:
    """Return the first field that by itself makes validation raise this kind of error."""
    for name, value in fields.items():
        try:
            validator.validate_python(_SOME_PROMPT | {name: value})
        except Exception as error:
            if type(error) is kind:
                return name
    return None


@cache
def _hasty_validator(model: type[BaseModel]) -> SchemaValidator:
    """Return a validator of `model` that gives up on a list or a mapping at its first fault."""
    schema = _failing_fast(model.__pydantic_core_schema__)
    return SchemaValidator(schema, _use_prebuilt=False)  # type: ignore[arg-type]


def _failing_fast(schema: object) -> object:
    """Return a copy of any part of a pydantic schema, in which every collection fails fast."""
    if isinstance(schema, list | tuple):
        return type(schema)(map(_failing_fast, schema))
    if not isinstance(schema, dict):
        return schema
    copied = {key: _failing_fast(value) for key, value in schema.items()}
    if copied.get("type") in _COLLECTION_SCHEMAS:
        copied["fail_fast"] = True
    return copied
