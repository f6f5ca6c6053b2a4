"""Paged attention on the CPU, reading the cache in place.

The cache is float32 [blocks, kv_heads, block_size, 2 * head_size]. One head's part of one block is a page. A
page holds its values as [block_size, head_size], and then its keys transposed, as [head_size, block_size].
Both are then right-hand operands of `multiply_add`. A head size that is no multiple of PANEL reads a little
past the values, into the keys, and drops those columns.

The query heads that share a key-value head are a group. A task takes up to TILE_ROWS (token, head) pairs of
one request and one group, as the rows of a tile, so that they all share one pass over the keys and values.
"""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numba import njit
from numpy.typing import NDArray
from torch import Tensor

from foredraft.kernels.cpu.arithmetic import ceil_div, exp
from foredraft.kernels.cpu.pointers import (
    FLOAT_BYTES,
    INT_BYTES,
    Pointer,
    float_from_bits,
    floats,
    ints,
    longs,
)
from foredraft.kernels.cpu.simd import FLOAT32, PANEL, TILE_ROWS, multiply_add
from foredraft.kernels.cpu.threads import Job, claim, float_bits, launch, worker

BLOCK_MULTIPLE = 32  # a block must hold whole panels

_THREADED_TOKENS = 64  # writing no more tokens than this stays on one thread
_SCORE_PADDING = 16  # one cache line of floats
_ALL_BUT_SIGN = 0x7FFFFFFF


@dataclass(frozen=True, slots=True)
class PagedBatch:
    """Where each request's queries and context lie. The queries are the last tokens of the context."""

    query_starts: Tensor  # int32 [requests + 1]
    context_lengths: Tensor  # int32 [requests]
    block_table: Tensor  # int32 [requests, blocks]
    longest_query: int
    causal: bool = True
    # The kernel reads the number of requests from here, so that a recorded launch can be given another.
    _requests: "array[int]" = field(init=False, default_factory=lambda: array("q", [0]))

    def __post_init__(self) -> None:
        self.resize_like(self)

    def resize_like(self, other: "PagedBatch") -> None:
        """Make launches recorded on this batch serve `other`, whose tensors start at the same addresses."""
        self._requests[0] = len(other.context_lengths)

    @property
    def requests_address(self) -> int:
        address, _ = self._requests.buffer_info()
        return address


@dataclass(frozen=True, slots=True)
class Scoring:
    """How a layer turns the product of a query and a key into a score."""

    scale: float
    window: int = 0  # a query sees keys less than this far away; 0 means all
    soft_cap: float = 0.0  # scores are squashed by tanh to below this magnitude; 0 means no cap


def reference(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, causal: bool) -> Tensor:
    """One request's attention in PyTorch.

    `query` is [queries, heads, head_size]. `key` and `value` are [context, kv_heads, head_size].
    """
    group_size = query.shape[1] // key.shape[1]
    key = key.repeat_interleave(group_size, dim=1)
    value = value.repeat_interleave(group_size, dim=1)
    scores = torch.einsum("qhd,khd->hqk", query, key) * scoring.scale
    if scoring.soft_cap:
        scores = torch.tanh(scores / scoring.soft_cap) * scoring.soft_cap
    key_positions = torch.arange(len(key))
    query_positions = key_positions[len(key) - len(query) :]
    distance = query_positions[:, None] - key_positions  # [queries, context]
    if causal:
        scores = scores.masked_fill(distance < 0, -torch.inf)
    if scoring.window:
        scores = scores.masked_fill(distance.abs() >= scoring.window, -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), value)


def write_cache(key: Tensor, value: Tensor, cache: Tensor, slots: Tensor) -> None:
    """Store key and value [tokens, kv_heads, head_size] at int64 `slots` [tokens], skipping negative ones.

    A slot is `block * block_size + offset`. The cache's pages must be contiguous.
    """
    tokens = min(key.shape[0], slots.shape[0])
    key_token_stride, key_head_stride, _ = key.stride()
    value_token_stride, value_head_stride, _ = value.stride()
    launch(
        _write_cache,
        *_cache_arguments(cache),
        key.data_ptr(),
        key_token_stride,
        key_head_stride,
        value.data_ptr(),
        value_token_stride,
        value_head_stride,
        slots.data_ptr(),
        tokens,
        threaded=tokens > _THREADED_TOKENS,
    )


