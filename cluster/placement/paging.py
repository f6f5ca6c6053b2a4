"""How vLLM cuts a KV cache into blocks, and how many of them a request takes.

vLLM sorts the layers into groups that keep the same tokens, and all groups draw their blocks from one pool. A
block holds one page for each layer of a group. The rules are those of `vllm/v1/core/kv_cache_planning.py` and
of its cache managers, and `tests/unit/engine/test_planned_cache.py` compares the two.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

_NULL_BLOCKS = 1  # vLLM gives no request the first block
_NEARLY_EQUAL = 1.5  # kinds of layer whose counts differ by less than this factor get one group each


class Keeps(Enum):
    """What a layer keeps of a request."""

    EVERY_TOKEN = auto()
    WINDOW = auto()  # the latest tokens
    DRAFT_WINDOW = auto()  # the same in a block drafter, which does not keep a whole step of a prompt
    CHUNK = auto()  # the tokens since the last multiple of a length
    STATE = auto()  # a recurrent state, whose size does not depend on the tokens


@dataclass(frozen=True)
class CachedLayer:
    """One layer's use of the cache on one rank."""

    keeps: Keeps
    bytes: int  # of one token, or of one state
    index: int  # its place among its model's layers
    span: int = 0  # the tokens of its window or its chunk
    is_latent: bool = False  # vLLM cannot pad the pages of such a layer
    is_draft: bool = False
    stage: int = 0  # of the pipeline


@dataclass(frozen=True)
class Stepping:
    """The settings of an engine that decide how much a request holds beyond what its layers read."""

    step_tokens: int = 0  # the most in one step
    steps_in_flight: int = 1
    slots: int = 0  # of a proposal
    caches_prefixes: bool = False


@dataclass(frozen=True)
class LayerGroup:
    """Layers that share their blocks."""

    layers: tuple[CachedLayer, ...]
    block_tokens: int
    padded_page_bytes: int = 0  # 0 if each layer's page is as large as its tokens need

    def block_bytes(self, stage: int) -> int:
        """Return what one of its blocks takes on a rank of this pipeline stage."""
        layers = [layer for layer in self.layers if layer.stage == stage]
        return sum(self.padded_page_bytes or layer.bytes * self.block_tokens for layer in layers)

    def peak_blocks(self, tokens: int, stepping: Stepping) -> int:
        """Return the most blocks that a request holds, which is while its prompt fills every step."""
        layer = self.layers[0]
        in_flight = stepping.steps_in_flight * stepping.step_tokens
        match layer.keeps:
            case Keeps.EVERY_TOKEN:
                return self._blocks(tokens)
            case Keeps.CHUNK:
                return self._blocks(min(layer.span + in_flight, tokens))
            case Keeps.WINDOW:  # which may start inside a block
                return self._blocks(min(layer.span - 1 + in_flight, tokens)) + 1
            case Keeps.DRAFT_WINDOW:
                ahead = stepping.slots + 1
                window = self._blocks(min(layer.span - 1 + in_flight + ahead, tokens)) + 1
                tail = self._blocks(layer.span + stepping.slots * stepping.steps_in_flight + ahead) + 1
                return min(window, (stepping.steps_in_flight + 1) * tail)
            case Keeps.STATE:  # the prefix cache takes the state before this one, and one from inside a step
                return 1 + stepping.slots + (2 if stepping.caches_prefixes else 0)

    def decoding_blocks(self, tokens: int, stepping: Stepping) -> int:
        """Return the most blocks that a request holds once it is past its prompt."""
        if self.layers[0].keeps is Keeps.STATE:  # the next state is begun before the last one is given up
            return 1 + stepping.slots + (1 if stepping.caches_prefixes else 0)
        one_round = replace(stepping, step_tokens=stepping.slots + 1)
        return min(self.peak_blocks(tokens, one_round), self._blocks(tokens))

    def _blocks(self, tokens: int) -> int:
        return math.ceil(tokens / self.block_tokens)


