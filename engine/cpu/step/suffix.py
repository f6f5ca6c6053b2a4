"""The `suffix` method: continue a request's ending from its own tokens, or from earlier replies.

A request's own tokens are searched as in `ngram.py`, with the match passed through a row of scratch memory.
Finished replies are kept in the *corpus*, a ring of tokens with a separator after each reply. Two hash tables
index it, one by the 4 tokens before each place and one by the 2. An entry has the reply's serial number in
its high 32 bits and the place in its low 32, so that a newer entry is a greater one. An empty one is -1.
"""

from collections import Counter
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from foredraft.engine.cpu.step.ngram import longest_match
from foredraft.engine.cpu.step.registry import RUNNER, Fallback, Grid, Ints, replaces_kernel

_SPECULATOR = f"{RUNNER}.spec_decode.suffix.speculator"
_KEY_LENGTHS = (4, 2)  # of the two hash tables
_SEPARATOR = -1
_PLACE_BITS = 32
_PLACE_MASK = (1 << _PLACE_BITS) - 1


class _Match(NamedTuple):
    """A place in the corpus where the tokens before it equal a request's ending."""

    entry: int  # it comes first, so that matches sort by age
    end: int
    length: int


class _Candidate(NamedTuple):
    """A proposal from the corpus. The greatest candidate is the best."""

    expected_length: Fraction
    match_length: int
    tokens: list[int]


@replaces_kernel(f"{_SPECULATOR}._suffix_local_scan_kernel")
def scan(
    grid: Grid,  # (requests, chunks)
    token_ids: Ints,  # [slots, max_model_len]
    token_ids_stride: int,
    idx_mapping: Ints,  # [requests]
    total_len: Ints,  # [slots]
    num_sampled: Ints,  # [requests]
    scratch: Ints,  # [requests, chunks], written
    scratch_stride: int,
    radix: int,  # greater than any position
    *,
    MAX_DEPTH: int,
    **other_constants: object,
) -> None:
    """Write each request's best match in its own tokens to its scratch row."""
    requests = grid[0]
    scratch[:requests] = 0
    for row, slot in enumerate(idx_mapping[:requests]):
        if num_sampled[row] > 0:
            length, end = longest_match(token_ids[slot, : total_len[slot]], MAX_DEPTH)
            scratch[row, 0] = length * radix + end


@replaces_kernel(f"{_SPECULATOR}._suffix_finalize_kernel")
def draft(
    grid: Grid,  # (requests,)
    token_ids: Ints,  # [slots, max_model_len]
    token_ids_stride: int,
    idx_mapping: Ints,  # [requests]
    total_len: Ints,  # [slots]
    num_sampled: Ints,  # [requests]
    last_sampled: Ints,  # [slots]
    scratch: Ints,  # [requests, chunks]
    scratch_stride: int,
    num_chunks: int,
    radix: int,
    corpus: Ints,  # [corpus_len]
    corpus_len: int,
    tables: Ints,  # [2, buckets, entries]
    drafts: Ints,  # [requests, proposal length], written
    num_valid: Ints,  # [requests], written: how many drafts are not filler
    *adaptive_state: object,
    HAS_CORPUS: bool,
    ADAPTIVE: bool,
    HASH_MUL: int,
    MAX_DEPTH: int,
    **other_constants: object,
) -> Fallback | None:
    """Propose from whichever has the longer match. A request's last token fills the rest of its proposal."""
    if ADAPTIVE:
        return Fallback.TO_VLLM
    (requests,) = grid
    proposal_length = drafts.shape[1]
    for row, slot in enumerate(idx_mapping[:requests]):
        tokens = token_ids[slot, : total_len[slot]]
        length, end = divmod(scratch[row].max(), radix)
        proposal: Ints | list[int] = tokens[end : end + proposal_length] if length > 0 else []
        if HAS_CORPUS and num_sampled[row] > 0:
            matches = _corpus_matches(tokens, corpus, tables, multiplier=HASH_MUL, max_length=MAX_DEPTH)
            candidate = _best_candidate(matches, corpus, proposal_length)
            if candidate.match_length > length:
                proposal = candidate.tokens
        drafts[row] = last_sampled[slot]
        drafts[row, : len(proposal)] = proposal
        num_valid[row] = len(proposal)
    return None


