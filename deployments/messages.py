"""What the client, the gateway and the targets pass to each other over Ray.

A reply is a stream: one `Head`, then the body, which the gateway passes on as bytes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

GATEWAY = "Gateway"
CHAT, COMPLETIONS, MODELS = "/v1/chat/completions", "/v1/completions", "/v1/models"


@dataclass(frozen=True, slots=True)
class Call:
    path: str
    body: bytes = b""
    headers: dict[str, str] = field(default_factory=dict)
    resume: Sequence[int] = ()  # the tokens that a lost target had generated
    neighbours: int = 0  # other requests in the same gateway
    refused: int = 0  # requests that the gateway has turned away since its last call

    def fields(self, most_bytes: float) -> dict[str, Any]:
        """Raises for a body that no target need see."""
        if len(self.body) > most_bytes:
            raise too_large(most_bytes)
        try:
            return {} if self.path == MODELS else msgspec.json.decode(self.body, type=dict[str, Any])
        except (ValueError, RecursionError) as error:
            raise RefusalError(400, f"The request body is not a JSON object: {error}") from None


@dataclass(frozen=True, slots=True)
class Body:
    """Part of a target's reply, with the tokens that another target would need to go on from it."""

    data: bytes
    tokens: Sequence[int] = ()
    prompt_tokens: int = 0


class Prefilled:
    """From a target to the gateway only: the request's prompt no longer delays others."""


@dataclass(frozen=True, slots=True)
class Head:
    status: int
    headers: dict[str, str]

    @property
    def is_event_stream(self) -> bool:
        return self.headers.get("content-type", "").startswith("text/event-stream")


Part = Head | Prefilled | Body


class RefusalError(Exception):
    """Answer with this error, and try no other target."""

    def __init__(self, status: int, message: str, retry_seconds: int = 0) -> None:
        super().__init__(message)
        self.status, self.headers = status, {"retry-after": str(retry_seconds)} if retry_seconds else {}


def count_prompts(given: Any) -> int:
    """In a request's field, where a list of token ids is one."""
    return len(given) if isinstance(given, list) and given and not isinstance(given[0], int) else bool(given)


def too_large(most_bytes: float) -> RefusalError:
    return RefusalError(413, f"The request body is over the limit of {most_bytes / 1e6:g} MB.")


def error_body(status: int, message: str) -> dict[str, object]:
    """OpenAI's error shape, as vLLM fills it in."""
    kind = (
        "rate_limit_error" if status == 429 else "invalid_request_error" if status < 500 else "server_error"
    )
    return {"error": {"message": message, "type": kind, "param": None, "code": status}}
