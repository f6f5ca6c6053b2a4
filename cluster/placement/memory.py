"""How a GPU's memory divides between weights and the KV cache. These are estimates for planning."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from foredraft.cluster.placement.paging import PagedCache

_GIB = 1 << 30
_HALF_BYTES = 2  # of a 16-bit float
_COUNT_BYTES = 4  # of a 32-bit integer

UTILISATION = 0.9  # the part of a GPU, or of a share of one, that vLLM may use
RESERVED_BYTES = 3 * _GIB  # for the runtime, graphs, and a target's activations
MOST_LOOKUP_TOKENS = 1 << 27  # of all requests, that a lookup keeps on a GPU; they take 512 MiB
DRIVER_BYTES = 1 * _GIB  # the part of that reserve which PyTorch's allocator does not see
BACKLOG_PASSES = 4  # how many passes' worth of features may wait in a drafter's memory


@dataclass(frozen=True)
class ModelSize:
    """The main dimensions of a model. `layers.py` reads what each of its layers really keeps."""

    weight_bytes: int
    layers: int
    kv_heads: int
    head_bytes: int  # one token's key and value, for one head of one layer
    heads: int
    context: int  # in tokens, or 0 if the model does not say
    vocab: int = 0
    row_bytes: int = 0  # one token's activations, at the widest point of a layer

    @classmethod
    def from_config(cls, text: Mapping[str, Any], weight_bytes: int) -> "ModelSize":
        """Read the dimensions from `text`, the decoder's part of a `config.json`.

        The cache is taken to hold 16-bit floats, and every layer counts as full attention.
        """
        layers = text["num_hidden_layers"]
        heads = text["num_attention_heads"]
        hidden_size = text.get("hidden_size", 0)
        mlp_width = text.get("intermediate_size")
        if not isinstance(mlp_width, int):  # It is absent, or there is one for each layer.
            mlp_width = 4 * hidden_size
        row_width = 3 * mlp_width + 6 * hidden_size

        latent_rank = text.get("kv_lora_rank")
        if latent_rank:
            # Latent attention caches one vector for each token, and every rank keeps all of it.
            kv_heads = 1
            head_width = latent_rank + text.get("qk_rope_head_dim", 0)
        else:
            kv_heads = text.get("num_key_value_heads") or heads
            head_size = text.get("head_dim") or text["hidden_size"] // heads
            head_width = 2 * head_size  # a key and a value

        return cls(
            weight_bytes=weight_bytes,
            layers=layers,
            kv_heads=kv_heads,
            head_bytes=head_width * _HALF_BYTES,
            heads=heads,
            context=text.get("max_position_embeddings") or 0,
            vocab=text.get("vocab_size") or 0,
            row_bytes=row_width * _HALF_BYTES,
        )

    def token_bytes(self, ranks: int) -> int:
        """Return the cache that one token takes on one rank.

        With fewer KV heads than ranks, each rank keeps a copy of one head.
        """
        heads_per_rank = max(self.kv_heads // ranks, 1)
        return self.layers * heads_per_rank * self.head_bytes


@dataclass(frozen=True)
class MemorySplit:
    """One replica's use of one GPU."""

    weight_bytes: int
    kv_bytes: int  # negative, by what is lacking, if the weights or a cache of a fixed size do not fit
    kv_tokens: int  # the size that vLLM logs, which is that of one data-parallel engine's cache
    cache: PagedCache | None = field(default=None, repr=False, compare=False)  # every plan gives one

    def requests_that_fit(self, tokens: int) -> int:
        """Return how many requests of `tokens`, prompt and reply together, the whole replica holds at once.

        It counts only the cache, and neither `max_num_seqs` nor `max_model_len`.
        """
        if tokens < 1:
            raise ValueError(f"a request has at least 1 token, not {tokens}")
        if self.cache is None:
            return self.kv_tokens // tokens
        return self.cache.requests_that_fit(tokens)


@dataclass(frozen=True)
class DraftPass:
    """The largest forward pass of a Drafter replica."""

    requests: int
    tokens: int
    logit_rows: int  # that exist at once: a row for each request, or for each draft of a block drafter
    feature_width: int  # of one token's hidden states, as they arrive from the target

    def reserve(self, drafter: ModelSize) -> int:
        """Return the bytes that the replica needs beside its weights and its KV cache."""
        # The logits exist twice, since a copy of them is scaled or widened.
        logits = 2 * self.logit_rows * drafter.vocab * _HALF_BYTES
        # vLLM's sampler counts each request's tokens, for penalties.
        token_counts = self.requests * drafter.vocab * _COUNT_BYTES
        activations = self.tokens * drafter.row_bytes
        # Beside the features that wait, those of the running pass exist twice.
        features = (BACKLOG_PASSES + 2) * self.tokens * self.feature_width * _HALF_BYTES
        return RESERVED_BYTES + logits + token_counts + activations + features


def cache_budget(
    gpu_bytes: float, weight_bytes: int, utilisation: float = UTILISATION, reserved: int = RESERVED_BYTES
) -> int:
    """Return the bytes of one GPU that are left for the KV cache, which is negative if there are too few."""
    return int(gpu_bytes * utilisation) - weight_bytes - reserved


def cache_room(
    gpu_bytes: float, weight_bytes: int, utilisation: float, fixed_bytes: int, reserved: int
) -> int:
    """Return the size of one GPU's KV cache, which is negative by what is lacking if it does not fit.

    `fixed_bytes` is a fixed size for the cache, or 0 for all that is left. It ignores `utilisation`.
    """
    if not fixed_bytes:
        return cache_budget(gpu_bytes, weight_bytes, utilisation=utilisation, reserved=reserved)
    available = cache_budget(gpu_bytes, weight_bytes, utilisation=1, reserved=reserved)
    return fixed_bytes if fixed_bytes <= available else available - fixed_bytes


def divide(
    models: list[ModelSize],
    gpu_bytes: float,
    ranks: int,
    utilisation: float,
    kv_bytes: int = 0,
    reserved: int = RESERVED_BYTES,
) -> MemorySplit:
    """Divide one GPU between the weights and the KV caches of the models that a replica runs on `ranks`.

    It takes every layer as 16-bit full attention, and remains for programs that call it. Plans use
    `engine/launch/target_memory.py`. `kv_bytes` is a fixed size for the cache, or 0 for all that is left.
    """
    weight_bytes = sum(model.weight_bytes for model in models) // ranks
    cache_bytes = cache_room(gpu_bytes, weight_bytes, utilisation, kv_bytes, reserved)
    token_bytes = sum(model.token_bytes(ranks) for model in models)
    return MemorySplit(weight_bytes, cache_bytes, kv_tokens=max(cache_bytes, 0) // token_bytes)
