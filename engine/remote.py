"""A speculator whose drafts come from the drafter pool. Rank 0 asks, and broadcasts to the other ranks."""

import os
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_tp_group
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

from foredraft.drafters.dialer import Address, Dialer
from foredraft.drafters.link import Link
from foredraft.drafters.session import Session
from foredraft.drafters.steps import read_progress, to_slots
from foredraft.engine.options import SECRET_VARIABLE
from foredraft.telemetry.records import RemoteDraft

_WARM_UP = "_warmup_"


class RemoteSpeculator(BaseSpeculator):
    def __init__(self, vllm_config: Any, device: torch.device) -> None:
        options = vllm_config.speculative_config.speculator_options
        self.last_exchange: RemoteDraft | None = None
        self._length, self._device = vllm_config.speculative_config.num_speculative_tokens, device
        self._sends_features = options.get("send_features", False)
        self._session: Session | None = None
        if get_tp_group().rank_in_group == 0:
            dialer = Dialer(bytes.fromhex(os.environ[SECRET_VARIABLE]))
            self._link = Link(dialer, vllm_config.model_config.get_vocab_size(), options["deadline_ms"] / 1e3)
            self._session = Session(self._link, options.get("eight_bit", False))

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None:
        pass

    def capture(self) -> None:
        pass

    def use_drafter(self, host: str, port: int, replica: str, node: str) -> bool:
        """Whether the drafter is connected and answering."""
        if self._session is None:
            return False
        self._link.dialer.want(Address(host, port), replica, node)
        self._session.finish(())  # releases that a busy or late drafter could not be sent
        return self._link.is_working()

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        if self._session and not new_req_data.req_id.startswith(_WARM_UP):
            self._session.add(new_req_data.req_id, new_req_data.prefill_token_ids)

    def on_requests_finished(self, finished_req_ids: set[str]) -> None:
        if self._session:
            self._session.finish(finished_req_ids)

    def propose(
        self,
        input_batch: Any,
        attn_metadata: Any,
        slot_mappings: Any,
        last_hidden_states: Tensor,  # [tokens, width]
        aux_hidden_states: list[Tensor] | None,
        num_sampled: Tensor,  # [requests]
        num_rejected: Tensor,  # [requests]
        last_sampled: Tensor,  # [slots, 1]
        *unused: Any,
        dummy_run: bool = False,
        num_speculative_tokens: int | None = None,
        **options: Any,
    ) -> Tensor:  # [requests, length]
        shape = (input_batch.num_reqs, self._length)
        if dummy_run or input_batch.req_ids[0].startswith(_WARM_UP):
            return torch.zeros(shape, dtype=torch.int64, device=self._device)
        proposals: list[list[int]] = [[]] * input_batch.num_reqs
        if self._session:
            length = self._length if num_speculative_tokens is None else num_speculative_tokens
            hidden_states = (aux_hidden_states or [last_hidden_states]) if self._sends_features else []
            batch = read_progress(input_batch, num_sampled, num_rejected, last_sampled)
            proposals, self.last_exchange = self._session.propose(batch, length, hidden_states)
        result: Tensor = get_tp_group().broadcast(to_slots(proposals, self._length, self._device), src=0)
        return result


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
