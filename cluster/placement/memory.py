"""How a GPU's memory divides between weights and the KV cache. These are estimates for planning."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

UTILISATION = 0.9  # of a GPU, or of a share of one, that vLLM may use
RESERVED_BYTES = 3 << 30  # the runtime, graphs, and a target's activations
DRIVER_BYTES = 1 << 30  # the part of that which PyTorch's allocator does not see
BACKLOG_PASSES = 4  # how many passes' worth of features may wait in a drafter's memory


@dataclass(frozen=True)
class ModelSize:
    weight_bytes: int
    layers: int
    kv_heads: int
    head_bytes: int  # one token's key and value, for one head of one layer
    heads: int
    context: int
    vocab: int = 0
    row_bytes: int = 0  # one token's activations, at the widest point of a layer

    @classmethod
    def from_config(cls, text: Mapping[str, Any], weight_bytes: int) -> "ModelSize":
        """From a decoder's configuration, for a 16-bit cache. Every layer counts as full attention."""
        layers, heads = text["num_hidden_layers"], text["num_attention_heads"]
        hidden = text.get("hidden_size", 0)
        mlp_width = text.get("intermediate_size")
        if not isinstance(mlp_width, int):  # absent, or one for each layer
            mlp_width = 4 * hidden
        row_bytes = 2 * (3 * mlp_width + 6 * hidden)
        limits = (heads, text.get("max_position_embeddings") or 0, text.get("vocab_size") or 0, row_bytes)
        if rank := text.get("kv_lora_rank"):  # latent attention: one vector a token, on every rank
            return cls(weight_bytes, layers, 1, 2 * (rank + text.get("qk_rope_head_dim", 0)), *limits)
        head_size = text.get("head_dim") or text["hidden_size"] // heads
        return cls(weight_bytes, layers, text.get("num_key_value_heads") or heads, 4 * head_size, *limits)

    def token_bytes(self, ranks: int) -> int:
        """On one rank. With fewer heads than ranks, each rank keeps a copy of one."""
        return self.layers * max(self.kv_heads // ranks, 1) * self.head_bytes


@dataclass(frozen=True)
class MemorySplit:
    """One replica's use of one GPU."""

    weight_bytes: int
    kv_bytes: int  # negative if the weights do not fit
    kv_tokens: int


@dataclass(frozen=True)
class DraftPass:
    """The largest forward pass of a Drafter replica."""

    requests: int
    tokens: int
    logit_rows: int  # that exist at once: a row for each request, or for each draft of a block drafter
    feature_width: int  # of a token, as it arrives from the target

    def reserve(self, drafter: ModelSize) -> int:
        """The bytes that it needs beside its weights and its KV cache."""
        logits = 2 * self.logit_rows * drafter.vocab * 2  # 16 bits, and a copy that is scaled or widened
        token_counts = self.requests * drafter.vocab * 4  # vLLM's sampler keeps them, for penalties
        activations = self.tokens * drafter.row_bytes
        features = (BACKLOG_PASSES + 2) * self.tokens * self.feature_width * 2  # and this pass's, twice
        return RESERVED_BYTES + logits + token_counts + activations + features


def cache_budget(
    gpu_bytes: float, weight_bytes: int, utilisation: float = UTILISATION, reserved: int = RESERVED_BYTES
) -> int:
    return int(gpu_bytes * utilisation) - weight_bytes - reserved


def divide(
    models: list[ModelSize],
    gpu_bytes: float,
    ranks: int,
    utilisation: float,
    kv_bytes: int = 0,
    reserved: int = RESERVED_BYTES,
) -> MemorySplit:
    """`kv_bytes` is a fixed cache size, or 0 for all that is left."""
    weights = sum(model.weight_bytes for model in models) // ranks
    spare = cache_budget(gpu_bytes, weights, 1 if kv_bytes else utilisation, reserved)
    kv_bytes = (kv_bytes if kv_bytes <= spare else spare - kv_bytes) if kv_bytes else spare
    return MemorySplit(
        weights, kv_bytes, max(kv_bytes, 0) // sum(model.token_bytes(ranks) for model in models)
    )
