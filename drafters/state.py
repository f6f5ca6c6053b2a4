"""The drafter's requests, and the KV blocks and slots that they hold."""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any

from foredraft.drafters.protocol import LOST, REFUSED, TOO_LONG, Update

Key = tuple[object, int]  # a target's connection, and its number for the request
IDLE_SECONDS = 5  # a request that is being decoded is heard of far more often


@dataclass(frozen=True)
class Capacity:
    slots: int  # requests
    blocks: int
    block_size: int
    context: int
    vocab: int
    length: int  # the longest proposal
    pass_tokens: int  # rows of one forward pass


@dataclass(eq=False, slots=True)
class DraftRequest:
    """The KV cache is valid for `tokens[:computed]`. Rejected drafts beyond it are written over."""

    key: Key
    slot: int
    tokens: list[int] = field(default_factory=list)
    computed: int = 0
    backlog: int = 0  # the tokens after those, but for the last, from which drafting starts
    blocks: list[int] = field(default_factory=list)
    blocks_mapped: int = 0  # how many the model's block table already has
    # Of the last tokens that the target computed: a tensor [sources, rows, width], a first row and a count.
    features: tuple[Any, int, int] | None = None
    heard_at: float = 0
    awaited: bool = False  # a target is waiting for its drafts


class DraftState:
    """Memory is fixed. When it is full, idle requests are evicted and the rest keep what they have.

    Evicting a busy request would only make its target send it again, at the cost of another prefill.
    """

    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.evictions = 0
        self.requests: OrderedDict[Key, DraftRequest] = OrderedDict()  # least recently heard of first
        self.behind: dict[DraftRequest, None] = {}  # those with a backlog, in order of arrival
        self._free_slots = list(range(capacity.slots))
        self._free_blocks = list(range(capacity.blocks, 0, -1))  # block 0 is vLLM's null block

    @property
    def used_blocks(self) -> int:
        return self.capacity.blocks - len(self._free_blocks)

    def apply(self, key: Key, update: Update, now: float) -> DraftRequest | int:
        """The updated request, or why it has been dropped."""
        request, start = self.requests.get(key), update.start
        if start > (len(request.tokens) if request else 0):
            self.release(key)
            return LOST
        end = start + len(update.tokens)
        reach = end + self.capacity.length
        if reach > self.capacity.context:
            self.release(key)
            return TOO_LONG
        if request is None:
            if not self._make_room(0, True, now):
                return REFUSED
            request = self.requests[key] = DraftRequest(key, self._free_slots.pop())
        request.heard_at = now
        self.requests.move_to_end(key)
        if (needed := -(-reach // self.capacity.block_size) - len(request.blocks)) > 0:
            if not self._make_room(needed, False, now):
                self.release(key)
                return REFUSED
            request.blocks += [self._free_blocks.pop() for _ in range(needed)]
        request.tokens[start:] = update.tokens
        if start < request.computed:
            request.computed = start
        request.backlog = end - 1 - request.computed
        self.behind[request] = None
        return request

    def advance(self, request: DraftRequest, count: int) -> None:
        request.computed += count
        request.backlog -= count
        if not request.backlog:
            request.features = None
            del self.behind[request]

    def release(self, key: Key) -> None:
        if (request := self.requests.pop(key, None)) is not None:
            self.behind.pop(request, None)
            self._free_slots.append(request.slot)
            self._free_blocks += request.blocks

    def release_target(self, target: object) -> None:
        for key in [key for key in self.requests if key[0] is target]:
            self.release(key)

    def _make_room(self, blocks: int, slot: bool, now: float) -> bool:
        while blocks > len(self._free_blocks) or (slot and not self._free_slots):
            oldest = next(iter(self.requests.values()), None)
            if (
                oldest is None
                or oldest.awaited
                or now - oldest.heard_at <= IDLE_SECONDS
                or blocks > self.capacity.blocks
            ):
                return False
            self.release(oldest.key)
            self.evictions += 1
        return True
