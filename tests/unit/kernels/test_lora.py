"""The kernel that multiplies each row by its own adapter's matrix."""

import pytest
import torch

from foredraft.kernels.cpu import lora

SLOTS = torch.tensor([2, -1, 0, 0, 1, -1, 2])


def operands(width, depth):
    torch.manual_seed(0)
    return torch.randn(len(SLOTS), width + 5), torch.randn(len(SLOTS), depth), torch.randn(3, width, depth)


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize(("width", "depth"), [(1, 1), (16, 2050), (2500, 16)])
def test_it_writes_only_its_columns_of_the_rows_that_have_an_adapter(width, depth, adds):
    out, x, matrices = operands(width, depth)
    expected = out.clone()
    lora.reference(expected[:, 2:-3], x, matrices, SLOTS, adds)
    lora.multiply(out[:, 2:-3], x, matrices, SLOTS, adds)
    torch.testing.assert_close(out, expected, atol=1e-3, rtol=1e-4)


def test_a_row_has_the_same_bits_alone_as_in_a_batch():
    _, x, matrices = operands(16, 2050)
    together = torch.zeros(len(x), 16)
    alone = torch.zeros(1, 16)
    lora.multiply(together, x, matrices, SLOTS, adds=False)
    lora.multiply(alone, x[3:4], matrices, SLOTS[3:], adds=False)
    assert torch.equal(alone[0], together[3])


def test_more_rows_than_slots_are_refused():
    out, x, matrices = operands(4, 8)
    with pytest.raises(ValueError, match="do not fit"):
        lora.multiply(out[:, :4], x, matrices, SLOTS[:-1], adds=True)
