"""A worker that takes its drafter's linear layers for quantised ones, and so has vLLM reload each of them."""

import torch
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader.reload import layerwise

from foredraft.drafters.hosting import swapping
from tests.engines.spy import SpyWorker


class ReloadingWorker(SpyWorker):
    """A stand-in for a drafter in fp8, which can also run out of memory in the middle of a reload."""

    def load_model(self, *args, **kwargs):
        super().load_model(*args, **kwargs)
        swapping.is_quantised = lambda layer: isinstance(layer, LinearBase)

    def drafter_addresses(self):
        drafter = self.model_runner.get_draft_model()
        return {name: parameter.data_ptr() for name, parameter in drafter.named_parameters()}

    def fail_once_on_the_last_rank(self):
        materialise = layerwise.materialize_layer
        layers = 0

        def fail_at_the_third_layer(layer, info):
            nonlocal layers
            layers += 1
            if layers == 3:
                raise torch.OutOfMemoryError("out of memory")
            materialise(layer, info)

        if get_tp_group().is_last_rank:
            layerwise.materialize_layer = fail_at_the_third_layer
