"""The CPU's linear layer."""

import pytest
import torch

from foredraft.kernels.cpu import linear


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


def test_a_linear_row_has_the_same_bits_in_any_batch():
    layer = linear.PackedLinear(torch.randn(352, 700).bfloat16())
    x = torch.randn(40, 700)
    alone = torch.cat([layer(row[None]) for row in x])
    for rows in (2, 5, 7, 13, 40):
        assert torch.equal(layer(x[:rows]), alone[:rows])


def test_linear_takes_batched_and_strided_input():
    weight = torch.randn(40, 16)
    x = torch.randn(2, 3, 32)[..., ::2]
    torch.testing.assert_close(linear.PackedLinear(weight)(x), linear.reference(x, weight))


def test_linear_refuses_input_that_is_not_float32():
    layer = linear.PackedLinear(torch.randn(40, 16))
    with pytest.raises(ValueError, match="expected float32"):
        layer(torch.randn(3, 16).half())
