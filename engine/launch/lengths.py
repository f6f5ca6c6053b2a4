"""The proposal lengths that a target may choose among."""

from collections.abc import Sequence

from foredraft.cluster.engine_settings import Trimming
from foredraft.cluster.ladder import ladder
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.methods import longest_proposal, method_of


def is_data_parallel(pair: Pair) -> bool:
    """Whether a target is several engines, which must all take the same steps."""
    return int(pair.config.target.engine_args.get("data_parallel_size", 1)) > 1


def may_steer(pair: Pair) -> bool:
    """Whether Foredraft may set the proposal length at all, if only to switch a broken drafter off.

    It may not against the operator's own schedule, nor over data-parallel engines.
    """
    has_schedule = "num_speculative_tokens_per_batch_size" in pair.config.speculation.options
    return longest_proposal(pair) > 0 and not has_schedule and not is_data_parallel(pair)


def why_output_depends_on_drafts(pair: Pair) -> str | None:
    """The setting that makes a seed's output depend on the proposals, as the end of a sentence, or None."""
    options = pair.config.speculation.options
    if options.get("draft_sample_method") == "probabilistic":
        return "with probabilistic drafts, a seed's output depends on what is proposed"
    if options.get("rejection_sample_method") == "block":
        return "with block verification, a seed's output depends on what is proposed"
    engine_args = pair.config.target.engine_args
    if any(key.startswith("watermark_config") and value for key, value in engine_args.items()):
        return "with a watermark, a seed's output depends on what is proposed"
    return None


def may_vary(pair: Pair) -> bool:
    """Whether Foredraft may change the proposal length from step to step, which then changes no output."""
    return may_steer(pair) and why_output_depends_on_drafts(pair) is None


def is_steered(pair: Pair) -> bool:
    """Whether the controller chooses the proposal length."""
    return not pair.asked_length and may_vary(pair)


def steered_lengths(pair: Pair, trimming: Trimming, longest_draft: int) -> tuple[int, ...]:
    """The lengths among which the controller chooses. There are none if the length is fixed.

    Where proposals are trimmed, the length is only a cap. A lower one then saves nothing, unless the drafter
    takes a pass for each draft and cannot stop by itself.
    """
    if not is_steered(pair):
        return ()
    if trimming is Trimming.ON_HOST or (trimming is Trimming.ON_DEVICE and not drafts_stepwise(pair)):
        return 0, longest_draft
    return ladder(longest_draft)


def drafts_stepwise(pair: Pair) -> bool:
    """Whether the drafter is a model that takes a pass for each draft."""
    method = method_of(pair)
    return method.checkpoint != "refused" and not method.drafts_a_block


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
