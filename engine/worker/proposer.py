"""Make a step's proposals from two sources: the drafter, and a lookup in each request's own context.

    start    grades the last guesses of both, and finds each request's match
             (the drafter drafts)
    finish   chooses between them, and gives each draft its chance of being accepted

The kernels are in `kernels/gpu/`, and none of this waits for a GPU. Every rank does the same, and comes to
the same proposals. Where the host trims proposals, which is on a CPU, it also reads the results as it goes.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from vllm.distributed import get_tp_group
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.states import RequestState

from foredraft.cluster.engine_settings import EngineSettings, Trimming
from foredraft.cluster.ladder import proposal_widths
from foredraft.cluster.prices import Prices, is_worth_another_pass, lengths_worth_verifying
from foredraft.kernels.gpu import lookup, merge, tally
from foredraft.kernels.gpu.lookup import END_BITS, Contexts
from foredraft.kernels.gpu.merge import Offer, Rules
from foredraft.kernels.gpu.tally import EMPTY, LOOKUP, Tally

_STEPS_BETWEEN_FADES = 256
_SURE_MATCH = 8  # from this length on, a drafter's first draft nearly always agrees with the lookup


@dataclass
class Composition:
    """One step's proposals in the making, and then what the replica is told of them."""

    contexts: Contexts
    matches: Tensor  # [requests]
    rules: Rules
    prices: Prices | None  # if the host trims
    verdicts: Tensor  # [requests, 2]: on the proposals that the step has verified; see `tally.grade`
    prospects: Tensor | None = None  # [requests, slots]: see `merge.Merged`; None if the replica has no use
    passes: int | None = None  # that the drafter made, if it may have stopped early
    wants_drafts: NDArray[np.bool_] | None = None  # [requests], once the drafter's first drafts are known


class Proposer:
    """A rank's lookup, with what it has learnt of both sources."""

    def __init__(self, settings: EngineSettings, states: RequestState) -> None:
        slots = states.num_speculative_steps
        self._settings = settings
        self._states = states
        self._widths = proposal_widths(slots, settings.longest_draft or slots)
        self._steps = 0
        self.tally = Tally.empty(states.max_num_reqs, slots, states.device)
        self.latest: Composition | None = None
        self.chances: Tensor | None = None  # [requests, slots] of the latest proposals, unless it had width 0

    def start(self, batch: InputBatch, num_sampled: Tensor, width: int, prices: Prices | None) -> Composition:
        """Begin the proposals of a step that has committed `num_sampled` tokens, as [requests]."""
        states = self._states
        contexts = Contexts(
            tokens=states.all_token_ids.gpu,
            lengths=states.total_len.gpu,
            prefill_lengths=states.prefill_len.gpu,
            slots=batch.idx_mapping,
            committed=num_sampled,
            longest=int((batch.num_computed_tokens_np + batch.num_scheduled_tokens).max()) + 1,
        )
        if self._steps % _STEPS_BETWEEN_FADES == 0:
            self.tally.fade()
        self._steps += 1
        rules = Rules(width, states.vocab_size, may_copy=self._settings.looks_up)
        self.latest = Composition(
            contexts=contexts,
            matches=lookup.find_matches(contexts) if _makes_guesses(rules) else torch.zeros_like(num_sampled),
            rules=rules,
            prices=prices,
            verdicts=tally.grade(self.tally, contexts),
        )
        return self.latest

    def finish(self, step: Composition, offer: Offer) -> Tensor:  # [requests, slots]
        """Return the step's proposals, given the drafter's."""
        if not _makes_guesses(step.rules):
            return self._propose_nothing(step)
        merged = merge.merge(self.tally, step.contexts, step.matches, offer, step.rules)
        self.chances = merged.chances if step.rules.width else None
        if self._settings.trimming is not Trimming.ON_HOST:
            step.prospects = merged.prospects if self._settings.looks_up else None
            return merged.tokens

        step.passes = int((offer.drafts.numpy()[:, : offer.length] != EMPTY).sum(axis=1).max())
        prices = step.prices or Prices(0, 0, (0,) * len(self._widths))
        lengths = lengths_worth_verifying(merged.chances.numpy(), self._widths, prices)
        merged.tokens.numpy()[np.arange(self.tally.width) >= lengths[:, None]] = EMPTY
        tokens: Tensor = get_tp_group().broadcast(merged.tokens)  # the ranks' confidences may differ
        return tokens

    def _propose_nothing(self, step: Composition) -> Tensor:  # [requests, slots]
        """End a plain step at little cost, leaving no guesses for the next to grade."""
        slots = step.contexts.slots
        self.tally.guesses.index_fill_(0, slots, EMPTY)
        self.chances = None
        return slots.new_full((len(slots), self.tally.width), EMPTY)

    def is_worth_another_pass(self, step: Composition, so_far: Offer, length: int) -> bool:
        """On a CPU: whether a drafter that has made these drafts, of at most `length`, should go on."""
        assert step.prices is not None
        assert so_far.confidences is not None
        if step.wants_drafts is None:
            first_drafts = so_far.drafts[:, :1]
            step.wants_drafts = ~self._is_served_by_lookup(step, first_drafts, length)
        requests = len(step.matches)
        confidences = so_far.confidences.numpy()[:requests, : so_far.length]
        bins, chances = merge.calibrate(self.tally, confidences)
        survival = np.where(bins == EMPTY, 1, chances).prod(axis=1)  # [requests]
        return is_worth_another_pass(survival[step.wants_drafts], requests, step.prices)

    def lookup_serves_batch(self, step: Composition, length: int) -> bool:
        """On a CPU, before a remote drafter is asked: whether no request can use its later drafts."""
        is_decoding = step.contexts.committed.numpy() > 0
        match_lengths = step.matches.numpy()[is_decoding] >> END_BITS
        if not self._settings.looks_up or (match_lengths < _SURE_MATCH).any():
            return False
        no_drafts = Offer(torch.empty(len(step.matches), 0, dtype=torch.int64), length=0)
        copies = merge.merge(self.tally, step.contexts, step.matches, no_drafts, step.rules).tokens
        return bool(self._is_served_by_lookup(step, copies[:, :1], length).all())

    def _is_served_by_lookup(self, step: Composition, first_drafts: Tensor, length: int) -> NDArray[np.bool_]:
        """Which requests need no later drafts, given their first as [requests, 1].

        They are those within a prefill, and those whose lookup beats a whole proposal once the drafter has
        been charged for the half of its later passes that it would make on average.
        """
        whole_proposals = Offer(first_drafts.expand(-1, length), length)  # only the first draft is looked at
        pass_price = 0 if step.prices is None else step.prices.draft_pass
        rules = step.rules._replace(head_start=pass_price * (length - 1) / 2)
        merge.merge(self.tally, step.contexts, step.matches, whole_proposals, rules)
        is_copied = self.tally.sources.numpy()[step.contexts.slots.numpy()] == LOOKUP
        is_served: NDArray[np.bool_] = is_copied | (step.contexts.committed.numpy() == 0)
        return is_served


def _makes_guesses(rules: Rules) -> bool:
    """Whether a step has guesses to grade. A lookup guesses even at width 0, to widen later steps."""
    return rules.width > 0 or rules.may_copy
