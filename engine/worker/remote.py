"""A speculator whose drafts come from a Drafter replica. Rank 0 asks, and broadcasts to the other ranks.

Rank 0 waits for its device once in a round, to read what the step committed. In a step that the drafter
skips, or while there is no drafter, no rank waits at all. The tokens of those steps are read later, from the
runner's history.

Relies on the runner calling the speculator on every rank in every step.
"""

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.distributed import get_tp_group
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.states import RequestState

from foredraft.cluster.engine_settings import DisaggregatedSettings
from foredraft.drafters.checkpoints.in_vllm import checkpoint_of
from foredraft.drafters.hosting.vllm_types import dtype_of
from foredraft.drafters.wire.dialer import Address, Dialer
from foredraft.drafters.wire.drafts import Drafts
from foredraft.drafters.wire.features import PackedRows, pack_rows
from foredraft.drafters.wire.link import Link
from foredraft.drafters.wire.projection import Projection, is_projected
from foredraft.drafters.wire.session import Session
from foredraft.drafters.wire.steps import EMPTY, UNKNOWN_CONFIDENCE, Reading, kept_rows, read_step, to_slots
from foredraft.engine.names import SECRET_VARIABLE
from foredraft.engine.worker.skipping import StepAwareSpeculator
from foredraft.telemetry.records import RemoteDraft


