"""A version's weights: their names, and what must hold of them before a drafter takes them."""

from collections.abc import Mapping

import torch
from torch import Tensor

Weights = dict[str, Tensor]  # by the names that `speculators` gives them

NEVER_CHANGED = "embed_tokens.weight"  # it is the target's, or stays as the first drafter had it
_UNUSED_IN_SERVING = {"t2d", NEVER_CHANGED}


def plain_name(name: str) -> str:
    """Return a tensor's name in the format of `speculators`, whichever library wrote it."""
    return name.removeprefix("model.").replace("midlayer.", "layers.0.")


def check_weights(weights: Mapping[str, Tensor], like: Mapping[str, Tensor], vocab: int) -> None:
    """Raise `ValueError` unless `weights` can take the place of those that they should be `like`."""
    differing = (weights.keys() ^ like.keys()) - _UNUSED_IN_SERVING
    if differing:
        name = min(differing)
        raise ValueError(f"it {'lacks' if name in like else 'has an unknown'} tensor {name}")
    for name in like.keys() - _UNUSED_IN_SERVING:
        tensor = weights[name]
        if tensor.shape != like[name].shape:
            raise ValueError(f"its {name} is {list(tensor.shape)}, not {list(like[name].shape)}")
        if tensor.is_floating_point() and not is_finite(tensor):
            raise ValueError(f"its {name} holds a value that is not a number")

    # An id outside the vocabulary would fault the device, and with it the target.
    if "d2t" in weights:
        ids = drafted_ids(weights["d2t"])
        if int(ids.min()) < 0 or int(ids.max()) >= vocab:
            raise ValueError("its d2t names a token outside the target's vocabulary")


def is_finite(tensor: Tensor) -> bool:
    """Return whether every value is a number. The extremes tell, and take no copy of the tensor to find."""
    return bool(torch.stack(tensor.aminmax()).isfinite().all())


def drafted_ids(d2t: Tensor) -> Tensor:  # [draft vocabulary]
    """Return the target's id of each token that a drafter can propose. `d2t` holds their offsets."""
    return d2t + torch.arange(len(d2t), device=d2t.device)
