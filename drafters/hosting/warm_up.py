"""Made-up passes, which compile a drafter's kernels before any target waits for them."""

import math
from dataclasses import dataclass

import torch

from foredraft.drafters.hosting.layout import GraphLimits
from foredraft.drafters.service.model import PassWork
from foredraft.drafters.service.state import DrafterCapacity, DraftRequest, FeatureRows
from foredraft.drafters.wire.features import dtype_name, from_payload
from foredraft.drafters.wire.protocol import Features
from foredraft.kernels.gpu.transfer import packed_row_bytes

_SPARE_POSITIONS = 2  # that a request needs beyond its computed tokens and a proposal


@dataclass(frozen=True)
class PassShape:
    """The size of a made-up pass."""

    requests: int
    tokens_each: int

    def fits(self, capacity: DrafterCapacity) -> bool:
        """Whether a drafter of this `capacity` can run it."""
        return (
            self.tokens_each + capacity.length + _SPARE_POSITIONS <= capacity.context
            and self.requests <= capacity.slots
            and self.requests * (self.tokens_each + 1) <= capacity.pass_tokens
        )


ONE_TOKEN = PassShape(requests=1, tokens_each=1)


@dataclass(frozen=True)
class FeatureFormat:
    """How a target sends the features of each token."""

    sources: int  # hidden states
    width: int  # of each
    dtype: torch.dtype
    eight_bit: bool


def warm_up_shapes(capacity: DrafterCapacity, limits: GraphLimits, device: torch.device) -> list[PassShape]:
    """Passes that, between them, use every variant of a kernel that a real pass can."""
    shapes = [ONE_TOKEN]
    if device.type != "cpu":
        # Triton compiles anew for a count of one, and for multiples of 16.
        shapes += [PassShape(1, tokens) for tokens in (14, 30, 62, 126, 254, 510)]
        shapes += [PassShape(requests, 2) for requests in (2, 16)]
        # It also does for each power of two of the longest request, which only padding would hide.
        too_many_to_pad = min(limits.most_requests, limits.most_rows // limits.decode_rows) + 1
        shapes += [PassShape(too_many_to_pad, tokens) for tokens in (1, 4)]
    return [shape for shape in shapes if shape.fits(capacity)]


def made_up_work(
    shape: PassShape, capacity: DrafterCapacity, features: FeatureFormat | None, device: torch.device
) -> PassWork:
    """A pass of this `shape`. Its requests live in block 0, which holds nothing of any real request."""
    tokens = shape.tokens_each
    block_count = math.ceil((tokens + capacity.length + _SPARE_POSITIONS) / capacity.block_size)
    work = []
    for slot in range(shape.requests):
        request = DraftRequest(
            key=(None, slot), slot=slot, tokens=[0] * (tokens + 1), backlog=tokens, blocks=[0] * block_count
        )
        if features is not None:
            request.features = [_made_up_features(features, tokens, device)]
        work.append((request, tokens))
    return work


def _made_up_features(features: FeatureFormat, tokens: int, device: torch.device) -> FeatureRows:
    """Zeros that are unpacked from a payload, as a target's features would be."""
    layout = Features(features.sources, features.width, dtype_name(features.dtype), features.eight_bit)
    row_bytes = packed_row_bytes(features.sources, features.width, features.dtype, features.eight_bit)
    unpacked = from_payload(layout, memoryview(bytearray(tokens * row_bytes)), tokens, device)
    assert unpacked is not None
    return FeatureRows(unpacked, 0, tokens)
