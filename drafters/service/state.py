"""The drafter's requests, and the KV blocks and slots that they hold."""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from foredraft.drafters.service.blocks import BlockPool, digest_of
from foredraft.drafters.wire.protocol import LOST, REFUSED, TOO_LONG, Update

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
    feature_width: int = 0  # of the row that it takes from the target for each token, if it takes any


class Rows(NamedTuple):
    """Features of consecutive tokens: `count` rows of `tensor`, from `first` on."""

    tensor: Any
    first: int
    count: int  # type: ignore[assignment]


@dataclass(eq=False, slots=True)
class DraftRequest:
    """The KV cache is valid for `tokens[:computed]`. Rejected drafts beyond it are written over.

    A target keeps no features, so those of its prefix-cache hits, and of steps in which it could not reach
    the drafter, never come. Such tokens are cut out of the sequence, and the drafter works from the rest.
    """

    key: Key
    slot: int
    tokens: list[int] = field(default_factory=list)
    computed: int = 0
    backlog: int = 0  # the tokens after those, but for the last, from which drafting starts
    blocks: list[int] = field(default_factory=list)
    blocks_mapped: int = 0  # how many the model's block table already has
    features: list[Rows] = field(default_factory=list)  # of the backlog
    skipped: int = 0  # tokens that were cut out
    fixed: int = 0  # no rollback may reach before this
    digest: int = 0  # of its scope and of its blocks up to `fixed`, until tokens are cut out
    heard_at: float = 0
    awaited: bool = False  # a target is waiting for its drafts


class Fork(NamedTuple):
    """A request's possible future. It shares the full blocks before its last computed token."""

    request: DraftRequest
    own: list[int]  # blocks
    copy: tuple[int, int]  # the parent's block that holds that token, and its own, which must be made alike


def _between(runs: list[Rows], start: int, end: int) -> list[Rows]:
    """Rows `start` to `end` of these runs, counted across them."""
    kept = []
    for tensor, first, count in runs:
        if (size := min(end, count) - max(start, 0)) > 0:
            kept.append(Rows(tensor, first + max(start, 0), size))
        start, end = start - count, end - count
    return kept


class DraftState:
    """Memory is fixed. When it is full, idle requests are evicted and the rest keep what they have.

    Evicting a busy request would only make its target send it again, at the cost of another prefill.
    """

    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.evictions = self.cached_tokens = self.skipped_tokens = 0
        self.requests: OrderedDict[Key, DraftRequest] = OrderedDict()  # least recently heard of first
        self.behind: dict[DraftRequest, None] = {}  # those with a backlog, in order of arrival
        self._free_slots = list(range(capacity.slots))
        self._pool = BlockPool(capacity.blocks)

    @property
    def used_blocks(self) -> int:
        return self.capacity.blocks - self._pool.free

    def apply(self, key: Key, update: Update, now: float, rows: Rows | None = None) -> DraftRequest | int:
        """The updated request, or why it has been dropped."""
        request = self.requests.get(key)
        if not update.start:
            self.release(key)
            if not self._make_room(0, True, now):
                return REFUSED
            request = self.requests[key] = DraftRequest(key, self._free_slots.pop(), digest=update.scope)
        elif request is None or not request.fixed <= update.start - request.skipped < len(request.tokens):
            self.release(key)
            return LOST
        request.heard_at = now
        self.requests.move_to_end(key)
        self._extend(request, update, rows)
        reach = len(request.tokens) + self.capacity.length
        needed = -(-reach // self.capacity.block_size) - len(request.blocks)
        if reach > self.capacity.context or (needed > 0 and not self._make_room(needed, False, now)):
            self.release(key)
            return TOO_LONG if reach > self.capacity.context else REFUSED
        if needed > 0:
            request.blocks += [self._pool.take() for _ in range(needed)]
        self.behind[request] = None
        return request

    def advance(self, request: DraftRequest, count: int) -> None:
        request.computed += count
        request.backlog -= count
        if request.backlog:
            request.features = _between(request.features, count, count + request.backlog)
        else:
            request.features = []
            del self.behind[request]
        size = self.capacity.block_size
        while (end := request.fixed + size) <= request.computed and not request.skipped:
            request.digest = digest_of(request.digest, request.tokens[request.fixed : end])
            self._pool.seal(request.blocks[request.fixed // size], request.digest, request.tokens[end])
            request.fixed = end

    def fork(self, parent: DraftRequest, tokens: list[int]) -> Fork | None:
        """With `tokens` added, of which the parent has computed all but the last. It evicts no request."""
        size, tokens = self.capacity.block_size, parent.tokens + tokens
        computed, reach = len(tokens) - 2, len(tokens) + self.capacity.length
        shared = computed // size
        needed = -(-reach // size) - shared
        if reach > self.capacity.context or needed > self._pool.free or not self._free_slots:
            return None
        own = [self._pool.take() for _ in range(needed)]
        request = DraftRequest(
            parent.key, self._free_slots.pop(), tokens, computed, 1, parent.blocks[:shared] + own
        )
        return Fork(request, own, (parent.blocks[shared], own[0]))

    def drop(self, fork: Fork) -> None:
        self._free_slots.append(fork.request.slot)
        self._pool.give_back(fork.own)

    def release(self, key: Key) -> None:
        if (request := self.requests.pop(key, None)) is not None:
            self.behind.pop(request, None)
            self._free_slots.append(request.slot)
            self._pool.give_back(reversed(request.blocks))

    def release_target(self, target: object) -> None:
        for key in [key for key in self.requests if key[0] is target]:
            self.release(key)

    def _extend(self, request: DraftRequest, update: Update, rows: Rows | None) -> None:
        start = update.start - request.skipped
        request.tokens[start:] = update.tokens
        end = len(request.tokens) - 1
        featured = end - rows.count if rows else start  # where the new features begin
        if start < request.computed:
            request.computed = start
        if not update.start:
            self._share_prefix(request, featured)
            start = request.computed
        if rows:
            unused = max(start - featured, 0)
            waiting = _between(request.features, 0, start - request.computed) if request.features else []
            request.features = [*waiting, Rows(rows.tensor, rows.first + unused, rows.count - unused)]
            if (gap := featured - start) > 0:
                del request.tokens[start:featured]
                request.skipped, request.fixed, end = request.skipped + gap, start, end - gap
                self.skipped_tokens += gap
        request.backlog = end - request.computed

    def _share_prefix(self, request: DraftRequest, featured: int) -> None:
        """Start from cached blocks, leaving at least one token to compute."""
        size, tokens = self.capacity.block_size, request.tokens
        while (end := request.fixed + size) < len(tokens) - 1:
            digest = digest_of(request.digest, tokens[request.fixed : end])
            # A block that cannot be computed again is worth having even if its last row had another follower.
            if not (block := self._pool.share(digest, tokens[end] if request.fixed >= featured else None)):
                break
            request.blocks.append(block)
            request.digest, request.fixed, request.computed = digest, end, end
        self.cached_tokens += request.computed

    def _make_room(self, blocks: int, slot: bool, now: float) -> bool:
        while blocks > self._pool.free or (slot and not self._free_slots):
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
