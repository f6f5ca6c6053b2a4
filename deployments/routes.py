"""The routes that the gateway passes on to a target, and what sets each apart."""

from dataclasses import dataclass
from enum import Enum

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
COUNT_TOKENS = "/v1/messages/count_tokens"
TOKENIZE = "/tokenize"
DETOKENIZE = "/detokenize"
TOKENIZER_INFO = "/tokenizer_info"
MODELS = "/v1/models"  # the gateway answers it by itself
TRACES = "/foredraft/traces"  # and this too


class Dialect(Enum):
    """An API's way to write an error, and to end a stream."""

    OPENAI = "openai"  # chats, completions and vLLM's own routes
    RESPONSES = "responses"  # OpenAI's Responses API
    ANTHROPIC = "anthropic"


@dataclass(frozen=True, slots=True)
class ApiRoute:
    """One route that a target answers."""

    operation: str  # its name in a trace
    dialect: Dialect = Dialect.OPENAI
    generates: bool = True  # whether it asks the engine for tokens
    http_method: str = "POST"


ROUTES = {
    CHAT: ApiRoute("chat"),
    COMPLETIONS: ApiRoute("text_completion"),
    RESPONSES: ApiRoute("chat", Dialect.RESPONSES),
    MESSAGES: ApiRoute("chat", Dialect.ANTHROPIC),
    COUNT_TOKENS: ApiRoute("count_tokens", Dialect.ANTHROPIC, generates=False),
    TOKENIZE: ApiRoute("tokenize", generates=False),
    DETOKENIZE: ApiRoute("detokenize", generates=False),
    TOKENIZER_INFO: ApiRoute("tokenizer_info", generates=False, http_method="GET"),
    MODELS: ApiRoute("models", generates=False, http_method="GET"),
}


def dialect_of(path: str) -> Dialect:
    """Return the dialect in which a path is answered. One that is no route gets OpenAI's."""
    route = ROUTES.get(path)
    return Dialect.OPENAI if route is None else route.dialect
