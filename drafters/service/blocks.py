"""The drafter's KV blocks, which are also its prefix cache.

A block that its request has filled is sealed: it is never written again, so any request that begins with
the same tokens can share it. A sealed block outlives its users until its room is needed.
"""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(slots=True)
class _SealedBlock:
    digest: int
    next_token: int  # the token after the block, which some drafters pair with its last row
    users: int = 1


def digest_of(before: int, tokens: Sequence[int]) -> int:
    """The digest of a block's tokens and of all that precedes them. A collision could only spoil a draft."""
    return hash((before, *tokens))


class BlockPool:
    """The allocator of KV blocks, which it knows by their numbers in vLLM's cache."""

    def __init__(self, count: int) -> None:
        self._unused = list(range(count, 0, -1))  # block 0 is vLLM's null block
        self._sealed: dict[int, _SealedBlock] = {}
        self._by_digest: dict[int, int] = {}
        self._evictable: OrderedDict[int, None] = OrderedDict()  # sealed and without users, the oldest first

    @property
    def free(self) -> int:
        """How many blocks can be taken."""
        return len(self._unused) + len(self._evictable)

    def take(self) -> int:
        """A block to write to. It evicts a cached one only if none is unused."""
        if self._unused:
            return self._unused.pop()
        block, _ = self._evictable.popitem(last=False)
        evicted = self._sealed.pop(block)
        del self._by_digest[evicted.digest]
        return block

    def seal(self, block: int, digest: int, next_token: int) -> None:
        """Offer a full block to later requests. Its owner must not write to it again."""
        if digest not in self._by_digest:
            self._by_digest[digest] = block
            self._sealed[block] = _SealedBlock(digest, next_token)

    def share(self, digest: int, next_token: int | None) -> int | None:
        """Start to use the sealed block with this digest, if there is one. None matches any next token."""
        block = self._by_digest.get(digest)
        if block is None:
            return None
        sealed = self._sealed[block]
        if next_token is not None and next_token != sealed.next_token:
            return None
        sealed.users += 1
        self._evictable.pop(block, None)
        return block

    def give_back(self, blocks: Iterable[int]) -> None:
        """Stop using these blocks, which will be evicted in this order.

        Give a request's last block first, since a prefix is of use without its continuation.
        """
        for block in blocks:
            sealed = self._sealed.get(block)
            if sealed is None:
                self._unused.append(block)
                continue
            sealed.users -= 1
            if sealed.users == 0:
                self._evictable[block] = None
