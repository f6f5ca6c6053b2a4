"""Reading a checkpoint's tensors and size from its safetensors headers."""

import json
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from foredraft.cluster.errors import DeployError
from foredraft.drafters.checkpoints.checkpoint import PICKLE, Checkpoint
from foredraft.drafters.checkpoints.sizes import drafter_size
from tests.support import published
from tests.support.pair_copy import PairCopy

GIB = 1 << 30


@pytest.fixture
def checkpoint(tmp_path):
    """A checkpoint in `tmp_path` that has no weights yet."""
    return Checkpoint("model", published.save(published.QWEN3_8B, tmp_path))


def write_index(folder, weight_map):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def test_each_tensor_has_its_file_type_and_shape(checkpoint, tmp_path):
    weights = {"a": np.zeros((2, 3), np.float32), "b": np.zeros(5, np.int64), "c": np.zeros(7, np.bool_)}
    save_file(weights, tmp_path / "model.safetensors", metadata={"format": "pt"})
    assert checkpoint.tensors == {
        "a": ("model.safetensors", "F32", (2, 3)),
        "b": ("model.safetensors", "I64", (5,)),
        "c": ("model.safetensors", "BOOL", (7,)),
    }
    assert checkpoint.weight_bytes() == 6 * 2 + 5 * 8 + 7  # float32 is loaded as 16 bits


def test_shards_far_larger_than_memory_are_read_without_pytorch(checkpoint, tmp_path):
    weight_map = {f"tensor{index}": f"{index}.safetensors" for index in range(64)}
    for name, file in weight_map.items():
        published.write_zeros(tmp_path / file, {name: [8, GIB]})
    write_index(tmp_path, weight_map)
    program = (
        "import sys; from foredraft.drafters.checkpoints.checkpoint import Checkpoint; "
        "print(Checkpoint('model', sys.argv[1]).weight_bytes(), 'torch' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, checkpoint.name], text=True)
    assert printed.split() == [str(64 * 16 * GIB), "False"]


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda data: b"", id="empty"),
        pytest.param(lambda data: data[:20], id="cut in the header"),
        pytest.param(lambda data: data[:-1], id="cut in the values"),
        pytest.param(lambda data: data.replace(b"{", b"["), id="not JSON"),
        pytest.param(lambda data: b"version https://git-lfs.github.com/spec/v1\n", id="a Git LFS pointer"),
    ],
)
def test_a_damaged_file_is_named_with_its_key(checkpoint, tmp_path, damage):
    path = tmp_path / "model.safetensors"
    published.write_zeros(path, {"a": [4]})
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(DeployError) as raised:
        _ = checkpoint.tensors
    assert str(raised.value) == f"model: {path} is cut short or damaged; download it again"


def test_a_tensor_that_only_the_index_has_is_named(checkpoint, tmp_path):
    published.write_zeros(tmp_path / "1.safetensors", {"a": [4]})
    write_index(tmp_path, {"a": "1.safetensors", "b": "1.safetensors"})
    with pytest.raises(DeployError, match="its index lists b, which no file holds"):
        _ = checkpoint.tensors


def test_a_head_that_borrows_from_a_pickled_target_has_no_known_size(tmp_path):
    pair = PairCopy(tmp_path, "dflash").remove_tensors("embed_tokens")
    (tmp_path / "target/model.safetensors").rename(tmp_path / "target" / PICKLE)
    assert drafter_size(pair.open()) is None
