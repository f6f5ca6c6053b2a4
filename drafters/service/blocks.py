"""The drafter's KV blocks. Full ones outlive their request, as a prefix cache, until their room is needed."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(slots=True)
class _Sealed:
    digest: int
    follower: int  # the token after the block, which some drafters pair with its last row
    users: int = 1


def digest_of(before: int, tokens: Sequence[int]) -> int:
    """Of a block and all that precedes it. A collision could only spoil a draft."""
    return hash((before, *tokens))


class BlockPool:
    def __init__(self, count: int) -> None:
        self._unused = list(range(count, 0, -1))  # block 0 is vLLM's null block
        self._sealed: dict[int, _Sealed] = {}
        self._by_digest: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # sealed and without users, the oldest first

    @property
    def free(self) -> int:
        return len(self._unused) + len(self._idle)

    def take(self) -> int:
        if self._unused:
            return self._unused.pop()
        block, _ = self._idle.popitem(last=False)
        del self._by_digest[self._sealed.pop(block).digest]
        return block

    def seal(self, block: int, digest: int, follower: int) -> None:
        """Offer a full block to later requests. Its owner must not write to it again."""
        if digest not in self._by_digest:
            self._by_digest[digest], self._sealed[block] = block, _Sealed(digest, follower)

    def share(self, digest: int, follower: int | None) -> int | None:
        """The block with this content, now in use. Any follower will do if none is given."""
        if (block := self._by_digest.get(digest)) is None or follower not in (
            None,
            self._sealed[block].follower,
        ):
            return None
        self._sealed[block].users += 1
        self._idle.pop(block, None)
        return block

    def give_back(self, blocks: Iterable[int]) -> None:
        """Give a request's last block first: a prefix is of use without its continuation."""
        for block in blocks:
            if sealed := self._sealed.get(block):
                sealed.users -= 1
                if not sealed.users:
                    self._idle[block] = None
            else:
                self._unused.append(block)
