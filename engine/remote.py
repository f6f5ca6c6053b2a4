"""A speculator whose drafts come from the drafter pool. Rank 0 asks, and broadcasts to the other ranks."""

import os
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_tp_group
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

from foredraft.drafters.dialer import Address, Dialer
from foredraft.drafters.link import Link
from foredraft.drafters.model import Drafts
from foredraft.drafters.projection import Projection, checkpoint_of, is_projected
from foredraft.drafters.session import Session
from foredraft.drafters.steps import read_progress, to_slots
from foredraft.engine.options import SECRET_VARIABLE
from foredraft.telemetry.records import RemoteDraft

_WARM_UP = "_warmup_"


class RemoteSpeculator(BaseSpeculator):
    def __init__(self, vllm_config: Any, device: torch.device) -> None:
        speculation, model = vllm_config.speculative_config, vllm_config.model_config
        settings = vllm_config.additional_config["foredraft"]
        self.last_exchange: RemoteDraft | None = None
        # vLLM's adaptive verification reads these two.
        self.enable_adaptive_verification = speculation.enable_adaptive_verification
        self.draft_token_confidence_probs = torch.empty(0)
        self._length, self._device = speculation.num_speculative_tokens, device
        self._sends_features, self._has_confidences = (
            speculation.uses_target_hidden_states,
            settings["confidence"],
        )
        self._session: Session | None = None
        self._added = list[str]()
        self._sends_prompts: bool = settings["overlap"]
        self._project: Projection | None = None
        if get_tp_group().rank_in_group == 0:
            dialer = Dialer(bytes.fromhex(os.environ[SECRET_VARIABLE]))
            self._link = Link(dialer, model.get_vocab_size(), settings["deadline_ms"] / 1e3)
            self._session = Session(self._link, settings["eight_bit"])
            if is_projected(vllm_config):
                draft = speculation.draft_model_config
                checkpoint = checkpoint_of(vllm_config, draft)
                self._project = Projection(checkpoint, draft.hf_config.rms_norm_eps, model.dtype, device)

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
            self._session.add(
                new_req_data.req_id, new_req_data.prefill_token_ids, new_req_data.foredraft_scope
            )
            self._added += [new_req_data.req_id] * self._sends_prompts

    def send_prompts(self) -> None:
        if self._session and self._added:
            self._session.send_prompts(self._added)
            self._added.clear()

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
        resting: bool = False,
        **options: Any,
    ) -> Tensor:  # [requests, length]
        features = (aux_hidden_states or [last_hidden_states]) if self._sends_features else []
        if self._project and not resting:  # in vLLM's profiling runs too, so that it sets the memory aside
            features = [self._project(features)]
        shape = (input_batch.num_reqs, self._length)
        if dummy_run or input_batch.req_ids[0].startswith(_WARM_UP):
            self.draft_token_confidence_probs = torch.ones(shape, device=self._device)
            return torch.zeros(shape, dtype=torch.int64, device=self._device)
        nothing: list[list[Any]] = [[]] * input_batch.num_reqs
        drafts = Drafts(nothing)
        if self._session:
            length = self._length if num_speculative_tokens is None else num_speculative_tokens
            batch = read_progress(input_batch, num_sampled, num_rejected, last_sampled)
            drafts, self.last_exchange = self._session.propose(batch, length, features, resting)
            self.last_exchange = None if resting else self.last_exchange
        if self._has_confidences:
            confidences = to_slots(drafts.confidences or nothing, self._length, self._device, 0.0)
            self.draft_token_confidence_probs = get_tp_group().broadcast(confidences, src=0)
        result: Tensor = get_tp_group().broadcast(to_slots(drafts.tokens, self._length, self._device), src=0)
        return result


def send_prompts_first(runner: Any) -> None:
    """Relies on `prepare_inputs` coming after a step's `add_request` calls and before its forward pass."""
    prepare_inputs = runner.prepare_inputs

    def prepare(*args: Any, **kwargs: Any) -> Any:
        runner.speculator.send_prompts()
        return prepare_inputs(*args, **kwargs)

    runner.prepare_inputs = prepare
