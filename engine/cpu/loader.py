"""Load bfloat16 checkpoints into a float32 model without widening their linear layers on the way."""

from dataclasses import replace

import torch
from torch import nn
from vllm.config import LoadConfig, ModelConfig, VllmConfig
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from foredraft.drafters.checkpoints.in_vllm import checkpoint_of
from foredraft.engine.cpu.layers import NarrowLinearMethod, is_plain_linear, weight_of
from foredraft.engine.names import CPU_LOADER
from foredraft.kernels.cpu.operands import empty_weight


@register_model_loader(CPU_LOADER)
class NarrowLoader(DefaultModelLoader):
    """vLLM's default loader, but with bfloat16 storage for the linear layers of a bfloat16 checkpoint.

    That halves the peak memory of loading. The float32 weights that it discards were never written to.
    """

    def __init__(self, load_config: LoadConfig) -> None:
        super().__init__(replace(load_config, load_format="auto"))

    def create_model(self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = "") -> nn.Module:
        model = super().create_model(vllm_config=vllm_config, model_config=model_config, prefix=prefix)
        # Drafters that borrow from a target read weights directly while they load, and expect float32.
        is_main_model = model_config is vllm_config.model_config
        if is_main_model and _stores_only_bfloat16(vllm_config):
            for layer in filter(is_plain_linear, model.modules()):
                weight = weight_of(layer)
                weight.data = empty_weight(tuple(weight.shape), torch.bfloat16)
                layer.quant_method = NarrowLinearMethod()  # type: ignore[assignment]
        return model


def _stores_only_bfloat16(vllm_config: VllmConfig) -> bool:
    checkpoint = checkpoint_of(vllm_config, vllm_config.model_config)
    return checkpoint.weights_by_dtype().keys() == {"BF16"}
