"""Feed a target's round records to its policies, and publish the proposal lengths that they choose.

The thread that reads the records calls `on_step`, and the replica's event loop calls the other methods.
"""

import math
import mmap
import threading
import time
from dataclasses import replace
from typing import TYPE_CHECKING

from foredraft.cluster.config import Slo
from foredraft.cluster.policies.acceptance import DrafterHealth
from foredraft.cluster.policies.capacity import Load, LoadMeter, Speed
from foredraft.cluster.policies.costs import guess_for_cpu, guess_for_gpu
from foredraft.cluster.policies.length import LengthController
from foredraft.cluster.status import CapacityStatus, MeasuredCosts, SteeringStatus
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.methods import longest_proposal, method_of
from foredraft.engine.launch.lengths import may_steer, steered_lengths
from foredraft.telemetry.records import ENGINE_SHIFT, NO_ADAPTER, Step

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_BROKEN_DRAFTER = (
    "the drafter is broken: next to none of its drafts are accepted, on any request, so speculation is off "
    "until a probe succeeds; check that it was trained for this target"
)
_NS_PER_SECOND = 1e9


class Steering:
    """A target's policies at work: its length controller, its load meter, and its drafter's health check.

    Without a length `table` it only measures. Drafts that come from no model, such as a lookup's, cannot be
    broken, so their health is checked only if `has_model`. `engines` is the data-parallel size.
    """

    def __init__(
        self,
        controller: LengthController,
        slo: Slo,
        table: mmap.mmap | None,
        has_model: bool,
        engines: int = 1,
    ) -> None:
        self.stall_s = math.inf  # a step that takes this long has stalled, and is no measure of a prefill
        self._controller = controller
        self._slo = slo
        self._table = table
        self._health = DrafterHealth() if has_model else None
        self._meter = LoadMeter(controller, slo, time.monotonic(), engines)
        self._latest_steps: dict[int, Step] = {}  # of each data-parallel engine
        self._lock = threading.Lock()
        self.publish()

    @property
    def alarm(self) -> str | None:
        """What an operator should be told, if the drafter is broken."""
        if self._health is not None and self._health.broken:
            return _BROKEN_DRAFTER
        return None

    def set_slo(self, slo: Slo) -> None:
        """Judge replies and capacity by another objective from now on."""
        with self._lock:
            self._slo = slo
            self._meter.slo = slo

    def publish(self) -> None:
        """Write the controller's proposal lengths to the table that the scheduler reads."""
        if self._table is not None:
            lengths = self._controller.plan[: len(self._table)]
            self._table[: len(lengths)] = lengths

    def on_step(self, step: Step) -> None:
        """Learn from one step of the engine."""
        with self._lock:
            engine = step.number >> ENGINE_SHIFT
            previous = self._latest_steps.get(engine)
            self._latest_steps[engine] = step
            self._meter.total.committed += sum([record.committed for record in step.rounds])
            if previous is not None and step.number == previous.number + 1 and step.decoding:
                self._observe_round(drafting=previous, verifying=step)
            if step.prefill_tokens:
                self._count_prefill(step)

    def _observe_round(self, drafting: Step, verifying: Step) -> None:
        """Tell the controller of a round: one step drafted its proposals, and the next verified them."""
        length = drafting.length
        if length not in self._controller.lengths:
            return
        # A request of which the drafter has missed tokens says nothing of how well it drafts.
        records = [record for record in verifying.decoding if record.request not in verifying.unsynced]
        if self._health is not None:
            for record in records:
                # An adapter can spoil a sound drafter, so it may end an alarm but never raises one.
                is_evidence = record.adapter == NO_ADAPTER or self._health.broken
                if record.proposed and is_evidence:
                    self._health.observe(record.request, record.accepted > 0)
        self._controller.suspended = self._table is not None and self.alarm is not None

        # A round runs from the end of one verification to the end of the next.
        seconds = (verifying.verify.end - drafting.verify.end) / _NS_PER_SECOND
        has_prefill = drafting.prefill_tokens > 0 or verifying.prefill_tokens > 0
        is_timed = seconds > 0 and not has_prefill
        self._controller.observe(
            batch=len(verifying.decoding),
            length=length,
            accepted=[min(record.accepted, length) for record in records],
            seconds=seconds if is_timed else None,
        )
        self.publish()

    def _count_prefill(self, step: Step) -> None:
        """Charge a step's prefills with the time that its decoding requests would not have taken anyway."""
        controller = self._controller
        last_phase = step.draft or step.verify
        seconds = (last_phase.end - step.verify.start) / _NS_PER_SECOND
        if seconds >= self.stall_s:
            return
        if step.decoding and step.length in controller.lengths:
            round_seconds = controller.cost.seconds([len(step.decoding)])  # [1, lengths]
            decoding_seconds = round_seconds[0, controller.lengths.index(step.length)]
            seconds = max(seconds - decoding_seconds, seconds / 10)  # at least a tenth of the step
        finished_prefills = [record for record in step.rounds if record.prefill and record.committed > 0]
        total = self._meter.total
        total.prefills += len(finished_prefills)
        total.prefill_tokens += step.prefill_tokens
        total.prefill_seconds += seconds

    def arrive(self, requests: int) -> None:
        """Count requests that have arrived."""
        with self._lock:
            self._meter.total.arrived += requests

    def on_reply(self, ttft: float, decoding: float, tokens: int, sequences: int) -> None:
        """Count a finished reply, given the seconds until its first token and those after it."""
        with self._lock:
            met_slo = self._slo.is_met(ttft, decoding, tokens // sequences)
            self._meter.total.finish(tokens, missed=not met_slo)

    def measure(self, ongoing: int, startup_seconds: float) -> Load | None:
        """The load to tell the autoscaler. None while nothing is known of what the requests cost."""
        with self._lock:
            waiting = sum([step.waiting for step in self._latest_steps.values()])
            load = self._meter.measure(time.monotonic(), ongoing, min(waiting, ongoing))
        if load is None:
            return None
        return replace(load, startup_seconds=startup_seconds)

    def measured_speed(self) -> Speed | None:
        """How fast this target prefills and decodes, for routing. None until that has been measured."""
        return self._meter.speed

    def status(self) -> SteeringStatus:
        """What the policies have decided, and why."""
        with self._lock:
            decision = self._controller.decision()
            capacity = self._meter.capacity
            return SteeringStatus(
                proposal_length=decision.length,
                length_reason=decision.reason,
                length_changes=self._controller.changes,
                probe_rounds=self._controller.probe_rounds,
                alarm=self.alarm,
                demand_tokens_per_second=self._meter.demand,
                capacity=CapacityStatus(
                    tokens_per_second=capacity.tokens_per_second, batch=capacity.batch, limit=capacity.limit
                ),
                costs=self._measured_costs(),
            )

    def _measured_costs(self) -> MeasuredCosts | None:
        controller = self._controller
        if not controller.cost.rounds:
            return None
        total = self._meter.total
        return MeasuredCosts(
            batches=controller.tiers,
            lengths=list(controller.lengths),
            chosen=[controller.lengths[column] for column in controller.chosen()],
            round_seconds=controller.cost.seconds(controller.tiers).round(6).tolist(),
            survival=controller.acceptance.survival().round(4).tolist(),
            prefill_token_seconds=total.prefill_seconds / max(total.prefill_tokens, 1),
        )


def steering_for(pair: Pair, vllm_config: "VllmConfig", table: mmap.mmap) -> Steering:
    """The steering of the engine that `vllm_config` describes, whose scheduler reads `table`."""
    return Steering(
        controller=_controller_for(pair, vllm_config),
        slo=pair.config.slo,
        table=table if may_steer(pair) else None,
        has_model=method_of(pair).checkpoint != "refused",
        engines=vllm_config.parallel_config.data_parallel_size,
    )


def _controller_for(pair: Pair, vllm_config: "VllmConfig") -> LengthController:
    from foredraft.engine.launch.graphs import graph_batches  # imports vLLM

    max_batch = vllm_config.scheduler_config.max_num_seqs
    guess = guess_for_cpu if vllm_config.device_config.device_type == "cpu" else guess_for_gpu
    lengths = steered_lengths(pair)
    if lengths:
        return LengthController(lengths, max_batch, graph_batches(vllm_config), guess=guess)

    # At a fixed length it still learns the costs of each length that can occur.
    longest = longest_proposal(pair)
    schedule = pair.config.speculation.options.get("num_speculative_tokens_per_batch_size") or ()
    scheduled_lengths = {min(length, longest) for _, _, length in schedule}
    return LengthController(sorted({0, longest} | scheduled_lengths), max_batch, fixed=longest, guess=guess)