def attend(query: Tensor, cache: Tensor, batch: PagedBatch, scoring: Scoring, out: Tensor) -> None:
    """Fill the contiguous `out` with the attention of `query`, both float32 [tokens, heads, head_size]."""
    heads = query.shape[1]
    token_stride, head_stride, _ = query.stride()
    table = batch.block_table
    launch(
        _attend,
        *_cache_arguments(cache),
        query.data_ptr(),
        token_stride,
        head_stride,
        heads,
        out.data_ptr(),
        batch.query_starts.data_ptr(),
        batch.context_lengths.data_ptr(),
        batch.requests_address,
        table.data_ptr(),
        table.stride(0),
        table.shape[1],
        batch.longest_query,
        batch.causal,
        scoring.window,
        float_bits(scoring.scale),
        float_bits(scoring.soft_cap),
    )


def _cache_arguments(cache: Tensor) -> tuple[int, ...]:
    """The first six arguments of both workers, which `_read_cache` reads back."""
    _, kv_heads, block_size, width = cache.shape
    block_stride, head_stride, _, _ = cache.stride()
    return cache.data_ptr(), block_stride, head_stride, kv_heads, block_size, width // 2


# All that follows is compiled. The steps are inlined into their worker, so the records cost nothing.


class _Cache(NamedTuple):
    """The cache, with its strides in floats."""

    address: int
    block_stride: int
    head_stride: int
    kv_heads: int
    block_size: int
    head_size: int


class _Layer(NamedTuple):
    """One layer's queries, with their strides in floats, and its contiguous output."""

    query: Pointer[float]  # [tokens, heads, head_size]
    token_stride: int
    head_stride: int
    heads: int
    out: Pointer[float]  # [tokens, heads, head_size]


class _Batch(NamedTuple):
    """A `PagedBatch`, and the layer's window."""

    query_starts: Pointer[int]
    context_lengths: Pointer[int]
    requests: int
    table_address: int
    table_stride: int
    table_width: int
    longest_query: int
    causal: int
    window: int


class _Tile(NamedTuple):
    """One task. A request's (token, head of the group) pairs are numbered token by token."""

    kv_head: int
    group_size: int
    first_pair: int
    rows: int  # how many pairs it takes
    first_token: int  # of the request, in the batch
    first_position: int  # of that token, in the context
    context_length: int
    blocks: Pointer[int]  # the request's row of the block table
    causal: int
    window: int


@njit(inline="always")
def _read_cache(job: Job) -> _Cache:
    return _Cache(
        address=job[1],
        block_stride=job[2],
        head_stride=job[3],
        kv_heads=job[4],
        block_size=job[5],
        head_size=job[6],
    )


@njit(inline="always")
def _page_address(cache: _Cache, block: int, kv_head: int) -> int:
    return cache.address + FLOAT_BYTES * (block * cache.block_stride + kv_head * cache.head_stride)


@worker
def _write_cache(job: Job) -> None:
    """Write one key-value head a task."""
    cache = _read_cache(job)
    key = floats(job[7])
    key_token_stride = job[8]
    key_head_stride = job[9]
    value = floats(job[10])
    value_token_stride = job[11]
    value_head_stride = job[12]
    slots = longs(job[13])
    tokens = job[14]

    while True:
        kv_head = claim(job)
        if kv_head >= cache.kv_heads:
            return
        for token in range(tokens):
            if slots[token] < 0:
                continue
            block, offset = divmod(slots[token], cache.block_size)
            page = floats(_page_address(cache, block, kv_head))
            value_start = token * value_token_stride + kv_head * value_head_stride
            for d in range(cache.head_size):
                page[offset * cache.head_size + d] = value[value_start + d]
            key_start = token * key_token_stride + kv_head * key_head_stride
            for d in range(cache.head_size):
                page[(cache.head_size + d) * cache.block_size + offset] = key[key_start + d]


@njit(inline="always")
def _token_and_head(tile: _Tile, row: int) -> tuple[int, int]:
    """The token in the batch, and the query head, that a row of the tile stands for."""
    token, head = divmod(tile.first_pair + row, tile.group_size)
    return tile.first_token + token, tile.kv_head * tile.group_size + head


