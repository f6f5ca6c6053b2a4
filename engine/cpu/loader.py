"""Load bfloat16 checkpoints into a float32 model without widening their linear layers on the way."""

from dataclasses import replace
from typing import Any

import torch
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from foredraft.drafters.checkpoints.in_vllm import checkpoint_of
from foredraft.engine.cpu.layers import NarrowLinearMethod, is_plain_linear
from foredraft.engine.names import CPU_LOADER
from foredraft.kernels.cpu.linear import empty_weight


def _stores_bfloat16(vllm_config: Any) -> bool:
    return checkpoint_of(vllm_config, vllm_config.model_config).weights_by_dtype().keys() == {"BF16"}


@register_model_loader(CPU_LOADER)
class NarrowLoader(DefaultModelLoader):
    """Halves the peak memory of loading. The float32 weights that it discards were never written to."""

    def __init__(self, load_config: Any) -> None:
        super().__init__(replace(load_config, load_format="auto"))

    def create_model(self, vllm_config: Any, model_config: Any, **options: Any) -> Any:
        model = super().create_model(vllm_config=vllm_config, model_config=model_config, **options)
        # Drafters that borrow from a target read weights directly while they load, and expect float32.
        if model_config is vllm_config.model_config and _stores_bfloat16(vllm_config):
            for layer in filter(is_plain_linear, model.modules()):
                layer.weight.data = empty_weight(tuple(layer.weight.shape), torch.bfloat16)
                layer.quant_method = NarrowLinearMethod()
        return model
