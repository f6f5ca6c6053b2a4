"""vLLM's attention backend interface over `foredraft.kernels.cpu.attention`."""

from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
    MultipleOf,
)
from vllm.v1.kv_cache_interface import KVCacheLayout

from foredraft.kernels.cpu.attention import BLOCK_MULTIPLE, PagedBatch, Scoring, attend, write_cache


class PagedBuilder(AttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:  # abstract in the parent
        super().__init__(*args, **kwargs)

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
            longest_query=common.max_query_len,
            causal=common.causal,
        )


class PagedAttention(AttentionImpl):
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
        sinks: torch.Tensor | None = None,
    ) -> None:
        if alibi_slopes is not None or sinks is not None or attn_type != AttentionType.DECODER:
            raise ValueError(
                "hardware: cpu cannot run ALiBi, sink or encoder attention; serve this model on a GPU"
            )
        self.num_heads, self.num_kv_heads, self.head_size, self.scale = (
            num_heads,
            num_kv_heads,
            head_size,
            scale,
        )
        self.kv_cache_dtype = kv_cache_dtype
        self._scoring = Scoring(scale, sliding_window or 0, logits_soft_cap or 0.0)

    def forward(
        self,
        layer: torch.nn.Module,
        query: torch.Tensor,  # [tokens, heads, head_size]
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,  # [blocks, kv_heads, block_size, 2 * head_size]
        attn_metadata: PagedBatch | None,
        output: torch.Tensor,
        **quantisation: Any,
    ) -> torch.Tensor:
        if attn_metadata is None:  # a profiling run
            return output.zero_()
        attend(query, kv_cache, attn_metadata, self._scoring, output)
        return output

    def do_kv_cache_update(
        self,
        layer: torch.nn.Module,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slots: torch.Tensor,
    ) -> None:
        write_cache(key, value, kv_cache, slots)


class PagedBackend(AttentionBackend):
    forward_includes_kv_cache_update = False
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float32]
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto"]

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
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(BLOCK_MULTIPLE)]

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        return (KVCacheLayout.LBHNC,)

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True