@njit(error_model="numpy")
def _visible_keys(tile: _Tile, row: int) -> tuple[int, int]:
    """The start and the end of the range of keys that a row of the tile sees."""
    position = tile.first_position + (tile.first_pair + row) // tile.group_size
    # A drafter at its context limit has more queries than context. They share the last position.
    position = min(position, tile.context_length - 1)
    reach = tile.window if tile.window else tile.context_length
    start = max(0, position - reach + 1)
    if tile.causal:
        return start, position + 1
    return start, min(tile.context_length, position + reach)


@njit(inline="always")
def _score_keys(
    cache: _Cache,
    tile: _Tile,
    first_key: int,
    end_key: int,
    queries: NDArray[np.float32],  # [TILE_ROWS, head_size]
    scores: NDArray[np.float32],  # [TILE_ROWS, keys], written
) -> None:
    """Multiply the queries by the keys of every block that the range touches, and prefetch its values."""
    shape = (tile.rows, 1, cache.head_size)
    a = (np.int64(queries.ctypes.data), FLOAT_BYTES * cache.head_size)
    scores_address = np.int64(scores.ctypes.data)
    for block in range(first_key // cache.block_size, ceil_div(end_key, cache.block_size)):
        values = _page_address(cache, tile.blocks[block], tile.kv_head)
        keys = values + FLOAT_BYTES * cache.head_size * cache.block_size
        for offset in range(0, cache.block_size, PANEL):
            c = (scores_address + FLOAT_BYTES * (block * cache.block_size + offset), scores.strides[0])
            b = (keys + FLOAT_BYTES * offset, FLOAT_BYTES * cache.block_size, 0)
            ahead = (values + FLOAT_BYTES * offset * cache.head_size, FLOAT_BYTES * PANEL)
            multiply_add(FLOAT32, shape, c, a, b, False, ahead)


@njit(error_model="numpy", fastmath={"reassoc", "nnan", "nsz"})
def _sum(values: NDArray[np.float32]) -> np.float32:
    total = np.float32(0)
    for i in range(len(values)):
        total += values[i]
    return total


@njit(inline="always")
def _fold_sign(bits: np.int32) -> np.int32:
    """Map a float's bits to an integer that orders as the float does. The map is its own inverse."""
    return np.int32(bits ^ ((bits >> 31) & _ALL_BUT_SIGN))


@njit(error_model="numpy")
def _exponentiate(scores: NDArray[np.float32], soft_cap: np.float32) -> np.float32:
    """Turn a query's scores into unnormalised probabilities, in place, and return their sum."""
    if soft_cap:
        for i in range(len(scores)):
            scores[i] = soft_cap * np.tanh(scores[i] / soft_cap)
    # LLVM vectorises a maximum of integers, and not one of floats.
    bits = scores.view(np.int32)
    highest = np.int32(-(2**31))
    for i in range(len(bits)):
        highest = max(highest, _fold_sign(bits[i]))
    peak = float_from_bits(_fold_sign(highest))
    for i in range(len(scores)):
        scores[i] = exp(scores[i] - peak)
    total: np.float32 = _sum(scores)
    return total


@njit(inline="always")
def _softmax(
    tile: _Tile,
    first_key: int,
    end_key: int,
    soft_cap: np.float32,
    scores: NDArray[np.float32],  # [TILE_ROWS, keys]
    totals: NDArray[np.float32],  # [TILE_ROWS], written
) -> None:
    """Turn each row's scores into weights, which are zero where it may not see, and note their total."""
    for row in range(tile.rows):
        start, end = _visible_keys(tile, row)
        scores[row, first_key:start] = 0
        scores[row, end:end_key] = 0
        totals[row] = _exponentiate(scores[row, start:end], soft_cap)


@njit(inline="always")
def _sum_values(
    cache: _Cache,
    tile: _Tile,
    first_key: int,
    end_key: int,
    weights: NDArray[np.float32],  # [TILE_ROWS, keys]
    sums: NDArray[np.float32],  # [TILE_ROWS, head_size + PANEL], written
) -> None:
    """Multiply the weights by the values in the range, block by block."""
    weights_address = np.int64(weights.ctypes.data)
    sums_address = np.int64(sums.ctypes.data)
    for block in range(first_key // cache.block_size, ceil_div(end_key, cache.block_size)):
        page = _page_address(cache, tile.blocks[block], tile.kv_head)
        start = max(first_key, block * cache.block_size)
        end = min(end_key, (block + 1) * cache.block_size)
        values = page + FLOAT_BYTES * (start % cache.block_size) * cache.head_size
        shape = (tile.rows, 1, end - start)
        a = (weights_address + FLOAT_BYTES * start, weights.strides[0])
        accumulate = start > first_key
        for d in range(0, cache.head_size, PANEL):
            c = (sums_address + FLOAT_BYTES * d, sums.strides[0])
            b = (values + FLOAT_BYTES * d, FLOAT_BYTES * cache.head_size, 0)
            multiply_add(FLOAT32, shape, c, a, b, accumulate, (page, 0))


@njit(inline="always")
def _allocate_scores(cache: _Cache, batch: _Batch) -> NDArray[np.float32]:
    """Room for a tile's scores in the longest context. Whole blocks are scored, so it runs past the end."""
    longest_context = 0
    for request in range(batch.requests):
        longest_context = max(longest_context, batch.context_lengths[request])
    return np.empty((TILE_ROWS, longest_context + 2 * cache.block_size + _SCORE_PADDING), np.float32)


@njit(inline="always")
def _read_layer(job: Job) -> _Layer:
    return _Layer(
        query=floats(job[7]),
        token_stride=job[8],
        head_stride=job[9],
        heads=job[10],
        out=floats(job[11]),
    )


@njit(inline="always")
def _read_batch(job: Job) -> _Batch:
    return _Batch(
        query_starts=ints(job[12]),
        context_lengths=ints(job[13]),
        requests=longs(job[14])[0],
        table_address=job[15],
        table_stride=job[16],
        table_width=job[17],
        longest_query=job[18],
        causal=job[19],
        window=job[20],
    )


@njit(inline="always")
def _tile_of(task: int, tiles_per_group: int, group_size: int, cache: _Cache, batch: _Batch) -> _Tile:
    """The tile that a task's number stands for. Tasks are numbered by request, then group, then tile."""
    group, tile_index = divmod(task, tiles_per_group)
    request, kv_head = divmod(group, cache.kv_heads)
    first_pair = tile_index * TILE_ROWS
    query_length = batch.query_starts[request + 1] - batch.query_starts[request]
    context_length = min(batch.context_lengths[request], batch.table_width * cache.block_size)
    return _Tile(
        kv_head=kv_head,
        group_size=group_size,
        first_pair=first_pair,
        rows=min(TILE_ROWS, query_length * group_size - first_pair),
        first_token=batch.query_starts[request],
        first_position=max(context_length - query_length, 0),
        context_length=context_length,
        blocks=ints(batch.table_address + INT_BYTES * request * batch.table_stride),
        causal=batch.causal,
        window=batch.window,
    )


@worker
def _attend(job: Job) -> None:
    """Attend for one `_Tile` a task."""
    cache = _read_cache(job)
    layer = _read_layer(job)
    batch = _read_batch(job)
    scale = float_from_bits(job[21])
    soft_cap = float_from_bits(job[22])

    head_size = cache.head_size
    group_size = layer.heads // cache.kv_heads
    tiles_per_group = ceil_div(batch.longest_query * group_size, TILE_ROWS)
    queries = np.empty((TILE_ROWS, head_size), np.float32)
    scores = _allocate_scores(cache, batch)
    sums = np.empty((TILE_ROWS, head_size + PANEL), np.float32)
    totals = np.empty(TILE_ROWS, np.float32)

    while True:
        task = claim(job)
        if task >= batch.requests * cache.kv_heads * tiles_per_group:
            return
        tile = _tile_of(task, tiles_per_group, group_size, cache, batch)
        if tile.rows <= 0:  # this request has fewer queries than the longest
            continue

        for row in range(tile.rows):
            token, head = _token_and_head(tile, row)
            query_start = token * layer.token_stride + head * layer.head_stride
            for d in range(head_size):
                queries[row, d] = scale * layer.query[query_start + d]

        first_key, _ = _visible_keys(tile, 0)
        _, end_key = _visible_keys(tile, tile.rows - 1)
        _score_keys(cache, tile, first_key, end_key, queries, scores)
        _softmax(tile, first_key, end_key, soft_cap, scores, totals)
        _sum_values(cache, tile, first_key, end_key, scores, sums)

        for row in range(tile.rows):
            token, head = _token_and_head(tile, row)
            out_start = (token * layer.heads + head) * head_size
            for d in range(head_size):
                layer.out[out_start + d] = sums[row, d] / totals[row]
