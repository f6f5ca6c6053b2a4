"""The proposal lengths that a target may choose among."""

from collections.abc import Sequence

from foredraft.cluster.policies.length import ladder
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.methods import longest_proposal


def is_data_parallel(pair: Pair) -> bool:
    """Whether a target is several engines, which must all take the same steps."""
    return int(pair.config.target.engine_args.get("data_parallel_size", 1)) > 1


def may_steer(pair: Pair) -> bool:
    """Whether Foredraft may set the proposal length at all, if only to switch a broken drafter off.

    It may not against the operator's own schedule, nor over data-parallel engines.
    """
    has_schedule = "num_speculative_tokens_per_batch_size" in pair.config.speculation.options
    return longest_proposal(pair) > 0 and not has_schedule and not is_data_parallel(pair)


def steered_lengths(pair: Pair) -> tuple[int, ...]:
    """The lengths among which the controller chooses. There are none if the length is fixed."""
    speculation = pair.config.speculation
    if pair.asked_length:
        return ()
    if speculation.verifies_adaptively:  # which has its own budget
        return ()
    seeded_output_depends_on_length = (
        speculation.options.get("draft_sample_method") == "probabilistic"
        or speculation.options.get("rejection_sample_method") == "block"
    )
    if seeded_output_depends_on_length or not may_steer(pair):
        return ()
    return ladder(longest_proposal(pair))


def declaring_schedule(lengths: Sequence[int], max_batch: int) -> list[tuple[int, int, int]]:
    """A `num_speculative_tokens_per_batch_size` that tells vLLM that these lengths will occur.

    Each entry is a first batch size, a last one, and a length. Foredraft's scheduler ignores the batch sizes,
    but each length needs at least one. If there are too few, the extremes have priority, then the longer.
    """
    by_priority = [lengths[-1], lengths[0], *reversed(lengths[1:-1])]
    declared = sorted(by_priority[:max_batch])

    # The shortest length takes all the small batch sizes, and each of the others takes one.
    shortest_until = max_batch - len(declared) + 1
    schedule = [(1, shortest_until, declared[0])]
    for batch, length in enumerate(declared[1:], start=shortest_until + 1):
        schedule.append((batch, batch, length))
    return schedule
