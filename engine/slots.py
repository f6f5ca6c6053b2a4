"""Proposals that are shorter than their slots, or not made at all."""

from typing import Any

import torch
from torch import Tensor

from foredraft.drafters.steps import EMPTY


def allow_empty_slots(runner: Any) -> None:
    """Let a proposal be shorter than its slots, so that a missing draft is neither accepted nor counted.

    vLLM's verifier and statistics understand -1, but its embedding does not. Relies on the forward pass
    reading `input_ids` after `prepare_inputs`, and on the verifier reading them again in `sample`.
    """
    prepare_inputs, sample = runner.prepare_inputs, runner.sample
    marked = torch.empty_like(runner.input_buffers.input_ids)

    def hide(*args: Any, **kwargs: Any) -> Any:
        batch = prepare_inputs(*args, **kwargs)
        marked[: len(batch.input_ids)] = batch.input_ids
        batch.input_ids.clamp_(min=0)
        return batch

    def restore(hidden_states: Tensor, batch: Any, *args: Any) -> Any:
        batch.input_ids.copy_(marked[: len(batch.input_ids)])
        return sample(hidden_states, batch, *args)

    runner.prepare_inputs, runner.sample = hide, restore


def skip_empty_slots(runner: Any) -> None:
    """Tell the synchronous scheduler each proposal's true length, so that empty slots are not even computed.

    Only for a CPU, where reading the drafts waits for nothing.
    """
    take, states = runner.take_draft_token_ids, runner.req_states

    def take_filled() -> Any:
        if drafts := take():
            lengths = (states.draft_tokens != EMPTY).sum(1).tolist()
            for name, tokens in zip(drafts.req_ids, drafts.draft_token_ids, strict=True):
                if (slot := states.req_id_to_index.get(name)) is not None:
                    del tokens[lengths[slot] :]
        return drafts

    runner.take_draft_token_ids = take_filled


def allow_rest(runner: Any) -> None:
    """Leave the drafter out of the steps that the scheduler marks."""
    execute, speculator = runner.execute_model, runner.speculator
    propose, resting = speculator.propose, False

    def note(scheduled: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal resting
        resting = getattr(scheduled, "foredraft_rest", False)
        return execute(scheduled, *args, **kwargs)

    def propose_or_rest(*args: Any, **kwargs: Any) -> Any:
        if not resting:
            return propose(*args, **kwargs)
        if hasattr(speculator, "use_drafter"):  # it must still note the tokens, to send them later
            return propose(*args, **kwargs, resting=True)
        return torch.full((args[0].num_reqs, runner.num_speculative_steps), EMPTY, device=runner.device)

    runner.execute_model, speculator.propose = note, propose_or_rest
