"""Find a checkpoint from inside an engine, which has vLLM's configuration and not Foredraft's."""

from typing import TYPE_CHECKING

from foredraft.drafters.checkpoints.checkpoint import Checkpoint

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig


def checkpoint_of(vllm_config: "VllmConfig", model_config: "ModelConfig") -> Checkpoint:
    """Return the checkpoint behind one of the engine's models, which is its target or its drafter."""
    is_target = model_config is vllm_config.model_config
    token = vllm_config.model_config.hf_token  # or True, for the token of the last login
    return Checkpoint(
        key="model" if is_target else "speculation.model",
        name=model_config.model,
        revision=model_config.revision,
        cache_dir=vllm_config.load_config.download_dir,
        token=token if isinstance(token, str) else None,
    )
