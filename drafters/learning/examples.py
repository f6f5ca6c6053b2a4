"""An example: one request's tokens, with the hidden states that its target computed for them.

Features reveal the text that they were computed from, so an example is as private as its request.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import numpy as np
from numpy.typing import NDArray

# In a request's `extra_args`: the most tokens to sample of it. A target samples no request without this.
SAMPLE_KEY = "foredraft_sample"
MOST_STEP_ROWS = 4096  # that a target samples in one step, since vLLM has set no memory aside for them

_ONE_HELD_OUT_IN = 10
_SIZE_BYTES = 8

# An example as it travels and is stored. Ray would copy `bytes` twice more than it copies an array.
Encoded = NDArray[np.uint8]


class ExampleHead(msgspec.Struct, array_like=True):
    """All of an example but its features, which follow it in the encoding. `Example` explains the fields."""

    request: str
    start: int
    reply_start: int
    is_held_out: bool
    tokens: list[int]

    def encode(self) -> bytes:
        """Return its size and its MessagePack, padded so that the features are aligned."""
        body = msgspec.msgpack.encode(self)
        return len(body).to_bytes(_SIZE_BYTES) + body + bytes(-len(body) % _SIZE_BYTES)


@dataclass(frozen=True, eq=False)
class Example:
    """A run of one request's tokens. It begins after any that came from the prefix cache."""

    request: str  # the engine's id
    start: int  # the position of the first token
    reply_start: int  # the position of the reply's first token
    is_held_out: bool  # whether it is kept for judging drafters, and never trained on
    tokens: NDArray[np.int64]  # [tokens]
    # The bits of bfloat16, which NumPy lacks. A row has the layers that the drafter reads, and then the last.
    features: NDArray[np.int16]  # [tokens, (layers + 1) * width]

    @property
    def prompt_rows(self) -> int:
        """How many of its first tokens are not the target's own."""
        return max(self.reply_start - self.start, 0)

    def is_finite(self) -> bool:
        """Return whether every feature is a number. An infinity or a NaN has all its exponent's bits set."""
        exponent = 0x7F80
        return not bool(((self.features & exponent) == exponent).any())

    def encode(self) -> Encoded:
        head = ExampleHead(self.request, self.start, self.reply_start, self.is_held_out, self.tokens.tolist())
        return np.frombuffer(head.encode() + self.features.tobytes(), np.uint8)

    @classmethod
    def decode(cls, data: Encoded) -> "Example":
        """Return the example, whose features stay where they are in `data`. Raises `ValueError`."""
        head_end = _SIZE_BYTES + int.from_bytes(data[:_SIZE_BYTES].data)
        head = msgspec.msgpack.decode(data[_SIZE_BYTES:head_end].data, type=ExampleHead)
        tokens = np.array(head.tokens, np.int64)
        features = data[head_end + -head_end % _SIZE_BYTES :].view(np.int16).reshape(len(tokens), -1)
        return cls(head.request, head.start, head.reply_start, head.is_held_out, tokens, features)


def is_held_out(prompt: Sequence[int]) -> bool:
    """Return whether a request with this prompt is held out.

    The prompt alone decides. So a prompt that comes again, on any target and after any restart, is never on
    both sides.
    """
    digest = hashlib.blake2b(np.array(prompt, "<i8").tobytes(), digest_size=8).digest()
    return int.from_bytes(digest) % _ONE_HELD_OUT_IN == 0
