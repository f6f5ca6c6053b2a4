import os
import subprocess
import sys

import pytest
import torch

from foredraft.kernels.cpu import attention, linear, pointwise
from foredraft.kernels.cpu.capture import Capture


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("shape", [(1, 1), (33, 7), (224, 300), (1000, 576)])
def test_linear_matches_pytorch_for_every_number_of_rows(dtype, shape):
    weight, bias = torch.randn(shape).to(dtype), torch.randn(shape[0])
    layer = linear.PackedLinear(weight)
    for rows in [*range(15), 25, 200]:
        x = torch.randn(rows, shape[1])
        torch.testing.assert_close(layer(x, bias), linear.reference(x, weight, bias), atol=3e-4, rtol=1e-5)


def test_linear_narrows_weights_only_when_nothing_is_lost():
    weight = torch.randn(64, 64)
    assert linear.PackedLinear(weight.bfloat16().float()).panels.dtype == torch.bfloat16
    assert linear.PackedLinear(weight).panels.dtype == torch.float32


def test_a_linear_row_has_the_same_bits_in_any_batch():
    layer, x = linear.PackedLinear(torch.randn(352, 700).bfloat16()), torch.randn(40, 700)
    alone = torch.cat([layer(row[None]) for row in x])
    for rows in (2, 5, 7, 13, 40):
        assert torch.equal(layer(x[:rows]), alone[:rows])


def test_linear_takes_batched_and_strided_input_and_refuses_other_types():
    weight, x = torch.randn(40, 16), torch.randn(2, 3, 32)[..., ::2]
    torch.testing.assert_close(linear.PackedLinear(weight)(x), linear.reference(x, weight))
    with pytest.raises(ValueError, match="expected float32"):
        linear.PackedLinear(weight)(x.half())


def paged(contexts, counts, queries, scoring, causal=True, block_size=32):
    """Scatter each (key, value) over shuffled pages of a cache full of NaN, and attend."""
    _, kv_heads, size = contexts[0][0].shape
    table = torch.randperm(len(contexts) * 8).view(len(contexts), 8).int()
    cache = torch.full((table.numel(), kv_heads, block_size, 2 * size), torch.nan)
    for blocks, (key, value) in zip(table, contexts, strict=True):
        positions = torch.arange(len(key))
        slots = blocks[positions // block_size] * block_size + positions % block_size
        attention.write_cache(key, value, cache, slots)
        attention.write_cache(key + 1, value + 1, cache, torch.full_like(slots, -1))
    starts = torch.tensor([0, *counts]).cumsum(0).int()
    lengths = torch.tensor([len(key) for key, _ in contexts]).int()
    out = torch.empty(queries.shape)
    attention.attend(
        queries, cache, attention.PagedBatch(starts, lengths, table, max(counts), causal), scoring, out
    )
    return out


@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(2, 2, 32), (9, 3, 64), (16, 1, 80)])
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(("window", "soft_cap", "block_size"), [(0, 0, 32), (20, 0, 64), (50, 3.0, 32)])
def test_attention_matches_pytorch_on_a_mixed_batch(
    heads, kv_heads, size, causal, window, soft_cap, block_size
):
    lengths, counts = [1, 32, 33, 200, 70], [1, 5, 1, 45, 70]
    contexts = [torch.randn(2, length, kv_heads, size).unbind() for length in lengths]
    queries = torch.randn(sum(counts), heads + 3, size)[:, :heads]
    scoring = attention.Scoring(size**-0.5, window, soft_cap)
    expected = [
        attention.reference(query, key, value, scoring, causal)
        for query, (key, value) in zip(queries.split(counts), contexts, strict=True)
    ]
    torch.testing.assert_close(
        paged(contexts, counts, queries, scoring, causal, block_size), torch.cat(expected)
    )


@pytest.mark.parametrize("window", [0, 40])
def test_a_verified_token_attends_with_the_same_bits_as_a_decoded_one(window):
    key, value, queries = torch.randn(100, 2, 64), torch.randn(100, 2, 64), torch.randn(9, 6, 64)
    scoring = attention.Scoring(0.125, window)
    decoded = [paged([(key[: 92 + i], value[: 92 + i])], [1], queries[i : i + 1], scoring) for i in range(9)]
    assert torch.equal(paged([(key, value)], [9], queries, scoring), torch.cat(decoded))


@pytest.mark.parametrize("width", [5, 64, 577])
def test_rms_norm_and_swiglu_match_pytorch(width):
    x, weight = torch.randn(7, 2 * width) * 40, torch.randn(width)
    half = x[:, :width]
    torch.testing.assert_close(
        pointwise.rms_norm(half, weight, 1e-5), pointwise.rms_norm_reference(half, weight, 1e-5)
    )
    normed, total = pointwise.add_rms_norm(half, x[:, width:], weight, 1e-5)
    assert torch.equal(total, half + x[:, width:])
    assert torch.equal(normed, pointwise.rms_norm(total, weight, 1e-5))
    torch.testing.assert_close(pointwise.swiglu(x), pointwise.swiglu_reference(x))


@pytest.mark.parametrize("rotary_size", [16, 32])
def test_rotary_embedding_matches_pytorch_and_stays_inside_its_table(rotary_size):
    x, positions, table = torch.randn(6, 200)[:, 8:104], torch.randint(50, (6,)), torch.randn(50, rotary_size)
    for shaped in (x, x.view(6, 3, 32)):
        expected = pointwise.rotate_reference(shaped, positions, table, 32)
        torch.testing.assert_close(pointwise.rotate(shaped, positions, table, 32), expected)
    assert pointwise.rotate(x, positions + 50, table, 32).isnan().all()


@pytest.mark.engine
@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() != "AVX512", reason="the tests above ran the narrow tiles"
)
def test_the_kernels_also_pass_when_compiled_for_avx2(tmp_path):
    avx2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma", "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "pytest", __file__, "-q", "-m", "not engine"]
    result = subprocess.run(command, env=os.environ | avx2, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout


def test_a_replay_computes_on_the_new_contents_of_the_same_inputs():
    table, ids, bias = torch.randn(10, 64), torch.tensor([1, 2, 3]), torch.randn(128)
    layers = [linear.PackedLinear(torch.randn(128, 64) / 8) for _ in range(4)]

    def forward():
        x = torch.nn.functional.embedding(ids, table)
        for layer in layers:
            x = pointwise.swiglu(layer(pointwise.rms_norm(x, table[0], 1e-5), bias))
        return x

    capture = Capture(forward)
    first = capture.result.clone()
    ids.copy_(torch.tensor([7, 8, 9]))
    assert capture.replayable
    assert torch.equal(capture.replay(), forward())
    assert not torch.equal(capture.result, first)


def test_a_function_that_looks_at_its_data_is_not_replayable():
    x = torch.ones(1, 4)
    assert not Capture(lambda: pointwise.swiglu(x) if x[0, 0].item() else x).replayable
