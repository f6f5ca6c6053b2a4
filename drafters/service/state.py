"""The drafter's requests, and the KV blocks and slots that they hold.

A request's tokens fall into three parts:

    [ computed: in the KV cache ][ backlog: for a forward pass to compute ][ the last: drafting starts here ]

An update from the target adds to the backlog (`DraftState.apply`), and a forward pass moves tokens from
there to the computed part (`DraftState.advance`).
"""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from foredraft.drafters.service.blocks import BlockPool, digest_of
from foredraft.drafters.wire.protocol import LOST, REFUSED, TOO_LONG, DropReason, Update

Key = tuple[object, int]  # a target's connection, and that target's number for the request

# A request may be evicted after so long without an update. One that is being decoded gets them far sooner.
IDLE_SECONDS = 5


@dataclass(frozen=True)
class DrafterCapacity:
    """The limits of a draft model, which are fixed when it is loaded."""

    slots: int  # requests at one time
    blocks: int
    block_size: int  # tokens
    context: int  # the tokens of one request, with its drafts
    vocab: int
    length: int  # the longest proposal
    pass_tokens: int  # rows of one forward pass
    feature_width: int = 0  # of the row that it takes from the target for each token, if it takes any

    def blocks_for(self, tokens: int) -> int:
        """How many blocks hold this many tokens."""
        return (tokens + self.block_size - 1) // self.block_size


class FeatureRows(NamedTuple):
    """The features of consecutive tokens: `length` rows of `tensor`, from `first` on."""

    tensor: Tensor  # [rows of one ask, feature_width]
    first: int
    length: int


@dataclass(eq=False, slots=True)
class DraftRequest:
    """One request of one target, as the drafter holds it.

    The KV cache is valid for `tokens[:computed]`. Rejected drafts beyond that are written over.

    A target keeps no features, so those of its prefix-cache hits, and of steps in which it could not reach
    the drafter, never come. Such tokens are cut out of the sequence, and the drafter works from the rest.
    """

    key: Key
    slot: int  # its row in the model's block table
    tokens: list[int] = field(default_factory=list)
    computed: int = 0
    backlog: int = 0  # the tokens after the computed ones, but for the last
    blocks: list[int] = field(default_factory=list)
    blocks_mapped: int = 0  # how many of them the model's block table already has
    features: list[FeatureRows] = field(default_factory=list)  # of the backlog
    cut_out: int = 0  # tokens, by which the target's positions are ahead of ours
    frozen: int = 0  # no rollback may reach before this: the end of the sealed blocks, or the last cut
    digest: int = 0  # of its scope and of `tokens[:frozen]`, until tokens are cut out
    updated_at: float = 0
    awaited: bool = False  # a target is waiting for its drafts

    @property
    def target(self) -> object:
        """The connection that the request came on."""
        target, _number = self.key
        return target


class Fork(NamedTuple):
    """A request's possible future. It shares its parent's full blocks before its last computed token."""

    request: DraftRequest
    own_blocks: list[int]
    # The parent's block that holds that token, and the fork's own, to which the model must copy it.
    block_copy: tuple[int, int]


