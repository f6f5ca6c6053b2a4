"""Give every failure of a request a short message, and a 400 where the request itself is the cause.

vLLM answers an exception that it did not expect with a 500, often without a message. It also quotes the
request in its messages, and then cleans them with patterns whose time grows with the square of their length.
"""

from fastapi import FastAPI
from jinja2 import TemplateError
from starlette.requests import Request
from starlette.responses import Response
from vllm.entrypoints.serve.exception_handling.handlers.exception import exception_handler
from vllm.exceptions import VLLMClientError, VLLMValidationError

from foredraft.engine.launch.api_routes import replace_routes

_MOST_MESSAGE_CHARACTERS = 2000
_CLIENT_ERRORS = (VLLMClientError, ValueError, TypeError, OverflowError)  # vLLM answers these with a 4xx
_UNSUPPORTED = NotImplementedError  # and this with a 501, which would tell a client to try again
# What vLLM raises where it takes a request's shape for granted.
_SHAPE_ERRORS = (AttributeError, LookupError, AssertionError, ArithmeticError, RecursionError)


def is_about_the_request(error: BaseException) -> bool:
    """Whether the request is to blame for an error that was raised before the engine had it."""
    return isinstance(error, _CLIENT_ERRORS + _SHAPE_ERRORS + (TemplateError,))


def describe(error: BaseException) -> str:
    """Return an error's kind and the start of its message."""
    return _cut(f"{type(error).__name__}: {error}")


def as_refusal(error: BaseException, field: str | None = None) -> VLLMClientError:
    """Return an error that vLLM answers with a short 4xx. `field` is the request's field at fault."""
    if not isinstance(error, VLLMClientError):
        subject = f"`{field}`" if field else "The request"
        return VLLMValidationError(f"{subject} is not valid. {describe(error)}", parameter=field)
    message = str(error)
    if len(message) <= _MOST_MESSAGE_CHARACTERS:
        return error
    return VLLMValidationError(_cut(message), parameter=getattr(error, "parameter", field))


def shorten_client_errors(app: FastAPI) -> None:
    """Have `app` answer with a short 4xx each exception that is the request's fault."""
    for kind in (*_CLIENT_ERRORS, _UNSUPPORTED):
        app.add_exception_handler(kind, answer_error)
    replace_routes(app)


async def answer_error(request: Request, error: Exception) -> Response:
    """Return vLLM's reply to an error that is the request's fault."""
    if isinstance(error, _UNSUPPORTED) or len(str(error)) > _MOST_MESSAGE_CHARACTERS:
        error = as_refusal(error)
    response: Response = await exception_handler(request, error)
    return response


def _cut(message: str) -> str:
    if len(message) <= _MOST_MESSAGE_CHARACTERS:
        return message
    return message[:_MOST_MESSAGE_CHARACTERS] + "..."
