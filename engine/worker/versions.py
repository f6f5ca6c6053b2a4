"""Change a target's drafter to another version between two steps, on all of its ranks or on none.

Ranks with different drafters could verify different tokens, so they agree after each stage.
"""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, cast

import torch.distributed
from torch import Tensor
from vllm.distributed import get_tp_group

from foredraft.drafters.hosting.swapping import read_version, room_to_swap, swap_weights
from foredraft.engine.worker.remote import RemoteSpeculator

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker

    from foredraft.engine.worker.runner import TargetRunner

logger = logging.getLogger(__name__)


def change_version(worker: "Worker", file: str | None, key: int, present_file: str | None) -> str | None:
    """Take the version in `file`, or without one the first. Return why not, if the present one has stayed.

    Raises `RuntimeError` if that could not be put back either, so that the engine must not go on.
    """
    weights: dict[str, Tensor] = {}
    failure = _on_every_rank(lambda: weights.update(read_version(worker.vllm_config, file)))
    if failure is not None:
        return failure

    speculator = cast("TargetRunner", worker.model_runner).speculator
    if isinstance(speculator, RemoteSpeculator):
        return _on_every_rank(partial(speculator.use_version, weights, key))

    with ExitStack() as room:
        failure = _on_every_rank(lambda: room.enter_context(room_to_swap(worker)))
        if failure is not None:
            return failure
        failure = _on_every_rank(partial(swap_weights, worker, weights))
        if failure is not None:
            _put_back(worker, present_file)
    return failure


def _put_back(worker: "Worker", file: str | None) -> None:
    failure = _on_every_rank(lambda: swap_weights(worker, read_version(worker.vllm_config, file)))
    if failure is not None:
        raise RuntimeError(f"the drafter is half loaded: {failure}")


def _on_every_rank(stage: Callable[[], object]) -> str | None:
    """Run a stage here, and return the cause of the first rank's failure in it, if any failed."""
    failure = None
    try:
        stage()
    except Exception as error:
        logger.warning("Could not change the drafter's version.", exc_info=True)
        failure = str(error) or type(error).__name__
    group = get_tp_group()
    failures: list[str | None] = [failure] * group.world_size
    if group.world_size > 1:
        torch.distributed.all_gather_object(failures, failure, group=group.cpu_group)
    return next(filter(None, failures), None)
