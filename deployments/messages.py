"""What the client, the gateway and the targets pass to each other over Ray.

A reply is a stream: one `Head`, then the body as bytes.
"""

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

    def fields(self) -> dict[str, Any]:
        """Empty if the body is no JSON object."""
        try:
            return msgspec.json.decode(self.body, type=dict[str, Any])
        except (ValueError, RecursionError):
            return {}


class Prefilled:
    """From a target to the gateway only: the request's prompt no longer delays others."""


@dataclass(frozen=True, slots=True)
class Head:
    status: int
    headers: dict[str, str]

    @property
    def is_event_stream(self) -> bool:
        return self.headers.get("content-type", "").startswith("text/event-stream")


Part = Head | Prefilled | bytes


def error_body(status: int, message: str) -> dict[str, object]:
    """OpenAI's error shape, as vLLM fills it in."""
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": status}}
