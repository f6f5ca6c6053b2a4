"""Graph capture and replay: the captured call is stored, and run again on the same buffers."""

import contextlib
from collections import Counter
from functools import partial
from types import SimpleNamespace

import torch
from vllm.platforms import current_platform
from vllm.v1.worker.gpu import cudagraph_utils

from foredraft.engine.cpu.attention import PagedBuilder

# Graphs by their owner, which is "target" or "drafter".
captured = Counter()
replayed = Counter()
_capturing = []


class Graph:
    """A stored call. It keeps the attention metadata and the sizes of its capture, as a real graph does."""

    def record(self, owner, call):
        self._owner = owner
        self._call = call
        captured[owner] += 1

    def replay(self):
        replayed[self._owner] += 1
        self._call()


@contextlib.contextmanager
def _capture_into(graph, *_, **__):
    _capturing.append(graph)
    try:
        yield
    finally:
        _capturing.pop()


def _recording(capture):
    def capture_calls(manager, create_forward, *args, **kwargs):
        owner = "target" if isinstance(manager, cudagraph_utils.ModelCudaGraphManager) else "drafter"

        def run_or_record(forward, mode):
            if _capturing:  # a capture computes nothing
                _capturing[-1].record(owner, partial(forward, mode))
            else:
                forward(mode)

        capture(manager, lambda shape: partial(run_or_record, create_forward(shape)), *args, **kwargs)

    return capture_calls


def install(fuses_draft_steps):
    torch.cuda.CUDAGraph = Graph
    torch.cuda.graph = _capture_into
    cudagraph_utils.CudaGraphManager.capture = _recording(cudagraph_utils.CudaGraphManager.capture)
    cudagraph_utils.graph_capture = lambda *_: contextlib.nullcontext(SimpleNamespace(stream=None))
    cudagraph_utils.current_stream = lambda: None
    cudagraph_utils.tqdm = lambda shapes, **_: shapes
    type(current_platform).get_global_graph_pool = lambda _: (0, 1)
    PagedBuilder.supports_draft_decode_metadata_update = fuses_draft_steps
    PagedBuilder.update_draft_decode_metadata = lambda builder, metadata: None
