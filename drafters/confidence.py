"""DSpark's confidence head, outside vLLM's adaptive verification, which needs a GPU's graphs.

Relies on its speculator filling `draft_token_confidence_probs` whenever `use_confidence_head` is set.
"""

from typing import Any

from torch import Tensor

from foredraft.drafters.steps import EMPTY

_WORTH_VERIFYING = 0.2  # the chance of acceptance that pays for one more row on a CPU


def use_confidence_head(speculator: Any) -> None:
    load_model = speculator.load_model

    def load_with_head(target: Any) -> None:
        load_model(target)
        speculator.use_confidence_head = speculator.model.model.confidence_head is not None

    speculator.load_model = load_with_head


def trim_by_confidence(speculator: Any) -> None:
    propose = speculator.propose

    def propose_trimmed(*args: Any, **kwargs: Any) -> Tensor:
        drafts: Tensor = propose(*args, **kwargs)
        survival = speculator.draft_token_confidence_probs[: len(drafts)].cumprod(1)
        return drafts.masked_fill(survival < _WORTH_VERIFYING, EMPTY)

    speculator.propose = propose_trimmed
