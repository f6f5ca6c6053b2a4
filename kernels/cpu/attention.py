"""Paged attention on the CPU, reading the cache in place.

A page holds one head's values as [block_size, head_size], then its keys transposed, as [head_size,
block_size]. Both are then right-hand operands of `multiply_add`. A head size that is no multiple of PANEL
reads a little past the values, into the keys, and drops those columns.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numba import njit

from foredraft.kernels.cpu.simd import (
    PANEL,
    TILE_ROWS,
    exp,
    float_from_bits,
    floats,
    ints,
    longs,
    multiply_add,
)
from foredraft.kernels.cpu.threads import claim, float_bits, launch, worker

BLOCK_MULTIPLE = 32


@dataclass(frozen=True, slots=True)
class PagedBatch:
    """Where each request's queries and context lie. The queries are the last tokens of the context."""

    query_starts: torch.Tensor  # int32 [requests + 1]
    context_lengths: torch.Tensor  # int32 [requests]
    block_table: torch.Tensor  # int32 [requests, blocks]
    longest_query: int
    causal: bool = True


@dataclass(frozen=True, slots=True)
class Scoring:
    scale: float
    window: int = 0  # a query sees keys less than this far away; 0 means all
    soft_cap: float = 0.0


def reference(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scoring: Scoring, causal: bool
) -> torch.Tensor:
    """One request: query [queries, heads, head_size], key and value [context, kv_heads, head_size]."""
    group = query.shape[1] // key.shape[1]
    key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    scores = torch.einsum("qhd,khd->hqk", query, key) * scoring.scale
    if scoring.soft_cap:
        scores = torch.tanh(scores / scoring.soft_cap) * scoring.soft_cap
    positions = torch.arange(len(key))
    distance = positions[len(key) - len(query) :, None] - positions
    hidden = (distance < 0) & causal
    if scoring.window:
        hidden |= distance.abs() >= scoring.window
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), value)


def write_cache(key: torch.Tensor, value: torch.Tensor, cache: torch.Tensor, slots: torch.Tensor) -> None:
    """Store key and value [tokens, kv_heads, head_size] at int64 `slots`, skipping negative ones.

    `cache` is float32 [blocks, kv_heads, block_size, 2 * head_size] with contiguous pages.
    """
    tokens = min(key.shape[0], slots.shape[0])
    launch(
        _write_cache,
        *(key.data_ptr(), *key.stride()[:2], value.data_ptr(), *value.stride()[:2], slots.data_ptr(), tokens),
        *_describe(cache),
        threaded=tokens > 64,
    )


def attend(
    query: torch.Tensor, cache: torch.Tensor, batch: PagedBatch, scoring: Scoring, out: torch.Tensor
) -> None:
    """Fill the contiguous `out` with the attention of `query`, both float32 [tokens, heads, head_size]."""
    table = batch.block_table
    launch(
        _attend,
        *(query.data_ptr(), *query.stride()[:2], query.shape[1], out.data_ptr()),
        *_describe(cache),
        *(batch.query_starts.data_ptr(), batch.context_lengths.data_ptr(), batch.context_lengths.shape[0]),
        *(
            table.data_ptr(),
            table.stride(0),
            table.shape[1],
            batch.longest_query,
            batch.causal,
            scoring.window,
        ),
        *(float_bits(scoring.scale), float_bits(scoring.soft_cap)),
    )


def _describe(cache: torch.Tensor) -> tuple[int, ...]:
    _, kv_heads, block_size, width = cache.shape
    return cache.data_ptr(), *cache.stride()[:2], kv_heads, block_size, width // 2


@worker
def _write_cache(job: Any) -> None:
    key, key_token, key_head = floats(job[1]), job[2], job[3]
    value, value_token, value_head = floats(job[4]), job[5], job[6]
    slots, tokens = longs(job[7]), job[8]
    cache, cache_block, cache_head, kv_heads, block_size, size = (
        floats(job[9]),
        job[10],
        job[11],
        job[12],
        job[13],
        job[14],
    )
    while True:
        head = claim(job)
        if head >= kv_heads:
            return
        for token in range(tokens):
            if slots[token] < 0:
                continue
            page, offset = (
                slots[token] // block_size * cache_block + head * cache_head,
                slots[token] % block_size,
            )
            for d in range(size):
                cache[page + offset * size + d] = value[token * value_token + head * value_head + d]
            for d in range(size):
                cache[page + (size + d) * block_size + offset] = key[token * key_token + head * key_head + d]


@njit(error_model="numpy", fastmath={"reassoc", "nnan", "nsz"})
def _sum(values: Any) -> Any:
    total = np.float32(0)
    for i in range(len(values)):
        total += values[i]
    return total


