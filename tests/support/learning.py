"""Prompts and checkpoints for the tests of drafters that learn."""

import random
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.support import language


def prompts(topic, count, seed=0):
    """Different prompts of one topic, of which about a tenth are held out."""
    rng = random.Random(f"{topic}{seed}")
    return [topic + "".join(rng.choices(language.LETTERS, k=6)) for _ in range(count)]


def changed_copy(source, folder, change):
    """A copy of a checkpoint, whose tensors `change` has altered in place."""
    shutil.copytree(source, folder)
    weights = load_file(folder / "model.safetensors")
    change(weights)
    save_file(weights, folder / "model.safetensors")
    return folder


def add_noise(weights, scale=1.0):
    """At the default scale, nothing that the drafter has learnt is left."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in weights.items():
        if weight.is_floating_point() and not name.startswith(("embed_tokens", "lm_head")):
            weight += scale * torch.randn(weight.shape, generator=generator)
