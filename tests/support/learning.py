"""Prompts and checkpoints for the tests of drafters that learn."""

import random
import shutil
from pathlib import Path

import numpy as np

from foredraft.drafters.learning.examples import Example
from foredraft.drafters.learning.messages import LocalVersion, VersionName
from foredraft.drafters.learning.store import digest_of
from tests.support import language


def prompts(topic, count, seed=0):
    """Different prompts of one topic, of which about a tenth are held out."""
    rng = random.Random(f"{topic}{seed}")
    return [topic + "".join(rng.choices(language.LETTERS, k=6)) for _ in range(count)]


def example(request="a", tokens=8, width=4, is_held_out=False, reply_start=2):
    """A made-up example, all of whose features are 0."""
    features = np.zeros((tokens, width), np.int16)
    return Example(request, 0, reply_start, is_held_out, np.arange(tokens), features)


def version_in(folder, number=1):
    """A checkpoint's weights, as a replica holds them once it has fetched them."""
    file = Path(folder, "model.safetensors")
    return LocalVersion(VersionName(number, digest_of(file.read_bytes())), str(file))


def changed_copy(source, folder, change):
    """A copy of a checkpoint, whose tensors `change` has altered in place."""
    from safetensors.torch import load_file, save_file

    shutil.copytree(source, folder)
    weights = load_file(folder / "model.safetensors")
    change(weights)
    save_file(weights, folder / "model.safetensors")
    return folder


def add_noise(weights, scale=1.0):
    """At the default scale, nothing that the drafter has learnt is left."""
    import torch

    generator = torch.Generator().manual_seed(0)
    for name, weight in weights.items():
        if weight.is_floating_point() and not name.startswith(("embed_tokens", "lm_head")):
            weight += scale * torch.randn(weight.shape, generator=generator)
