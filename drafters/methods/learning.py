"""The checks of a pair whose drafter is to be trained."""

import math
from collections.abc import Iterator

from foredraft.cluster.policies.gate import LEAST_HELD_OUT_REQUESTS
from foredraft.drafters.checkpoints.drafter_config import layers_read
from foredraft.drafters.checkpoints.pair import BORROWABLE_PARTS, Pair, borrowable
from foredraft.drafters.methods.checks import UNQUANTISED_DTYPES
from foredraft.drafters.methods.method import Advice
from foredraft.drafters.training_packages import require_training_packages

_TRAINABLE_LAYERS = ("llama", "qwen3")  # as `speculators` has them
_FROM_NOTHING = "remove it to start from nothing"


def training_packages(pair: Pair) -> Iterator[str]:
    """Check that `speculators` is installed."""
    require_training_packages()
    yield from ()


def trainable_drafter(pair: Pair) -> Iterator[str]:
    """Check that the model of `speculators` can compute what the drafter does."""
    drafter = pair.drafter
    cause = None
    layer_type = drafter.text.get("model_type")
    if layer_type not in _TRAINABLE_LAYERS:
        cause = f"its layer is of the type {layer_type}, and not {' or '.join(_TRAINABLE_LAYERS)}"
    elif drafter.quantisation:
        cause = "its weights are quantised"
    elif drafter.setting("use_aux_hidden_state") is False:
        cause = "it reads only the target's last hidden state"
    elif drafter.number("hidden_size") != pair.target.number("hidden_size"):
        cause = "it is not as wide as its target"
    if cause is not None:
        yield f"{drafter.key}: this drafter cannot be trained, since {cause}; {_FROM_NOTHING}"


def frozen_tensors(pair: Pair) -> Iterator[str]:
    """Check that the trainer can read the target's embedding and its head."""
    for part in BORROWABLE_PARTS:
        name = borrowable(part, pair.target.tensors)
        if name is None:
            yield f"model: training needs its {part}, which is absent"
        elif pair.target.tensors[name].dtype not in UNQUANTISED_DTYPES:
            yield f"model: training needs its {part}, which is quantised; use a checkpoint in which it is not"


def buffer_size(pair: Pair) -> Iterator[str]:
    """Check that the trainer's buffer could hold the gate's requests, and as many to train on."""
    learning = pair.config.learning
    assert learning is not None
    layers = len(layers_read(pair)) + 1
    request_megabytes = learning.request_tokens * layers * pair.target.number("hidden_size") * 2 / 1e6
    needed = math.ceil(2 * max(LEAST_HELD_OUT_REQUESTS, learning.trainer.workers) * request_megabytes)
    if learning.buffer_megabytes < needed:
        yield Advice(
            f"learning.buffer_megabytes: a long request takes {request_megabytes:,.0f} MB, so on such "
            f"traffic no candidate could be judged; raise it to {needed:,}, or lower request_tokens"
        )


LEARNING_CHECKS = (training_packages, trainable_drafter, frozen_tensors, buffer_size)