class DraftState:
    """The requests of all of a drafter's targets, in a fixed amount of memory.

    When memory is full, idle requests are evicted and the rest keep what they have. Evicting a busy request
    would only make its target send it again, at the cost of another prefill.
    """

    def __init__(self, capacity: DrafterCapacity) -> None:
        self.capacity = capacity
        self.requests: OrderedDict[Key, DraftRequest] = OrderedDict()  # the least recently updated first
        self.behind: dict[DraftRequest, None] = {}  # those with a backlog, as a set in order of arrival
        self.evictions = 0
        self.cached_tokens = 0  # found in the prefix cache
        self.skipped_tokens = 0  # cut out for lack of their features
        self._free_slots = list(range(capacity.slots))
        self._pool = BlockPool(capacity.blocks)

    @property
    def used_blocks(self) -> int:
        return self.capacity.blocks - self._pool.free

    def apply(
        self, key: Key, update: Update, now: float, rows: FeatureRows | None = None
    ) -> DraftRequest | DropReason:
        """Apply an update and its features. Returns the request, or why it has been dropped."""
        if update.start == 0:
            request = self._start_request(key, update.scope, now)
            if request is None:
                return REFUSED
        else:
            request = self.requests.get(key)
            if request is None or not request.frozen <= update.start - request.cut_out < len(request.tokens):
                self.release(key)
                return LOST
        request.updated_at = now
        self.requests.move_to_end(key)
        self._extend(request, update, rows)

        with_drafts = len(request.tokens) + self.capacity.length
        if with_drafts > self.capacity.context:
            self.release(key)
            return TOO_LONG
        missing_blocks = self.capacity.blocks_for(with_drafts) - len(request.blocks)
        if missing_blocks > 0:
            if not self._make_room(now, blocks=missing_blocks):
                self.release(key)
                return REFUSED
            request.blocks += self._take_blocks(missing_blocks)
        self.behind[request] = None
        return request

    def advance(self, request: DraftRequest, count: int) -> None:
        """Note that the model has computed `count` tokens of the request's backlog."""
        request.computed += count
        request.backlog -= count
        if request.backlog:
            request.features = _slice_rows(request.features, count, count + request.backlog)
        else:
            request.features = []
            del self.behind[request]
        # After a cut, the blocks no longer hold what a request with the same prompt would compute.
        while not request.cut_out and request.frozen + self.capacity.block_size <= request.computed:
            self._seal_next_block(request)

    def release(self, key: Key) -> None:
        """Free a request, if it is held."""
        request = self.requests.pop(key, None)
        if request is not None:
            self.behind.pop(request, None)
            self._free_slots.append(request.slot)
            self._pool.give_back(reversed(request.blocks))

    def release_target(self, target: object) -> None:
        """Free every request of one target."""
        for request in list(self.requests.values()):
            if request.target is target:
                self.release(request.key)

    def clear(self) -> None:
        """Free every request, and forget the cached prefixes."""
        for key in list(self.requests):
            self.release(key)
        self._pool = BlockPool(self.capacity.blocks)

    def fork(self, parent: DraftRequest, added: list[int]) -> Fork | None:
        """A copy of `parent` with more tokens, or None if there is no room. It evicts no request.

        The parent's blocks must hold all of the added tokens but the last.
        """
        tokens = parent.tokens + added
        backlog = 1  # a pass cannot start from less
        computed = len(tokens) - 1 - backlog
        with_drafts = len(tokens) + self.capacity.length
        shared = computed // self.capacity.block_size
        missing_blocks = self.capacity.blocks_for(with_drafts) - shared
        if with_drafts > self.capacity.context or missing_blocks > self._pool.free or not self._free_slots:
            return None

        own_blocks = self._take_blocks(missing_blocks)
        request = DraftRequest(
            key=parent.key,
            slot=self._free_slots.pop(),
            tokens=tokens,
            computed=computed,
            backlog=backlog,
            blocks=parent.blocks[:shared] + own_blocks,
        )
        return Fork(request, own_blocks, block_copy=(parent.blocks[shared], own_blocks[0]))

    def release_fork(self, fork: Fork) -> None:
        self._free_slots.append(fork.request.slot)
        self._pool.give_back(fork.own_blocks)

    def _start_request(self, key: Key, scope: int, now: float) -> DraftRequest | None:
        """An empty request in place of any that had this key, or None if no slot can be had."""
        self.release(key)
        if not self._make_room(now, slots=1):
            return None
        request = DraftRequest(key, slot=self._free_slots.pop(), digest=scope)
        self.requests[key] = request
        return request

    def _extend(self, request: DraftRequest, update: Update, rows: FeatureRows | None) -> None:
        """Write the update over the request's tokens, which rolls back whatever was computed from there."""
        start = update.start - request.cut_out
        request.tokens[start:] = update.tokens
        if start < request.computed:
            request.computed = start
        # The rows belong to the last tokens that the target computed.
        features_start = start if rows is None else len(request.tokens) - 1 - rows.length
        if update.start == 0:
            self._share_prefix(request, features_start)
            start = request.computed
        if rows is not None:
            _add_features(request, rows, start, features_start)
            if features_start > start:
                self._cut_out(request, start, features_start)
        request.backlog = len(request.tokens) - 1 - request.computed

    def _cut_out(self, request: DraftRequest, start: int, end: int) -> None:
        del request.tokens[start:end]
        request.cut_out += end - start
        request.frozen = start
        self.skipped_tokens += end - start

    def _share_prefix(self, request: DraftRequest, features_start: int) -> None:
        """Start a new request from cached blocks, leaving at least one token to compute."""
        tokens = request.tokens
        block_size = self.capacity.block_size
        for end in range(block_size, len(tokens) - 1, block_size):
            start = end - block_size
            digest = digest_of(request.digest, tokens[start:end])
            # A block that cannot be computed again, for lack of its features, is worth having even if its
            # last row was paired with another token.
            next_token = tokens[end] if start >= features_start else None
            block = self._pool.share(digest, next_token)
            if block is None:
                break
            request.blocks.append(block)
            request.digest = digest
            request.frozen = end
            request.computed = end
        self.cached_tokens += request.computed

    def _seal_next_block(self, request: DraftRequest) -> None:
        start = request.frozen
        end = start + self.capacity.block_size
        block = request.blocks[start // self.capacity.block_size]
        request.digest = digest_of(request.digest, request.tokens[start:end])
        request.frozen = end
        self._pool.seal(block, request.digest, next_token=request.tokens[end])

    def _take_blocks(self, count: int) -> list[int]:
        return [self._pool.take() for _ in range(count)]

    def _make_room(self, now: float, blocks: int = 0, slots: int = 0) -> bool:
        """Evict idle requests until so many blocks and slots are free. Returns whether they are."""
        if blocks > self.capacity.blocks:
            return False
        while blocks > self._pool.free or slots > len(self._free_slots):
            oldest = next(iter(self.requests.values()), None)
            if oldest is None or oldest.awaited or now - oldest.updated_at <= IDLE_SECONDS:
                return False
            self.release(oldest.key)
            self.evictions += 1
        return True


def _add_features(request: DraftRequest, rows: FeatureRows, start: int, features_start: int) -> None:
    """Put `rows`, which begin at position `features_start`, over the backlog's features from `start` on."""
    features = _slice_rows(request.features, 0, start - request.computed) if request.features else []
    cached = max(start - features_start, 0)  # rows whose tokens were found in the prefix cache
    features.append(FeatureRows(rows.tensor, rows.first + cached, rows.length - cached))
    request.features = features


def _slice_rows(runs: list[FeatureRows], start: int, end: int) -> list[FeatureRows]:
    """Rows `start` to `end` of these runs, counted across them."""
    kept: list[FeatureRows] = []
    rows_before = 0
    for run in runs:
        start_in_run = max(start - rows_before, 0)
        end_in_run = min(end - rows_before, run.length)
        if end_in_run > start_in_run:
            kept.append(FeatureRows(run.tensor, run.first + start_in_run, end_in_run - start_in_run))
        rows_before += run.length
    return kept
