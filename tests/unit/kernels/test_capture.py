"""Recording the CPU's kernel launches, and replaying them."""

import torch

from foredraft.kernels.cpu import linear, pointwise
from foredraft.kernels.cpu.capture import Capture


def test_a_replay_computes_on_the_new_contents_of_the_same_inputs():
    embeddings = torch.randn(10, 64)
    norm_weight = torch.randn(64)
    bias = torch.randn(128)
    layers = [linear.PackedLinear(torch.randn(128, 64) / 8) for _ in range(4)]
    token_ids = torch.tensor([1, 2, 3])

    def forward():
        x = torch.nn.functional.embedding(token_ids, embeddings)
        for layer in layers:
            normed = pointwise.rms_norm(x, norm_weight, 1e-5)
            x = pointwise.swiglu(layer(normed, bias))
        return x

    capture = Capture(forward)
    first_result = capture.result.clone()
    token_ids.copy_(torch.tensor([7, 8, 9]))
    assert capture.replayable
    assert torch.equal(capture.replay(), forward())
    assert not torch.equal(capture.result, first_result)


def test_a_function_that_looks_at_its_data_is_not_replayable():
    x = torch.ones(1, 4)

    def forward():
        if x[0, 0].item() > 0:
            return pointwise.swiglu(x)
        return x

    assert not Capture(forward).replayable
