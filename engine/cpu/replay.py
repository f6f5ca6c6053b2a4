"""Replay a model's forward pass for batch shapes that recur.

Relies on the model runner keeping a step's inputs in fixed buffers, as it does for GPU graphs. The
addresses are part of the key, so an input that moves is only a miss.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from vllm.forward_context import get_forward_context

from foredraft.kernels.cpu.attention import PagedBatch
from foredraft.kernels.cpu.capture import Capture

_LONGEST_QUERY = 18  # longer ones are prefills, whose shapes rarely come again
_MOST_TOKENS = 96  # past this the arithmetic hides the interpreter
_MOST_CAPTURES = 48


def _place(tensor: torch.Tensor) -> Hashable:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def _key(inputs: dict[str, Any]) -> Hashable | None:
    context = get_forward_context()
    if not context.attn_metadata or not all(
        v is None or isinstance(v, torch.Tensor) for v in inputs.values()
    ):
        return None
    key: list[Hashable] = [(name, _place(value)) for name, value in inputs.items() if value is not None]
    for batch in {id(batch): batch for batch in context.attn_metadata.values()}.values():
        if not isinstance(batch, PagedBatch) or batch.longest_query > _LONGEST_QUERY:
            return None
        tensors = (batch.query_starts, batch.context_lengths, batch.block_table)
        key += [batch.longest_query, batch.causal, *map(_place, tensors)]
    key += map(_place, {id(slots): slots for slots in context.slot_mapping.values()}.values())
    return tuple(key)


class ReplayedForward:
    def __init__(self, forward: Callable[..., Any]) -> None:
        self._forward = forward
        self._captures: OrderedDict[Hashable, Capture] = OrderedDict()
        self._replayable = True

    def __call__(self, *args: Any, **inputs: Any) -> Any:
        small = self._replayable and not args and inputs["positions"].shape[-1] <= _MOST_TOKENS
        if not small or (key := _key(inputs)) is None:
            return self._forward(*args, **inputs)
        if key in self._captures:
            self._captures.move_to_end(key)
            return self._captures[key].replay()
        capture = Capture(partial(self._forward, **inputs))
        self._replayable = capture.replayable
        self._captures[key] = capture
        if len(self._captures) > _MOST_CAPTURES:
            self._captures.popitem(last=False)
        return capture.result
