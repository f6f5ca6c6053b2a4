"""What the client, the gateway and the targets pass to each other over Ray.

A request is a `Call`. Its reply is a stream: one `Head`, then the body in pieces. A target sends each piece
as a `Body`, and the gateway passes it on as plain bytes.

Clients of earlier releases pickle `Call` and unpickle `Head`, so those two keep their place and their fields.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import msgspec

from foredraft.deployments.json_size import holds_more_than
from foredraft.deployments.routes import ROUTES

if TYPE_CHECKING:
    from foredraft.cluster.policies.capacity import Speed

GATEWAY = "Gateway"  # the name of its Serve deployment

BYTES_PER_MEGABYTE = 1e6

_JSON_OBJECT = msgspec.json.Decoder(dict)
# A gateway decodes this much in well under a second.
_MOST_JSON_OBJECTS = 600_000
_MOST_JSON_ITEMS = 4_000_000
_TOO_MUCH_JSON = (
    f"The request body has too many JSON values; the limits are {_MOST_JSON_OBJECTS} strings, lists and "
    f"objects, and {_MOST_JSON_ITEMS} values in all. Send fewer messages, or fewer prompts at a time."
)


@dataclass(frozen=True, slots=True)
class Call:
    """One request to the OpenAI API, with what the gateway adds to it for the target."""

    path: str
    body: bytes = b""
    headers: dict[str, str] = field(default_factory=dict)
    resume: Sequence[int] = ()  # the tokens that a lost target had generated
    neighbours: int = 0  # no longer read; it keeps the places of the fields after it
    refused: int = 0  # requests that the gateway has turned away since its last call
    attempt: int = 0  # how many targets it has lost

    @property
    def http_method(self) -> str:
        """How vLLM's app is asked. The body of a GET can only name the model."""
        return ROUTES[self.path].http_method

    @property
    def generates(self) -> bool:
        """Whether it asks for tokens."""
        return ROUTES[self.path].generates

    def fields(self, most_bytes: float) -> dict[str, object]:
        """Return the request's JSON fields, unchecked.

        Raises `RefusalError` for a body that no target need see: one that is too large, or is no JSON object.
        """
        if len(self.body) > most_bytes:
            raise too_large(most_bytes)
        if self.http_method == "GET" and not self.body:
            return {}
        if holds_more_than(self.body, _MOST_JSON_OBJECTS, _MOST_JSON_ITEMS):
            raise RefusalError(400, _TOO_MUCH_JSON)
        try:
            return _JSON_OBJECT.decode(self.body)
        except (ValueError, RecursionError) as error:
            raise RefusalError(400, f"The request body is not a JSON object: {error}") from None


@dataclass(frozen=True, slots=True)
class Head:
    """The HTTP status and headers of a reply."""

    status: int
    headers: dict[str, str]

    @property
    def is_event_stream(self) -> bool:
        return self.headers.get("content-type", "").startswith("text/event-stream")


@dataclass(frozen=True, slots=True)
class Body:
    """A piece of a target's reply, with the tokens that another target would need to go on from it."""

    data: bytes
    tokens: Sequence[int] = ()  # generated since the last piece
    prompt_tokens: int = 0


class Prefilled:
    """A target's notice to the gateway that this request's prompt no longer delays others."""


Part = Head | Prefilled | Body


@dataclass(frozen=True, slots=True)
class TargetLoad:
    """What a Target replica tells the gateway's router."""

    id: str
    ongoing_requests: int  # from every gateway
    max_batch: int
    speed: "Speed | None"  # None until it has been measured
    stalled: bool = False  # its engine has work and takes no step, so it must be sent no more
    model_names: tuple[str, ...] = ()  # its model's and its adapters'
    max_model_len: int | None = None


class RefusalError(Exception):
    """An error with which the gateway answers at once, trying no other target."""

    def __init__(self, status: int, message: str, retry_seconds: int = 0, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param  # the request's field that is at fault
        self.headers: dict[str, str] = {}
        if retry_seconds:
            self.headers["retry-after"] = str(retry_seconds)


def count_prompts(given: object) -> int:
    """Return how many prompts a request's field holds. A list of token ids is one prompt."""
    if not given:
        return 0
    if isinstance(given, list) and not isinstance(given[0], int):
        return len(given)
    return 1


def too_large(most_bytes: float) -> RefusalError:
    """Return the refusal of a body that is over the size limit."""
    megabytes = most_bytes / BYTES_PER_MEGABYTE
    return RefusalError(413, f"The request body is over the limit of {megabytes:g} MB.")
