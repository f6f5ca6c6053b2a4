"""How a GPU's memory divides between weights and the KV cache. These are estimates for planning."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

UTILISATION = 0.9  # of a GPU, or of a share of one, that vLLM may use
RESERVED_BYTES = 3 << 30  # activations, graphs and the runtime


@dataclass(frozen=True)
class ModelSize:
    weight_bytes: int
    layers: int
    kv_heads: int
    head_bytes: int  # one token's key and value, for one head of one layer
    heads: int
    context: int

    @classmethod
    def from_config(cls, text: Mapping[str, Any], weight_bytes: int) -> "ModelSize":
        """From a decoder's configuration, for a 16-bit cache. Every layer counts as full attention."""
        layers, heads = text["num_hidden_layers"], text["num_attention_heads"]
        limits = (heads, text.get("max_position_embeddings") or 0)
        if rank := text.get("kv_lora_rank"):  # latent attention: one vector a token, on every rank
            return cls(weight_bytes, layers, 1, 2 * (rank + text.get("qk_rope_head_dim", 0)), *limits)
        head_size = text.get("head_dim") or text["hidden_size"] // heads
        return cls(weight_bytes, layers, text.get("num_key_value_heads") or heads, 4 * head_size, *limits)

    def token_bytes(self, ranks: int) -> int:
        """On one rank. With fewer heads than ranks, each rank keeps a copy of one."""
        return self.layers * max(self.kv_heads // ranks, 1) * self.head_bytes


@dataclass(frozen=True)
class Memory:
    """One replica's use of one GPU."""

    weight_bytes: int
    kv_bytes: int  # negative if the weights do not fit
    kv_tokens: int


def cache_budget(gpu_bytes: float, weight_bytes: int, utilisation: float = UTILISATION) -> int:
    return int(gpu_bytes * utilisation) - weight_bytes - RESERVED_BYTES


def divide(
    models: list[ModelSize], gpu_bytes: float, ranks: int, utilisation: float, kv_bytes: int = 0
) -> Memory:
    """`kv_bytes` is a fixed cache size, or 0 for all that is left."""
    weights = sum(model.weight_bytes for model in models) // ranks
    spare = cache_budget(gpu_bytes, weights, 1 if kv_bytes else utilisation)
    kv_bytes = (kv_bytes if kv_bytes <= spare else spare - kv_bytes) if kv_bytes else spare
    return Memory(weights, kv_bytes, max(kv_bytes, 0) // sum(model.token_bytes(ranks) for model in models))