@replaces_kernel(f"{_SPECULATOR}._suffix_ingest_kernel")
def remember(
    grid: Grid,
    token_ids: Ints,  # [slots, max_model_len]
    token_ids_stride: int,
    replies: Ints,  # [replies, 2]: each one's slot, and where it starts there
    num_replies: int,
    total_len: Ints,  # [slots]
    corpus: Ints,  # [corpus_len], updated
    corpus_len: int,
    head_in: Ints,  # [1]: where the next reply goes
    serial_in: Ints,  # [1]: the next reply's serial number
    head_out: Ints,  # [1]
    serial_out: Ints,  # [1]
    tables: Ints,  # [2, buckets, SLOTS], updated
    *,
    HASH_MUL: int,
    SLOTS: int,  # the entries in a bucket, which replies take in turn
    **other_constants: object,
) -> None:
    """Append finished replies to the corpus, and index them."""
    head = int(head_in[0])
    serial = int(serial_in[0])
    for slot, reply_start in replies.reshape(-1, 2).tolist():
        start = max(reply_start, total_len[slot] - corpus_len + 1)  # a longer reply would not fit
        tokens = token_ids[slot, start : total_len[slot]]
        if head + len(tokens) >= corpus_len:
            head = 0
        end = head + len(tokens)
        corpus[head:end] = tokens
        corpus[end] = _SEPARATOR
        for table, key_length in zip(tables, _KEY_LENGTHS, strict=True):
            entries = (serial << _PLACE_BITS) | np.arange(head + key_length, end)
            buckets = _buckets(tokens[:-1], key_length, HASH_MUL, len(table))
            np.maximum.at(table[:, serial % SLOTS], buckets, entries)
        head = end + 1
        serial += 1
    head_out[0] = head
    serial_out[0] = serial


def _buckets(tokens: Ints, key_length: int, multiplier: int, bucket_count: int) -> Ints:
    """The bucket of each run of `key_length` tokens, hashed from its last token backwards."""
    runs = max(len(tokens) - key_length + 1, 0)
    state: Ints = np.zeros(runs, np.int64)
    for offset in reversed(range(key_length)):
        state = (state ^ tokens[offset : offset + runs]) * multiplier
    return ((state >> 29) ^ state) & (bucket_count - 1)


def _holds_token(corpus: Ints, place: int) -> bool:
    return place < len(corpus) and corpus[place] >= 0


def _corpus_matches(
    tokens: Ints, corpus: Ints, tables: Ints, multiplier: int, max_length: int
) -> list[_Match]:
    """The indexed places where the corpus continues the ending of `tokens`."""
    matches: dict[int, _Match] = {}
    backwards = tokens[::-1][:max_length]
    for table, key_length in zip(tables, _KEY_LENGTHS, strict=True):
        bucket = _buckets(tokens[-key_length:], key_length, multiplier, len(table))
        for entry in table[bucket].ravel().tolist():
            end = entry & _PLACE_MASK
            if entry < 0 or not _holds_token(corpus, end):
                continue
            corpus_backwards = corpus[max(end - len(backwards), 0) : end][::-1]
            agrees = corpus_backwards == backwards[: len(corpus_backwards)]
            length = int(agrees.cumprod().sum())  # of the leading run of agreement
            if length >= key_length:  # else hashes have collided, or the ring has overwritten the place
                matches.setdefault(end, _Match(entry, end, length))
    return list(matches.values())


def _best_candidate(matches: list[_Match], corpus: Ints, proposal_length: int) -> _Candidate:
    """For each length of match, let the matches that are at least so long vote, and take the best result."""
    candidates = [_Candidate(expected_length=Fraction(0), match_length=0, tokens=[])]
    newest_first = sorted(matches, reverse=True)
    for match_length in {match.length for match in matches}:
        places = [match.end for match in newest_first if match.length >= match_length]
        expected_length, tokens = _vote(places, corpus, proposal_length)
        candidates.append(_Candidate(expected_length, match_length, tokens))
    return max(candidates)


def _vote(places: list[int], corpus: Ints, proposal_length: int) -> tuple[Fraction, list[int]]:
    """Follow the commonest continuation from `places`. On a tie, the place that is listed first wins.

    Returns the mean number of its tokens that the places agree with, and the tokens.
    """
    voters = len(places)
    votes = 0
    tokens: list[int] = []
    while len(tokens) < proposal_length:
        places = [place for place in places if _holds_token(corpus, place)]
        if not places:
            break
        token, count = Counter(corpus[places].tolist()).most_common(1)[0]
        places = [place + 1 for place in places if corpus[place] == token]
        votes += count
        tokens.append(token)
    return Fraction(votes, voters), tokens
