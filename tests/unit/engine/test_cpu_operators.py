"""The CPU platform's forms of the native operators that vLLM calls directly."""

import os
from unittest.mock import patch

import pytest
import torch

from foredraft.engine.plugins import cpu_environment

pytestmark = pytest.mark.engine


@pytest.fixture
def operators():
    torch.manual_seed(0)
    with patch.dict(os.environ, cpu_environment(1)):
        from foredraft.engine.cpu import operators

        yield operators


@pytest.mark.parametrize("is_neox", [True, False])
def test_rotary_embedding_matches_vllms_reference_form(operators, is_neox):
    from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

    head_size = 32
    rotary_size = 16
    positions = torch.randint(50, (7,))
    table = torch.randn(50, rotary_size)
    query = torch.randn(7, 2 * head_size)
    key = torch.randn(7, head_size)
    expected = RotaryEmbedding.forward_static(
        positions, query.clone(), key.clone(), head_size, rotary_size, table, is_neox
    )

    lone_query = query.clone()
    operators.rotary_embedding(positions, lone_query, None, head_size, table, is_neox)
    operators.rotary_embedding(positions, query, key, head_size, table, is_neox)
    torch.testing.assert_close((query, key), expected)
    assert torch.equal(lone_query, query)


def test_rms_norm_gives_each_layer_its_own_row_of_weights(operators):
    keys = torch.randn(2, 7, 3, 32)  # [layers, tokens, heads, head_size]
    weights = torch.randn(2, 32)
    out = torch.empty_like(keys)
    operators.rms_norm(out, keys, weights, 1e-6)
    mean_square = keys[1].square().mean(-1, keepdim=True)
    torch.testing.assert_close(out[1], keys[1] * (mean_square + 1e-6).rsqrt() * weights[1])