@dataclass(frozen=True)
class PagedCache:
    """The KV caches of one replica. It has one for each of its data-parallel engines."""

    blocks: int  # of one engine
    groups: tuple[LayerGroup, ...]
    stepping: Stepping
    engines: int = 1

    def reported_tokens(self, context: int) -> int:
        """Return the size that vLLM logs for one engine: its blocks in requests of `context`, times that."""
        return int(self.blocks / self._peak_blocks(context) * context)

    def requests_that_fit(self, tokens: int) -> int:
        """Return how many requests of this length the replica holds at once, if they share no prefix.

        In each engine, one of them may be reading its prompt while the others decode.
        """
        spare_blocks = self.blocks - _NULL_BLOCKS - self._peak_blocks(tokens)
        if spare_blocks < 0:
            return 0
        decoding_blocks = sum(group.decoding_blocks(tokens, self.stepping) for group in self.groups)
        return self.engines * (1 + spare_blocks // decoding_blocks)

    def longest_request(self, limit: int) -> int:
        """Return the length of the longest request that fits, up to `limit`. It is 0 if none does."""
        return bisect_left(range(1, limit + 1), True, key=lambda tokens: not self.requests_that_fit(tokens))

    def _peak_blocks(self, tokens: int) -> int:
        return sum(group.peak_blocks(tokens, self.stepping) for group in self.groups)


def group_layers(layers: Sequence[CachedLayer], block_tokens: int, is_hybrid: bool) -> tuple[LayerGroup, ...]:
    """Sort layers into vLLM's groups. `is_hybrid` says whether its hybrid cache manager is on."""
    kinds = {(layer.keeps, layer.span) for layer in layers}
    has_states = any(layer.keeps is Keeps.STATE for layer in layers)
    if len(kinds) == 1 and not has_states:
        return (LayerGroup(tuple(layers), block_tokens),)

    page_bytes = max(_page_bytes(layer, block_tokens) for layer in layers)
    fills_pages = all(page_bytes % _page_bytes(each, block_tokens) == 0 for each in layers if each.is_latent)
    if not has_states and not (is_hybrid and fills_pages):
        return (keeping_every_token(layers, block_tokens),)

    # Every page gets the size of the largest: by holding more tokens if that comes out even, or by padding.
    alike: dict[tuple[Keeps, int, int], list[CachedLayer]] = defaultdict(list)
    for layer in layers:
        ratio, remainder = divmod(page_bytes, _page_bytes(layer, block_tokens))
        is_padded = remainder or layer.keeps is Keeps.STATE
        alike[layer.keeps, layer.span, block_tokens if is_padded else block_tokens * ratio].append(layer)

    size = _layers_in_a_group(list(alike.values()))
    groups = []
    for (_keeps, _span, tokens), members in alike.items():
        count = math.ceil(len(members) / size)
        groups += [LayerGroup(tuple(members[first::count]), tokens, page_bytes) for first in range(count)]
    return tuple(groups)


def keeping_every_token(layers: Sequence[CachedLayer], block_tokens: int) -> LayerGroup:
    """Return one group of all these layers of attention, in which none drops a token."""
    return LayerGroup(tuple(replace(layer, keeps=Keeps.EVERY_TOKEN) for layer in layers), block_tokens)


def _page_bytes(layer: CachedLayer, block_tokens: int) -> int:
    return layer.bytes if layer.keeps is Keeps.STATE else layer.bytes * block_tokens


def _layers_in_a_group(kinds: list[list[CachedLayer]]) -> int:
    """Return the size of a group. The rarest kind of layer sets it, unless that is a drafter's window."""
    counts = [len(layers) for layers in kinds if not all(map(_is_drafters_window, layers))]
    if max(counts) < min(counts) * _NEARLY_EQUAL:
        return max(counts)
    return min(counts)


def _is_drafters_window(layer: CachedLayer) -> bool:
    return layer.is_draft and layer.keeps in (Keeps.WINDOW, Keeps.DRAFT_WINDOW)
