"""vLLM's attention backend interface over `foredraft.kernels.cpu.attention`."""

from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionLayer,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
    MultipleOf,
)
from vllm.v1.kv_cache_interface import KVCacheLayout, KVCacheSpec

from foredraft.cluster.ladder import WIDEST
from foredraft.kernels.cpu.attention import BLOCK_MULTIPLE, PagedBatch, Scoring, attend, write_cache

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.config.cache import CacheDType

# The rows of a request that is not in its prefill: the widest proposal, its last token, and a drafter's next.
# Every batch allows for so many, so that one recorded pass serves any mix of lengths.
LONGEST_DECODE = WIDEST + 2


class PagedBuilder(AttentionMetadataBuilder[PagedBatch]):
    """Describes each step's batch to the attention kernel, once for all the layers that share a cache."""

    def __init__(  # abstract in the parent
        self,
        kv_cache_spec: KVCacheSpec,
        layer_names: list[str],
        vllm_config: "VllmConfig",
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> PagedBatch:
        common = common_attn_metadata
        if not isinstance(common.causal, bool):
            raise ValueError("hardware: cpu cannot mix causal and bidirectional requests in one batch")
        return PagedBatch(
            query_starts=common.query_start_loc.int(),
            context_lengths=common.seq_lens.int(),
            block_table=common.block_table_tensor.int(),
            longest_query=max(common.max_query_len, LONGEST_DECODE),
            causal=common.causal,
        )


# vLLM's bound, `AttentionMetadata`, is an empty class, and the kernels do not import vLLM to inherit it.
class PagedAttention(AttentionImpl[PagedBatch]):  # type: ignore[type-var]
    """One layer's attention. vLLM calls `do_kv_cache_update` first, so `forward` reads only the cache."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        if alibi_slopes is not None or sinks is not None or attn_type != AttentionType.DECODER:
            raise ValueError(
                "hardware: cpu cannot run ALiBi, sink or encoder attention; serve this model on a GPU"
            )
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads
        self.head_size = head_size
        self.scale = scale
        self.kv_cache_dtype = kv_cache_dtype
        self._scoring = Scoring(scale, window=sliding_window or 0, soft_cap=logits_soft_cap or 0.0)

    def forward(
        self,
        layer: AttentionLayer,
        query: Tensor,  # [tokens, heads, head_size]
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,  # [blocks, kv_heads, block_size, 2 * head_size]
        attn_metadata: PagedBatch | None,
        output: Tensor,  # [tokens, heads, head_size]
        output_scale: Tensor | None = None,  # these two are only for quantised outputs
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if attn_metadata is None:  # a profiling run
            return output.zero_()
        attend(query, kv_cache, attn_metadata, self._scoring, output)
        return output

    def do_kv_cache_update(
        self,
        layer: AttentionLayer,
        key: Tensor,  # [tokens, kv_heads, head_size]
        value: Tensor,  # [tokens, kv_heads, head_size]
        kv_cache: Tensor,
        slots: Tensor,  # [tokens]
    ) -> None:
        write_cache(key, value, kv_cache, slots)


class PagedBackend(AttentionBackend):
    """The CPU platform's only attention backend: what it supports, and the classes that do the work."""

    forward_includes_kv_cache_update = False
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float32]
    supported_kv_cache_dtypes: ClassVar[list["CacheDType"]] = ["auto"]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[PagedAttention]:
        return PagedAttention

    @staticmethod
    def get_builder_cls() -> type[PagedBuilder]:
        return PagedBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: KVCacheSpec | None = None) -> list[int | MultipleOf]:
        return [MultipleOf(BLOCK_MULTIPLE)]

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.LBHNC,)

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True
