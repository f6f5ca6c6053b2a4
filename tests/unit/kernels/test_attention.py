"""The CPU's paged attention."""

import pytest
import torch

from foredraft.kernels.cpu import attention
from foredraft.kernels.cpu.capture import Capture

BLOCKS_PER_REQUEST = 8


def attend_through_cache(contexts, query_lengths, queries, scoring, causal=True, block_size=32):
    """Scatter each request's (key, value) over shuffled blocks of a cache full of NaN, and attend."""
    first_key, _ = contexts[0]
    _, kv_heads, head_size = first_key.shape
    table = torch.randperm(len(contexts) * BLOCKS_PER_REQUEST).view(-1, BLOCKS_PER_REQUEST).int()
    cache = torch.full((table.numel(), kv_heads, block_size, 2 * head_size), torch.nan)
    for blocks, (key, value) in zip(table, contexts, strict=True):
        positions = torch.arange(len(key))
        slots = blocks[positions // block_size] * block_size + positions % block_size
        attention.write_cache(key, value, cache, slots)
        attention.write_cache(key + 1, value + 1, cache, torch.full_like(slots, -1))  # must write nothing
    batch = attention.PagedBatch(
        query_starts=torch.tensor([0, *query_lengths]).cumsum(0).int(),
        context_lengths=torch.tensor([len(key) for key, _ in contexts]).int(),
        block_table=table,
        longest_query=max(query_lengths),
        causal=causal,
    )
    out = torch.empty(queries.shape)
    attention.attend(queries, cache, batch, scoring, out)
    return out


@pytest.mark.parametrize(("heads", "kv_heads", "head_size"), [(2, 2, 32), (9, 3, 64), (16, 1, 80)])
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(("window", "soft_cap", "block_size"), [(0, 0, 32), (20, 0, 64), (50, 3.0, 32)])
def test_attention_matches_pytorch_on_a_mixed_batch(
    heads, kv_heads, head_size, causal, window, soft_cap, block_size
):
    context_lengths = [1, 32, 33, 200, 70]
    query_lengths = [1, 5, 1, 45, 70]
    contexts = [torch.randn(2, length, kv_heads, head_size).unbind() for length in context_lengths]
    queries = torch.randn(sum(query_lengths), heads + 3, head_size)[:, :heads]  # not contiguous
    scoring = attention.Scoring(head_size**-0.5, window, soft_cap)
    expected = []
    for query, (key, value) in zip(queries.split(query_lengths), contexts, strict=True):
        expected.append(attention.reference(query, key, value, scoring, causal))

    out = attend_through_cache(contexts, query_lengths, queries, scoring, causal, block_size)
    torch.testing.assert_close(out, torch.cat(expected))


@pytest.mark.parametrize("window", [0, 40])
def test_a_verified_token_attends_with_the_same_bits_as_a_decoded_one(window):
    past = 91
    tokens = 9
    key = torch.randn(past + tokens, 2, 64)
    value = torch.randn(past + tokens, 2, 64)
    queries = torch.randn(tokens, 6, 64)
    scoring = attention.Scoring(0.125, window)
    decoded = []
    for length, query in enumerate(queries, start=past + 1):
        context = (key[:length], value[:length])
        decoded.append(attend_through_cache([context], [1], query[None], scoring))

    verified = attend_through_cache([(key, value)], [tokens], queries, scoring)
    assert torch.equal(verified, torch.cat(decoded))


def test_a_recorded_launch_serves_as_many_tokens_of_any_number_of_requests():
    cache = torch.randn(3, 2, 32, 128)
    queries = torch.randn(6, 2, 64)
    query_starts = torch.zeros(4, dtype=torch.int32)
    context_lengths = torch.tensor([20, 9, 31], dtype=torch.int32)
    table = torch.tensor([[2], [0], [1]], dtype=torch.int32)

    def batch_of(*starts):
        requests = len(starts) - 1
        query_starts[: requests + 1] = torch.tensor(starts)
        return attention.PagedBatch(
            query_starts[: requests + 1], context_lengths[:requests], table[:requests], 6
        )

    def attend(batch):
        out = torch.empty(queries.shape)
        attention.attend(queries, cache, batch, attention.Scoring(0.125), out)
        return out

    recorded = batch_of(0, 2, 6)
    capture = Capture(lambda: attend(recorded))
    for starts in ((0, 1, 3, 6), (0, 6)):
        batch = batch_of(*starts)
        recorded.resize_like(batch)
        assert torch.equal(capture.replay(), attend(batch))
