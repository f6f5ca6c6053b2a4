"""The messages between a target and a drafter. docs/protocol.md describes the exchange.

A frame is a fixed header, a MessagePack body, and a payload of packed hidden states.
"""

import struct
from typing import Annotated, Literal

import msgspec

VERSION = 1
HEADER = struct.Struct("<2sHII")  # magic, version, body bytes, payload bytes
MAGIC = b"FD"
MAX_BODY_BYTES = 16 << 20
MAX_PAYLOAD_BYTES = 1 << 30

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
Nanoseconds = Annotated[int, msgspec.Meta(ge=0)]


class ProtocolError(ConnectionError):
    """The peer broke the protocol, so the connection is of no further use."""


class Update(msgspec.Struct, array_like=True, gc=False):
    """What is new in one request. The drafter drops whatever it holds from `start` on."""

    request: Count
    start: Count
    # The tokens that the target has computed from `start` on, then the one that it will compute next.
    tokens: Annotated[list[Count], msgspec.Meta(min_length=2)]
    wants_drafts: bool
    feature_rows: Count = 0  # how many of the last computed tokens have a row in the payload
    scope: int = 0  # requests share cached blocks only within one: a digest of cache salt, adapter and media


class Features(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """The layout of the payload, whose rows follow the order of the updates."""

    sources: Annotated[int, msgspec.Meta(ge=1, le=64)]
    width: Annotated[int, msgspec.Meta(ge=4, le=1 << 20, multiple_of=4)]
    dtype: Literal["float32", "float16", "bfloat16"]
    eight_bit: bool


class Ask(msgspec.Struct, array_like=True, tag=0, gc=False):
    """One engine step. Without updates it only releases requests, and gets no answer."""

    serial: Count
    length: Count
    updates: list[Update]
    finished: list[Count]
    features: Features | None = None


LOST = 1  # the drafter does not hold what comes before `start`: send the request from its beginning
REFUSED = 2  # it has no room just now
TOO_LONG = 3  # the request has outgrown its context


class Answer(msgspec.Struct, array_like=True, tag=1, gc=False):
    serial: Count
    proposals: list[list[Count] | Literal[1, 2, 3]]  # for each update: its drafts, or why it was dropped
    queue_ns: Nanoseconds
    compute_ns: Nanoseconds
    # From a confidence head: for each update, each draft's chance of acceptance if those before it are
    # accepted.
    confidences: list[list[Annotated[float, msgspec.Meta(ge=0, le=1)]]] | None = None
    hits: dict[Count, bool] = {}  # with overlap: whether an update's drafts were ready, by its index


class Hello(msgspec.Struct, array_like=True, tag=2):
    """Both ends send one, then a `Proof`."""

    nonce: Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]
    replica: str
    node: str


class Proof(msgspec.Struct, array_like=True, tag=3):
    digest: bytes


Message = Ask | Answer | Hello | Proof

_encoder = msgspec.msgpack.Encoder()
_decoder = msgspec.msgpack.Decoder(Message)


def encode(message: Message, payload_bytes: int = 0) -> bytes:
    """The header and the body."""
    body = _encoder.encode(message)
    _check_sizes(len(body), payload_bytes, MAX_BODY_BYTES + MAX_PAYLOAD_BYTES)
    return HEADER.pack(MAGIC, VERSION, len(body), payload_bytes) + body


def decode_header(header: bytes | memoryview, limit: int) -> tuple[int, int]:
    """The sizes of the body and the payload, which together may not exceed `limit`."""
    magic, version, body_bytes, payload_bytes = HEADER.unpack(header)
    if magic != MAGIC:
        raise ProtocolError("the peer does not speak Foredraft's drafter protocol")
    if version != VERSION:
        raise ProtocolError(f"the peer speaks protocol version {version}, and this release speaks {VERSION}")
    _check_sizes(body_bytes, payload_bytes, limit)
    return body_bytes, payload_bytes


def decode(body: bytes | memoryview) -> Message:
    try:
        message: Message = _decoder.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ProtocolError(f"a malformed message: {error}") from None
    return message


def _check_sizes(body_bytes: int, payload_bytes: int, limit: int) -> None:
    if (
        not 0 < body_bytes <= MAX_BODY_BYTES
        or payload_bytes > MAX_PAYLOAD_BYTES
        or body_bytes + payload_bytes > limit
    ):
        raise ProtocolError(f"a message of {body_bytes} + {payload_bytes} bytes is outside the size limits")
