"""The checkpoint behind one of the models in vLLM's configuration."""

from typing import Any

from foredraft.drafters.checkpoints.checkpoint import Checkpoint


def checkpoint_of(vllm_config: Any, model_config: Any) -> Checkpoint:
    key = "model" if model_config is vllm_config.model_config else "speculation.model"
    token = vllm_config.model_config.hf_token
    access = (vllm_config.load_config.download_dir, token if isinstance(token, str) else None)
    return Checkpoint(key, model_config.model, model_config.revision, *access)