@njit(error_model="numpy")
def _exponentiate(scores: Any, soft_cap: Any) -> Any:
    """Turn a query's scores into unnormalised probabilities, in place, and return their sum."""
    if soft_cap:
        for i in range(len(scores)):
            scores[i] = soft_cap * np.tanh(scores[i] / soft_cap)
    # Floats order like their bits with the sign folded in, and an integer maximum vectorises.
    bits = scores.view(np.int32)
    top = np.int32(-(2**31))
    for i in range(len(bits)):
        top = max(top, np.int32(bits[i] ^ ((bits[i] >> 31) & 0x7FFFFFFF)))
    peak = float_from_bits(top ^ ((top >> 31) & 0x7FFFFFFF))
    for i in range(len(scores)):
        scores[i] = exp(scores[i] - peak)
    return _sum(scores)


@njit
def _visible(position: int, length: int, causal: int, window: int) -> tuple[int, int]:
    """The range of keys that the query at `position` sees."""
    position = min(position, length - 1)
    reach = window if window else length
    return max(0, position - reach + 1), position + 1 if causal else min(length, position + reach)


@worker
def _attend(job: Any) -> None:
    """A task is up to TILE_ROWS (token, head) pairs of one request that share a key-value head."""
    query, query_token, query_head, heads, out = floats(job[1]), job[2], job[3], job[4], floats(job[5])
    cache, cache_block, cache_head, kv_heads, block_size, size = (
        job[6],
        job[7],
        job[8],
        job[9],
        job[10],
        job[11],
    )
    starts, lengths, requests = ints(job[12]), ints(job[13]), job[14]
    table, table_row, table_width = ints(job[15]), job[16], job[17]
    longest_query, causal, window = job[18], job[19], job[20]
    scale, soft_cap = float_from_bits(job[21]), float_from_bits(job[22])

    group = heads // kv_heads
    tiles = -(-longest_query * group // TILE_ROWS)
    longest = 0
    for request in range(requests):
        longest = max(longest, lengths[request])
    queries = np.empty((TILE_ROWS, size), np.float32)
    scores = np.empty((TILE_ROWS, longest + 2 * block_size + 16), np.float32)
    mixed = np.empty((TILE_ROWS, size + PANEL), np.float32)
    totals = np.empty(TILE_ROWS, np.float32)
    q_at, s_at, m_at = (
        np.int64(queries.ctypes.data),
        np.int64(scores.ctypes.data),
        np.int64(mixed.ctypes.data),
    )
    s_row, m_row = scores.strides[0], mixed.strides[0]

    while True:
        task = claim(job)
        if task >= requests * kv_heads * tiles:
            return
        request, head, first = task // (kv_heads * tiles), task // tiles % kv_heads, task % tiles * TILE_ROWS
        count, length = starts[request + 1] - starts[request], min(lengths[request], table_width * block_size)
        rows = min(TILE_ROWS, count * group - first)
        if rows <= 0:
            continue
        # A drafter at its context limit has more queries than context; they share the last position.
        past = max(length - count, 0)
        low = _visible(past + first // group, length, causal, window)[0]
        high = _visible(past + (first + rows - 1) // group, length, causal, window)[1]
        blocks = range(low // block_size, -(-high // block_size))

        for row in range(rows):
            token, member = starts[request] + (first + row) // group, head * group + (first + row) % group
            for d in range(size):
                queries[row, d] = scale * query[token * query_token + member * query_head + d]
        for block in blocks:
            page = cache + 4 * (table[request * table_row + block] * cache_block + head * cache_head)
            for column in range(0, block_size, PANEL):
                keys = (page + 4 * (size * block_size + column), 4 * block_size, 0)
                into = (s_at + 4 * (block * block_size + column), s_row)
                values_ahead = (page + 4 * column * size, 4 * PANEL)
                multiply_add(False, (rows, 1, size), into, (q_at, 4 * size), keys, False, values_ahead)

        for row in range(rows):
            begin, end = _visible(past + (first + row) // group, length, causal, window)
            scores[row, low:begin] = 0
            scores[row, end:high] = 0
            totals[row] = _exponentiate(scores[row, begin:end], soft_cap)

        for block in blocks:
            page = cache + 4 * (table[request * table_row + block] * cache_block + head * cache_head)
            begin, end = max(low, block * block_size), min(high, (block + 1) * block_size)
            for d in range(0, size, PANEL):
                values = (page + 4 * (begin % block_size * size + d), 4 * size, 0)
                weights, into = (s_at + 4 * begin, s_row), (m_at + 4 * d, m_row)
                multiply_add(False, (rows, 1, end - begin), into, weights, values, begin > low, (page, 0))
        for row in range(rows):
            token, member = starts[request] + (first + row) // group, head * group + (first + row) % group
            for d in range(size):
                out[(token * heads + member) * size + d] = mixed[row, d] / totals[row]
