"""The proposal lengths that a target may choose among."""

from collections.abc import Sequence

from foredraft.cluster.policies.length import ladder
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.methods import longest_proposal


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
        or speculation.verifies_adaptively
        or {"probabilistic", "block"} & {*verifier}
        or not may_steer(pair)
    ):
        return ()
    return ladder(longest_proposal(pair))


def declaring_schedule(lengths: Sequence[int], max_batch: int) -> list[tuple[int, int, int]]:
    """A `num_speculative_tokens_per_batch_size` that tells vLLM that these lengths will occur.

    Foredraft's scheduler ignores its batch sizes. Each length needs one, so the extremes have priority.
    """
    kept = sorted([lengths[-1], lengths[0], *lengths[-2:0:-1]][:max_batch])
    ends = range(max_batch - len(kept) + 1, max_batch + 1)
    return [
        (end if index else 1, end, length) for index, (end, length) in enumerate(zip(ends, kept, strict=True))
    ]
