"""A speculator whose drafts come from the drafter pool. Rank 0 asks, and broadcasts to the other ranks.

Rank 0 waits for its device once in a round, to read what the step committed. While the drafter rests, or
there is none, no rank waits at all, and the tokens of those steps are read later from the runner's history.
"""

import os
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.states import RequestState

from foredraft.drafters.checkpoints.in_vllm import checkpoint_of
from foredraft.drafters.hosting.confidence import drop_unlikely
from foredraft.drafters.wire.dialer import Address, Dialer
from foredraft.drafters.wire.drafts import Drafts
from foredraft.drafters.wire.features import PackedRows, pack_rows
from foredraft.drafters.wire.link import Link
from foredraft.drafters.wire.projection import Projection, is_projected
from foredraft.drafters.wire.session import Session
from foredraft.drafters.wire.steps import EMPTY, Reading, kept_rows, read_step, to_slots
from foredraft.engine.names import SECRET_VARIABLE
from foredraft.engine.worker.idle import StepAwareSpeculator, StepKind
from foredraft.telemetry.records import RemoteDraft


class RemoteSpeculator(StepAwareSpeculator):
    def __init__(self, vllm_config: VllmConfig, device: torch.device, req_states: RequestState) -> None:
        speculation = vllm_config.speculative_config
        self._config, self._device, self._requests = vllm_config, device, req_states
        self._settings = vllm_config.additional_config["foredraft"]
        self._length: int = speculation.num_speculative_tokens
        self._sends_features: bool = speculation.uses_target_hidden_states
        self._session: Session | None = None  # on rank 0
        self._project: Projection | None = None
        self._added: list[str] = []
        self.last_exchange: RemoteDraft | None = None
        # vLLM's adaptive verification reads these two.
        self.enable_adaptive_verification = speculation.enable_adaptive_verification
        self.draft_token_confidence_probs = torch.zeros(req_states.max_num_reqs, self._length, device=device)

    def start(self) -> None:
        """Load the drafter's first layer, and get ready to dial."""
        if get_tp_group().rank_in_group != 0:
            return
        model = self._config.model_config
        dialer = Dialer(bytes.fromhex(os.environ[SECRET_VARIABLE]))
        self._link = Link(dialer, model.get_vocab_size(), self._settings["deadline_ms"] / 1e3)
        self._session = Session(self._link)
        if is_projected(self._config):
            draft = self._config.speculative_config.draft_model_config
            checkpoint = checkpoint_of(self._config, draft)
            self._project = Projection(checkpoint, draft.hf_config.rms_norm_eps, model.dtype, self._device)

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

    def add_request(self, req_index: int, new_req_data: NewRequestData) -> None:
        if self._session is None or self.step_kind is StepKind.WARM_UP:
            return
        self._session.add(new_req_data.req_id, new_req_data.prefill_token_ids, new_req_data.foredraft_scope)
        if self._settings["overlap"]:
            self._added.append(new_req_data.req_id)

    def send_prompts(self) -> None:
        """With overlap, before the target computes them."""
        if self._session and self._added:
            self._session.send_prompts(self._added)
            self._added.clear()

    def on_requests_finished(self, finished_req_ids: set[str]) -> None:
        if self._session:
            self._session.finish(finished_req_ids)

    def propose(
        self,
        input_batch: InputBatch,
        attn_metadata: Any,
        slot_mappings: Any,
        last_hidden_states: Tensor,  # [tokens, width]
        aux_hidden_states: list[Tensor] | None,
        num_sampled: Tensor,  # [requests]
        num_rejected: Tensor,  # [requests]
        *unused: Any,
        num_speculative_tokens: int | None = None,
        **options: Any,
    ) -> Tensor:  # [requests, length]
        self.last_exchange = None
        if self.step_kind is StepKind.RESTING:  # every rank knows, so there is nothing to broadcast
            if self._session:
                self._session.skip(input_batch.req_ids)
            return self._slots(None, input_batch.num_reqs, EMPTY)

        drafts = None
        hidden_states = aux_hidden_states or [last_hidden_states]
        if self._session is None:
            pass
        elif self.step_kind is StepKind.WARM_UP:
            # vLLM then counts this memory, and the kernels compile before any request waits for them.
            self._read(input_batch, hidden_states, num_sampled, num_rejected, known={})
        elif self._session.is_connected():
            known = self._session.known_before_skips(input_batch.req_ids)
            reading, features = self._read(input_batch, hidden_states, num_sampled, num_rejected, known)
            length = self._length if num_speculative_tokens is None else num_speculative_tokens
            self._session.catch_up(reading.skipped)
            drafts, self.last_exchange = self._session.propose(reading.progress, length, features)
        else:
            self._session.skip(input_batch.req_ids)
            self.last_exchange = RemoteDraft("unavailable")
        return self._broadcast(drafts, input_batch.num_reqs)

    def _read(
        self,
        batch: InputBatch,
        hidden_states: list[Tensor],
        num_sampled: Tensor,
        num_rejected: Tensor,
        known: dict[str, int],
    ) -> tuple[Reading, PackedRows | None]:
        features = None
        if self._sends_features:
            sources = [self._project(hidden_states)] if self._project else hidden_states
            features = pack_rows(sources, kept_rows(batch, num_rejected), self._settings["eight_bit"])
        # This waits for the device, and so for the copy of the features too.
        return read_step(batch, num_sampled, num_rejected, self._requests, known), features

    def _broadcast(self, drafts: Drafts | None, requests: int) -> Tensor:
        """Rank 0's drafts, on every rank."""
        group = get_tp_group()
        tokens: Tensor = group.broadcast(self._slots(drafts and drafts.tokens, requests, EMPTY))
        if not self._settings["confidence"]:
            return tokens
        confidences = group.broadcast(self._slots(drafts and drafts.confidences, requests, 0.0))
        self.draft_token_confidence_probs[:requests] = confidences
        return tokens if self.enable_adaptive_verification else drop_unlikely(tokens, confidences)

    def _slots(self, rows: list[list[Any]] | None, requests: int, empty: float) -> Tensor:
        if rows:
            return to_slots(rows, self._length, self._device, empty)
        return torch.full((requests, self._length), empty, device=self._device)