class RemoteSpeculator(StepAwareSpeculator):
    """A target's speculator in disaggregated placement. It holds no model, and asks a drafter each round."""

    def __init__(self, vllm_config: VllmConfig, device: torch.device, req_states: RequestState) -> None:
        speculation = vllm_config.speculative_config
        assert speculation is not None
        self._config = vllm_config
        self._speculation = speculation
        self._device = device
        self._request_states = req_states
        self._settings = DisaggregatedSettings.of(vllm_config)
        self._longest_proposal = speculation.num_speculative_tokens
        self._sends_features = speculation.uses_target_hidden_states
        self._session: Session | None = None  # only rank 0 has one
        self._projection: Projection | None = None
        self._unsent_prompts: list[str] = []  # the ids of this step's new requests, with overlap
        self.last_exchange: RemoteDraft | None = None  # how the latest step's drafting went
        self.drafts_ahead = self._settings.overlap
        self.draft_token_confidence_probs = torch.zeros(  # [most requests, longest proposal]
            req_states.max_num_reqs, self._longest_proposal, device=device
        )

    def start(self) -> None:
        """On rank 0, get ready to dial a drafter, and load its first layer if the target is to run that."""
        if get_tp_group().rank_in_group != 0:
            return
        target = self._config.model_config
        dialer = Dialer(bytes.fromhex(os.environ[SECRET_VARIABLE]))
        self._link = Link(dialer, target.get_vocab_size(), self._settings.deadline_ms / 1e3)
        self._session = Session(self._link)
        if is_projected(self._config):
            drafter = self._speculation.draft_model_config
            checkpoint = checkpoint_of(self._config, drafter)
            epsilon = drafter.hf_config.rms_norm_eps
            self._projection = Projection(checkpoint, epsilon, dtype_of(target), self._device)

    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        """Do nothing, since the drafter's graphs are on its own replica."""

    def capture(self) -> None:
        """Do nothing, since the drafter's graphs are on its own replica."""

    def use_drafter(self, host: str, port: int, replica: str, node: str) -> bool:
        """Dial this drafter, unless it is the current one. Return whether it is connected and answering."""
        if self._session is None:
            return False
        self._link.dialer.want(Address(host, port), replica, node)
        self._session.finish(())  # sends the releases that a busy or late drafter could not be sent
        return self._link.is_working()

    def use_version(self, weights: Mapping[str, Tensor], key: int) -> None:
        """Project features as this version does, and take drafts only from a drafter that has it too."""
        if self._projection is not None:
            self._projection.load(weights)
        if self._session is not None:
            self._session.use_version(key)

    def add_request(self, req_index: int, new_req_data: NewRequestData) -> None:
        if self._session is None or self.marks is None:
            return
        request_id = new_req_data.req_id
        tokens = new_req_data.prefill_token_ids
        assert tokens is not None
        self._session.add(request_id, tokens, self.marks.cache_scopes[request_id])
        if self._settings.overlap:
            self._unsent_prompts.append(request_id)

    def send_prompts(self) -> None:
        """With overlap, send the drafter the new prompts before the target computes them."""
        if self._session is not None and self._unsent_prompts:
            self._session.send_prompts(self._unsent_prompts)
            self._unsent_prompts.clear()

    def on_requests_finished(self, finished_req_ids: set[str]) -> None:
        if self._session is not None:
            self._session.finish(finished_req_ids)

    def propose(
        self,
        input_batch: InputBatch,
        attn_metadata: object,
        slot_mappings: object,
        last_hidden_states: Tensor,  # [tokens, width]
        aux_hidden_states: list[Tensor] | None,  # each [tokens, width]
        num_sampled: Tensor,  # [requests]
        num_rejected: Tensor,  # [requests]
        *unused_args: Any,
        num_speculative_tokens: int | None = None,
        **unused_kwargs: Any,
    ) -> Tensor:  # [requests, longest proposal]
        """Tell the drafter what the step committed, and return its drafts. A slot without one is `EMPTY`."""
        self.last_exchange = None
        session = self._session
        if self.marks is not None and self.marks.skips_drafter:
            if session is not None:
                session.skip(input_batch.req_ids)
            # Every rank knows that there are no drafts, so there is nothing to broadcast.
            return self._filled_slots(input_batch.num_reqs, EMPTY)

        if session is None:  # not rank 0
            return self._broadcast(None, input_batch.num_reqs)

        drafts = None
        hidden_states = aux_hidden_states or [last_hidden_states]
        if self.marks is None:
            # In the warm-up vLLM counts this memory, and the kernels compile before a request waits for them.
            self._read_step(input_batch, hidden_states, num_sampled, num_rejected, known={})
        elif session.is_connected():
            known = session.known_before_skips(input_batch.req_ids)
            reading, features = self._read_step(input_batch, hidden_states, num_sampled, num_rejected, known)
            length = self._longest_proposal if num_speculative_tokens is None else num_speculative_tokens
            session.catch_up(reading.skipped)
            drafts, self.last_exchange = session.propose(
                reading.progress, length, features, self.marks.prices
            )
        else:
            session.skip(input_batch.req_ids)
            self.last_exchange = RemoteDraft("unavailable")
        return self._broadcast(drafts, input_batch.num_reqs)

    def _read_step(
        self,
        batch: InputBatch,
        hidden_states: list[Tensor],  # each [tokens, width]
        num_sampled: Tensor,  # [requests]
        num_rejected: Tensor,  # [requests]
        known: Mapping[str, int],
    ) -> tuple[Reading, PackedRows | None]:
        """Copy the step's tokens to the host, and its features if the drafter takes any.

        `known` has the requests that took skipped steps, each with the number of its tokens on the host.
        """
        features = None
        if self._sends_features:
            sources = hidden_states if self._projection is None else [self._projection(hidden_states)]
            rows = kept_rows(batch, num_rejected)
            features = pack_rows(sources, rows, self._settings.eight_bit_features)
        # This waits for the device, and so for the copy of the features too.
        reading = read_step(batch, num_sampled, num_rejected, self._request_states, known)
        return reading, features

    def _broadcast(self, drafts: Drafts | None, requests: int) -> Tensor:  # [requests, longest proposal]
        """Give every rank the `drafts` of rank 0, and their confidences where those are used."""
        group = get_tp_group()
        if drafts is not None and drafts.tokens:
            own_tokens = to_slots(drafts.tokens, self._longest_proposal, self._device, EMPTY)
        else:
            own_tokens = self._filled_slots(requests, EMPTY)
        tokens: Tensor = group.broadcast(own_tokens)
        if not self._settings.uses_confidence:
            return tokens

        if drafts is not None and drafts.confidences:  # a drafter of another config may send none
            own_confidences = to_slots(
                drafts.confidences, self._longest_proposal, self._device, UNKNOWN_CONFIDENCE
            )
        else:
            own_confidences = self._filled_slots(requests, UNKNOWN_CONFIDENCE)
        self.draft_token_confidence_probs[:requests] = group.broadcast(own_confidences)
        return tokens

    def _filled_slots(self, requests: int, value: float) -> Tensor:  # [requests, longest proposal]
        return torch.full((requests, self._longest_proposal), value, device=self._device)
