"""The proposal lengths that a target may choose among, and the graphs that vLLM captures for them.

Relies on each length in `num_speculative_tokens_per_batch_size` getting graphs up to the largest batch
size that the schedule gives it. Foredraft's scheduler ignores the schedule itself.
"""

from collections.abc import Sequence
from typing import Any

from foredraft.cluster.length import ladder
from foredraft.drafters.methods import longest_proposal
from foredraft.drafters.pair import Pair


def may_steer(pair: Pair) -> bool:
    """Not against the operator's own schedule, nor over data-parallel engines, which must keep in step."""
    scheduled = "num_speculative_tokens_per_batch_size" in pair.config.speculation.options
    parallel = int(pair.config.target.engine_args.get("data_parallel_size", 1)) > 1
    return bool(longest_proposal(pair)) and not (scheduled or parallel)


def steered_lengths(pair: Pair) -> tuple[int, ...]:
    """Those among which the controller chooses. Empty if the length is fixed."""
    speculation = pair.config.speculation
    # Adaptive verification has its own budget, and under the other two a seed's output depends on the length.
    verifier = (
        speculation.options.get("draft_sample_method"),
        speculation.options.get("rejection_sample_method"),
    )
    if (
        pair.asked_length
        or speculation.trims
        or {"probabilistic", "block"} & {*verifier}
        or not may_steer(pair)
    ):
        return ()
    return ladder(longest_proposal(pair))


def declaring_schedule(lengths: Sequence[int], max_batch: int) -> list[tuple[int, int, int]]:
    """Each length takes one of the largest batch sizes, the longest the last. The extremes have priority."""
    kept = sorted([lengths[-1], lengths[0], *lengths[-2:0:-1]][:max_batch])
    ends = range(max_batch - len(kept) + 1, max_batch + 1)
    return [
        (end if index else 1, end, length) for index, (end, length) in enumerate(zip(ends, kept, strict=True))
    ]


def graph_batches(vllm_config: Any) -> dict[int, int]:
    """For each length, the largest batch that has a full graph. Empty if lengths need none of their own."""
    from vllm.config.compilation import decode_cudagraph_capture_max_tokens, decode_cudagraph_capture_shapes

    compilation = vllm_config.compilation_config
    if not compilation.cudagraph_mode.has_full_cudagraphs():
        return {}
    shapes = decode_cudagraph_capture_shapes(
        compilation.decode_cudagraph_capture_request_sizes or [],
        vllm_config.get_decode_cudagraph_query_lens(vllm_config.num_speculative_tokens + 1),
        decode_cudagraph_capture_max_tokens(compilation),
    )
    return {rows - 1: batch for batch, rows in sorted(shapes)}
