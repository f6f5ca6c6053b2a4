"""The CPU's linear layer."""

import pytest
import torch

from foredraft.kernels.cpu import linear
from foredraft.kernels.cpu.simd import HAS_FAST_BFLOAT16


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("out_features", "in_features"), [(1, 1), (33, 7), (224, 300), (1000, 576)])
def test_linear_matches_pytorch_for_every_number_of_rows(dtype, out_features, in_features):
    weight = torch.randn(out_features, in_features).to(dtype)
    bias = torch.randn(out_features)
    layer = linear.PackedLinear(weight)
    for rows in [*range(15), 25, 200]:
        x = torch.randn(rows, in_features)
        torch.testing.assert_close(layer(x, bias), linear.reference(x, weight, bias), atol=3e-4, rtol=1e-5)


def test_linear_narrows_weights_only_when_nothing_is_lost():
    weight = torch.randn(64, 64)
    assert linear.PackedLinear(weight.bfloat16().float()).panels.dtype == torch.bfloat16
    assert linear.PackedLinear(weight).panels.dtype == torch.float32


@pytest.mark.parametrize(("out_features", "in_features"), [(1, 1), (33, 7), (1000, 1101)])
def test_bfloat16_arithmetic_rounds_the_input_and_nothing_else(out_features, in_features):
    weight = torch.randn(out_features, in_features).bfloat16()
    layer = linear.PackedLinear(weight, linear.Precision.BFLOAT16)
    for rows in [*range(15), 25, 200]:
        x = torch.randn(rows, in_features)
        rounded = x.bfloat16().float() if HAS_FAST_BFLOAT16 else x
        torch.testing.assert_close(layer(x), linear.reference(rounded, weight), atol=3e-4, rtol=1e-5)


@pytest.mark.parametrize(("out_features", "in_features"), [(1, 1), (33, 7), (1000, 1101)])
def test_int8_rounds_each_weight_to_its_outputs_scale_and_survives_an_outlier(out_features, in_features):
    codes = torch.randint(-127, 128, (out_features, in_features)).float()
    codes[:, 0] = 127
    weight = codes * torch.rand(out_features, 1)
    layer = linear.PackedLinear(weight, linear.Precision.INT8)
    assert layer.panels.nbytes <= (out_features + 31) * (in_features + 1)
    for rows in [*range(1, 15), 25, 200]:
        x = torch.randn(rows, in_features)
        x[0, -1] = 300
        expected = linear.reference(x, weight)
        assert ((layer(x) - expected).norm(dim=1) <= 2e-3 * expected.norm(dim=1)).all()


def test_int8_sums_do_not_overflow_and_a_row_of_zeros_gives_zeros():
    layer = linear.PackedLinear(torch.ones(32, 16_384), linear.Precision.INT8)
    torch.testing.assert_close(layer(torch.ones(2, 16_384)), torch.full((2, 32), 16_384.0), rtol=2e-3, atol=0)
    assert not layer(torch.zeros(1, 16_384)).any()


@pytest.mark.parametrize("precision", linear.Precision)
def test_a_linear_row_has_the_same_bits_in_any_batch(precision):
    layer = linear.PackedLinear(torch.randn(1120, 700).bfloat16(), precision)
    x = torch.randn(40, 700)
    alone = torch.cat([layer(row[None]) for row in x])
    for rows in (2, 4, 5, 7, 13, 40):
        assert torch.equal(layer(x[:rows]), alone[:rows])


def test_linear_takes_batched_and_strided_input():
    weight = torch.randn(40, 16)
    x = torch.randn(2, 3, 32)[..., ::2]
    torch.testing.assert_close(linear.PackedLinear(weight)(x), linear.reference(x, weight))


def test_linear_refuses_input_that_is_not_float32():
    layer = linear.PackedLinear(torch.randn(40, 16))
    with pytest.raises(ValueError, match="expected float32"):
        layer(torch.randn(3, 16).half())
