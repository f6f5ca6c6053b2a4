"""The CPU's RMS norm, SwiGLU and rotary embedding."""

import pytest
import torch

from foredraft.kernels.cpu import pointwise

WIDTHS = [5, 64, 577]
EPSILON = 1e-5


def two_halves(width):
    """Two tensors [7, width] of large values, neither of them contiguous."""
    return (40 * torch.randn(7, 2 * width)).chunk(2, dim=1)


@pytest.mark.parametrize("width", WIDTHS)
def test_rms_norm_matches_pytorch(width):
    x, _ = two_halves(width)
    weight = torch.randn(width)
    expected = pointwise.rms_norm_reference(x, weight, EPSILON)
    torch.testing.assert_close(pointwise.rms_norm(x, weight, EPSILON), expected)


@pytest.mark.parametrize("width", WIDTHS)
def test_adding_a_residual_in_the_norm_gives_the_same_bits_as_adding_it_first(width):
    x, residual = two_halves(width)
    weight = torch.randn(width)
    normed, total = pointwise.add_rms_norm(x, residual, weight, EPSILON)
    assert torch.equal(total, x + residual)
    assert torch.equal(normed, pointwise.rms_norm(total, weight, EPSILON))


@pytest.mark.parametrize("width", WIDTHS)
def test_swiglu_matches_pytorch(width):
    x = 40 * torch.randn(7, 2 * width)
    torch.testing.assert_close(pointwise.swiglu(x), pointwise.swiglu_reference(x))


@pytest.mark.parametrize("rotary_size", [16, 32])
def test_rotary_embedding_matches_pytorch_and_stays_inside_its_table(rotary_size):
    head_size = 32
    x = torch.randn(6, 200)[:, 8:104]
    table = torch.randn(50, rotary_size)
    positions = torch.randint(len(table), (6,))
    for shaped in (x, x.view(6, 3, head_size)):
        expected = pointwise.rotate_reference(shaped, positions, table, head_size)
        torch.testing.assert_close(pointwise.rotate(shaped, positions, table, head_size), expected)
    assert pointwise.rotate(x, positions + len(table), table, head_size).isnan().all()
