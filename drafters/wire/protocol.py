"""The messages between a target and a drafter. docs/protocol.md describes the exchange.

A frame is a fixed header, a MessagePack body that holds one message, and a payload of packed hidden states,
which are called features here. Each message is encoded as an array, so the order of its fields is part of
the protocol. A new field goes last, with a default, and an older peer then ignores it. Raise `VERSION` for
any other change, since peers of different versions refuse each other.
"""

import struct
from typing import Annotated, Final, Literal

import msgspec

VERSION = 1
MAGIC = b"FD"
HEADER = struct.Struct("<2sHII")  # magic, version, body bytes, payload bytes
MAX_BODY_BYTES = 16 << 20
MAX_PAYLOAD_BYTES = 1 << 30
MAX_FRAME_BYTES = MAX_BODY_BYTES + MAX_PAYLOAD_BYTES  # without the header
NO_PAYLOAD = memoryview(b"")
NONCE_BYTES = 32
COUNT_LIMIT = 2**31

Count = Annotated[int, msgspec.Meta(ge=0, lt=COUNT_LIMIT)]
Nanoseconds = Annotated[int, msgspec.Meta(ge=0)]
Probability = Annotated[float, msgspec.Meta(ge=0, le=1)]
Price = Annotated[float, msgspec.Meta(ge=0)]
FeatureDtype = Literal["float32", "float16", "bfloat16"]

# Why the drafter has dropped a request, which it answers in place of drafts.
DropReason = Literal[1, 2, 3]
LOST: Final = 1  # it does not hold what comes before `start`: send the request from its beginning
REFUSED: Final = 2  # it has no room just now, or has another version than the ask
TOO_LONG: Final = 3  # the request has outgrown its context


class ProtocolError(ConnectionError):
    """The peer broke the protocol, so the connection is of no further use."""


class Update(msgspec.Struct, array_like=True, gc=False):
    """What is new in one request. The drafter drops whatever it holds from position `start` on."""

    request: Count  # the target's number for it
    start: Count
    # The tokens that the target has computed from `start` on, then the one that it will compute next.
    tokens: Annotated[list[Count], msgspec.Meta(min_length=2)]
    wants_drafts: bool  # not in the middle of a prefill
    feature_rows: Count = 0  # how many of the last computed tokens have a row in the payload
    scope: int = 0  # requests share cached blocks only within one: a digest of cache salt, adapter and media


class Features(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """The layout of the payload, whose rows follow the order of the updates.

    A row belongs to one token. It holds `sources` hidden states, each of `width` values.
    """

    sources: Annotated[int, msgspec.Meta(ge=1, le=64)]
    width: Annotated[int, msgspec.Meta(ge=4, le=1 << 20, multiple_of=4)]
    dtype: FeatureDtype
    eight_bit: bool


class Ask(msgspec.Struct, array_like=True, tag=0, gc=False):
    """A target's message for one engine step. Without updates it only frees requests, and gets no answer."""

    serial: Count  # which the answer repeats
    length: Count  # the proposal length
    updates: list[Update]
    finished: list[Count]  # the requests that have ended since the last ask
    features: Features | None = None
    # In tokens a request: one more pass of the drafter, and one more draft to verify. A drafter on a CPU
    # stops short of `length` once its drafts are not worth these.
    prices: tuple[Price, Price] | None = None
    # With learning: the key of the version that the features are meant for. The first drafter's is 0.
    version: int = 0


class Answer(msgspec.Struct, array_like=True, tag=1, gc=False):
    """A drafter's reply to an ask."""

    serial: Count
    proposals: list[list[Count] | DropReason]  # for each update: its drafts, or why it was dropped
    queue_ns: Nanoseconds  # from the ask's arrival to the start of its forward pass
    compute_ns: Nanoseconds  # from then until the answer
    # For each update: how sure the drafter is of each draft, or an empty list.
    confidences: list[list[Probability]] | None = None
    hits: dict[Count, bool] = {}  # with overlap: whether an update's drafts were ready, by its index


class Hello(msgspec.Struct, array_like=True, tag=2):
    """The first message of the handshake, in which each end says who it is."""

    nonce: Annotated[bytes, msgspec.Meta(min_length=NONCE_BYTES, max_length=NONCE_BYTES)]
    replica: str
    node: str


class Proof(msgspec.Struct, array_like=True, tag=3):
    """The second message of the handshake: both `Hello`s, signed with the application's secret."""

    digest: bytes


Message = Ask | Answer | Hello | Proof

_encoder = msgspec.msgpack.Encoder()
_decoder = msgspec.msgpack.Decoder(Message)


def encode(message: Message, payload_bytes: int = 0) -> bytes:
    """The header and the body of a frame. The caller sends the payload after them."""
    body = _encoder.encode(message)
    _check_sizes(len(body), payload_bytes, MAX_FRAME_BYTES)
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
    """The message in a frame's body, with each field checked against its type and its bounds."""
    try:
        message: Message = _decoder.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ProtocolError(f"a malformed message: {error}") from None
    return message


def _check_sizes(body_bytes: int, payload_bytes: int, limit: int) -> None:
    body_fits = 0 < body_bytes <= MAX_BODY_BYTES
    payload_fits = payload_bytes <= MAX_PAYLOAD_BYTES
    if not body_fits or not payload_fits or body_bytes + payload_bytes > limit:
        raise ProtocolError(f"a message of {body_bytes} + {payload_bytes} bytes is outside the size limits")
