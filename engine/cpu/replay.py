"""Replay a model's forward pass for batch shapes that recur.

Relies on the model runner keeping a step's inputs in fixed buffers, as it does for GPU graphs. Their
addresses are part of a capture's key, so an input that moves is only a miss. The number of requests is not
part of it, since trimmed proposals pair almost any number of tokens with any number of requests.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import partial
from typing import NamedTuple, TypeVar

from torch import Tensor
from vllm.forward_context import get_forward_context

from foredraft.engine.cpu.attention import LONGEST_DECODE
from foredraft.kernels.cpu.attention import PagedBatch
from foredraft.kernels.cpu.capture import Capture

_MOST_TOKENS = 48  # past this the arithmetic hides the interpreter
_MOST_CAPTURES = 128
_MOST_SHAPES_SEEN = 4096

_Item = TypeVar("_Item")


class _Recording(NamedTuple):
    """A captured call, and the batches that its attention layers were given."""

    capture: Capture[object]
    batches: list[PagedBatch]

    def replay(self) -> object:
        for recorded, current in zip(self.batches, _current_batches(), strict=True):
            recorded.resize_like(current)
        return self.capture.replay()


class ReplayedForward:
    """A model's `forward` that captures each small batch the second time, and replays it from then on.

    A capture costs several calls, which a shape that never comes again would not repay. It keeps the captures
    that were used most recently. Once one is not replayable, it only calls `forward`.
    """

    def __init__(self, forward: Callable[..., object]) -> None:
        self._forward = forward
        self._captures: OrderedDict[Hashable, _Recording] = OrderedDict()
        self._seen_once: set[Hashable] = set()
        self._replayable = True

    def __call__(self, *args: object, **inputs: object) -> object:
        key = None
        if self._replayable and not args:
            key = _capture_key(inputs)
        if key is None:
            return self._forward(*args, **inputs)
        if key in self._captures:
            self._captures.move_to_end(key)
            return self._captures[key].replay()
        if key not in self._seen_once:
            if len(self._seen_once) >= _MOST_SHAPES_SEEN:
                self._seen_once.clear()
            self._seen_once.add(key)
            return self._forward(**inputs)
        self._seen_once.remove(key)
        capture = Capture(partial(self._forward, **inputs))
        self._replayable = capture.replayable
        self._captures[key] = _Recording(capture, _current_batches())
        if len(self._captures) > _MOST_CAPTURES:
            self._captures.popitem(last=False)
        return capture.result


def _capture_key(inputs: Mapping[str, object]) -> Hashable | None:
    """Everything that a replay takes as fixed, or None if this call should not be captured."""
    positions = inputs["positions"]
    if not isinstance(positions, Tensor) or positions.shape[-1] > _MOST_TOKENS:
        return None
    context = get_forward_context()
    batch_by_layer = context.attn_metadata
    slots_by_layer = context.slot_mapping
    if not batch_by_layer or isinstance(batch_by_layer, list) or isinstance(slots_by_layer, list):
        return None  # a profiling run, or a batch that is split into micro-batches

    key: list[Hashable] = []
    for name, value in inputs.items():
        if isinstance(value, Tensor):
            key.append((name, _layout(value)))
        elif value is not None:
            return None
    for batch in _distinct(batch_by_layer.values()):
        if not isinstance(batch, PagedBatch) or batch.longest_query > LONGEST_DECODE:
            return None  # a prefill, whose shape rarely comes again
        key.append(batch.causal)
        key.append(_row_layout(batch.query_starts))
        key.append(_row_layout(batch.context_lengths))
        key.append(_row_layout(batch.block_table))
    for slots in _distinct(slots_by_layer.values()):
        key.append(_layout(slots))
    return tuple(key)


def _layout(tensor: Tensor) -> Hashable:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def _row_layout(tensor: Tensor) -> Hashable:
    """A tensor's layout, but for its number of rows."""
    return tensor.data_ptr(), tensor.shape[1:], tensor.stride()


def _current_batches() -> list[PagedBatch]:
    """The batches of the pass that is under way, which `_capture_key` has accepted."""
    batch_by_layer = get_forward_context().attn_metadata
    assert isinstance(batch_by_layer, dict)
    return [batch for batch in _distinct(batch_by_layer.values()) if isinstance(batch, PagedBatch)]


def _distinct(items: Iterable[_Item]) -> Iterable[_Item]:
    """Each object once, by identity. Most layers share theirs with all the others."""
    return {id(item): item for item in items}.values()
