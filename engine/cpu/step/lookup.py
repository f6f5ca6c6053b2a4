"""Drafting without a model: the `ngram` and `suffix` methods.

Both methods scan in one kernel and draft in a second, passing a packed score through a scratch row.
"""

from collections import Counter
from fractions import Fraction
from typing import Any

import numpy as np

from foredraft.engine.cpu.step.registry import RUNNER, replaces_kernel

_NGRAM, _SUFFIX = f"{RUNNER}.spec_decode.ngram.speculator", f"{RUNNER}.spec_decode.suffix.speculator"


def _longest_match(tokens: Any, limit: int) -> tuple[int, int]:
    """(length, end) of the latest of the longest earlier occurrences of the sequence's own ending."""
    ends, best = np.arange(1, len(tokens)), (0, 0)
    for length in range(1, min(limit, len(tokens)) + 1):
        ends = ends[ends >= length]
        ends = ends[tokens[ends - length] == tokens[-length]]
        if not len(ends):
            break
        best = (length, int(ends[-1]))
    return best


@replaces_kernel(f"{_NGRAM}._ngram_scan_kernel")
def ngram_scan(grid: tuple[int, int], *arguments: Any, **constants: Any) -> None:
    history, _, slots, total, sampled, scratch, _, limit, shortest, longest, *_ = arguments
    scratch[: grid[0]] = 0
    for row, slot in enumerate(slots[: grid[0]]):
        length, end = _longest_match(history[slot, : total[slot]], longest)
        if sampled[row] and length >= shortest:
            scratch[row, 0] = length * (limit + 1) + end - length + 1


@replaces_kernel(f"{_NGRAM}._ngram_finalize_kernel")
def ngram_draft(grid: tuple[int], *arguments: Any, **constants: Any) -> None:
    history, _, slots, total, _, last, scratch, _, drafts, limit, *_ = arguments
    for row, slot in enumerate(slots[: grid[0]]):
        drafts[row] = last[slot]
        if score := scratch[row].max():
            found = history[slot, sum(divmod(score - 1, limit + 1)) : total[slot]][: drafts.shape[1]]
            drafts[row, : len(found)] = found


@replaces_kernel(f"{_SUFFIX}._suffix_local_scan_kernel")
def suffix_scan(grid: tuple[int, int], *arguments: Any, MAX_DEPTH: int, **constants: Any) -> None:
    history, _, slots, total, sampled, scratch, _, base = arguments
    scratch[: grid[0]] = 0
    for row, slot in enumerate(slots[: grid[0]]):
        if sampled[row]:
            length, end = _longest_match(history[slot, : total[slot]], MAX_DEPTH)
            scratch[row, 0] = length * base + end


def _buckets(tokens: Any, width: int, multiplier: int, count: int) -> Any:
    """The index bucket of each run of `width` tokens, hashed from its last token backwards."""
    runs = max(len(tokens) - width + 1, 0)
    state = np.zeros(runs, np.int64)
    for offset in reversed(range(width)):
        state = (state ^ tokens[offset : offset + runs]) * multiplier
    return (state >> 29 ^ state) & (count - 1)


def _corpus_matches(
    tail: Any, corpus: Any, index: Any, multiplier: int, depth: int
) -> list[tuple[int, int, int]]:
    """(entry, end, matched length) for the indexed places where the corpus continues `tail`."""
    matches: dict[int, tuple[int, int, int]] = {}
    backwards = tail[::-1][:depth]
    for table, width in zip(index, (4, 2), strict=True):
        for entry in table[_buckets(tail[-width:], width, multiplier, len(table))].ravel().tolist():
            end = entry & 0xFFFFFFFF
            if entry >= 0 and end < len(corpus) and corpus[end] >= 0:
                before = corpus[max(end - len(backwards), 0) : end][::-1]
                length = int((before == backwards[: len(before)]).cumprod().sum())
                if length >= width:
                    matches.setdefault(end, (entry, end, length))
    return list(matches.values())


def _vote(ends: list[int], corpus: Any, limit: int) -> tuple[Fraction, list[int]]:
    """Follow the commonest continuation of `ends`, newest first on a tie. Returns its expected length too."""
    voters, votes, chain = len(ends), 0, list[int]()
    while len(chain) < limit and (ends := [end for end in ends if end < len(corpus) and corpus[end] >= 0]):
        ((token, count),) = Counter(corpus[ends].tolist()).most_common(1)
        ends = [end + 1 for end in ends if corpus[end] == token]
        votes += count
        chain.append(token)
    return Fraction(votes, voters), chain


def _corpus_draft(matches: list[tuple[int, int, int]], corpus: Any, limit: int) -> tuple[int, list[int]]:
    options = [(Fraction(0), 0, list[int]())]
    for least in {length for _, _, length in matches}:
        ends = [end for _, end, length in sorted(matches, reverse=True) if length >= least]
        expected, chain = _vote(ends, corpus, limit)
        options.append((expected, least, chain))
    return max(options)[1:]


@replaces_kernel(f"{_SUFFIX}._suffix_finalize_kernel")
def suffix_draft(grid: tuple[int], *arguments: Any, **constants: Any) -> Any:
    if constants["ADAPTIVE"]:
        return NotImplemented
    history, _, slots, total, sampled, last, scratch, _, _, base, corpus, _, index, drafts, valid, *_ = (
        arguments
    )
    limit = drafts.shape[1]
    for row, slot in enumerate(slots[: grid[0]]):
        tokens = history[slot, : total[slot]]
        length, end = divmod(scratch[row].max(), base)
        found = tokens[end : end + limit] if length else []
        if constants["HAS_CORPUS"] and sampled[row]:
            matches = _corpus_matches(tokens, corpus, index, constants["HASH_MUL"], constants["MAX_DEPTH"])
            remembered, chain = _corpus_draft(matches, corpus, limit)
            found = chain if remembered > length else found
        drafts[row] = last[slot]
        drafts[row, : len(found)], valid[row] = found, len(found)
    return None


@replaces_kernel(f"{_SUFFIX}._suffix_ingest_kernel")
def suffix_remember(
    grid: tuple[int, int], *arguments: Any, HASH_MUL: int, SLOTS: int, **constants: Any
) -> None:
    """Append finished replies to the corpus, a ring, and index them."""
    history, _, documents, _, total, corpus, capacity, heads, serials, head_out, serial_out, index = arguments
    head, serial = int(heads[0]), int(serials[0])
    for slot, start in documents.reshape(-1, 2).tolist():
        tokens = history[slot, max(start, total[slot] - capacity + 1) : total[slot]]
        head = 0 if head + len(tokens) >= capacity else head
        corpus[head : head + len(tokens) + 1] = np.append(tokens, -1)
        for table, width in zip(index, (4, 2), strict=True):
            entries = serial << 32 | np.arange(head + width, head + len(tokens))
            np.maximum.at(
                table[:, serial % SLOTS], _buckets(tokens[:-1], width, HASH_MUL, len(table)), entries
            )
        head, serial = head + len(tokens) + 1, serial + 1
    head_out[0], serial_out[0] = head, serial
