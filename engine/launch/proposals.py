"""What a configuration asks of proposals: lookups beside the drafter, and a length for each request.

Nothing here imports vLLM. `fitting.py` settles the rest, once vLLM has read the models' configurations.
"""

from dataclasses import dataclass

from foredraft.cluster.engine_settings import Trimming
from foredraft.cluster.ladder import WIDE, WIDEST
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.methods import longest_proposal, method_of
from foredraft.engine.launch.lengths import may_steer, why_output_depends_on_drafts


def has_model(pair: Pair) -> bool:
    """Whether the drafts come from a model, and not from a search of earlier text."""
    return longest_proposal(pair) > 0 and method_of(pair).checkpoint != "refused"


def why_no_lookup(pair: Pair) -> str | None:
    """Why no lookup runs beside the drafter, as the end of a sentence. None if one does."""
    speculation = pair.config.speculation
    if not has_model(pair):
        return f"the method is {speculation.method}"
    if not speculation.lookup:
        return "speculation.lookup is false"
    if speculation.is_on("prefill_context_kv_only"):
        return "prefill_context_kv_only proposes nothing"
    return why_output_depends_on_drafts(pair)


def why_not_trimmed(pair: Pair) -> str | None:
    """Why the configuration rules out a length for each request, as the end of a sentence, or None."""
    speculation = pair.config.speculation
    if not longest_proposal(pair) or speculation.is_on("prefill_context_kv_only"):
        return "nothing is proposed"
    dependence = why_output_depends_on_drafts(pair)
    if dependence is not None or speculation.verifies_adaptively:
        return dependence
    if "enable_adaptive_verification" in speculation.options:
        return "speculation.enable_adaptive_verification is false"
    if pair.asked_length and has_model(pair):
        return "num_speculative_tokens is a number"
    if pair.config.drafter.overlap:
        return "drafter.overlap prepares only for whole proposals"
    if not may_steer(pair):
        return "data parallelism or num_speculative_tokens_per_batch_size sets the length"
    return None


def wanted_slots(pair: Pair, on_cpu: bool) -> int:
    """The most tokens that any proposal should hold. Under `auto` a lookup's may outrun the drafter's."""
    longest = longest_proposal(pair)
    if pair.asked_length or not may_steer(pair):
        return longest
    why_not = why_no_lookup(pair) if has_model(pair) else why_not_trimmed(pair)
    if why_not is not None:
        return longest
    return max(longest, WIDEST if on_cpu or longest >= WIDE else WIDE)


@dataclass(frozen=True)
class Proposals:
    """How a target's proposals turned out to be shaped, for `foredraft check`."""

    longest: int
    longest_draft: int
    why_no_lookup: str | None  # None if a lookup runs beside the drafter
    trimming: Trimming
    why_not_trimmed: str | None  # None if each request has its own length
