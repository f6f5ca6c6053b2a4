"""Feed a target's round records to its policies, on the thread that reads them."""

import mmap
import threading
import time
from dataclasses import asdict, replace
from typing import Any

from foredraft.cluster.config import Slo
from foredraft.cluster.policies.acceptance import DrafterHealth
from foredraft.cluster.policies.capacity import Load, LoadMeter, Speed
from foredraft.cluster.policies.costs import guess_for_cpu, guess_for_gpu
from foredraft.cluster.policies.length import LengthController
from foredraft.cluster.status import SteeringStatus
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.methods import longest_proposal, method_of
from foredraft.engine.launch.lengths import may_steer, steered_lengths
from foredraft.telemetry.records import ENGINE_SHIFT, Step

_BROKEN = (
    "the drafter is broken: next to none of its drafts are accepted, on any request, so speculation is off "
    "until a probe succeeds; check that it was trained for this target"
)


class Steering:
    def __init__(
        self,
        controller: LengthController,
        slo: Slo,
        plan: mmap.mmap | None,
        has_model: bool,
        engines: int = 1,
    ) -> None:
        """Without a `plan`, it only measures. Drafts that come from no model cannot be broken."""
        self._controller, self._plan, self._slo = controller, plan, slo
        self._health = DrafterHealth() if has_model else None
        self._meter = LoadMeter(controller, slo, time.monotonic(), engines)
        self._previous: dict[int, Step] = {}  # of each data-parallel engine
        self._lock = threading.Lock()
        self.publish()

    @property
    def alarm(self) -> str | None:
        return _BROKEN if self._health and self._health.broken else None

    def on_step(self, step: Step) -> None:
        with self._lock:
            engine = step.number >> ENGINE_SHIFT
            previous, self._previous[engine] = self._previous.get(engine), step
            total, controller, decoding = self._meter.total, self._controller, step.decoding
            total.committed += sum([record.committed for record in step.rounds])
            # The proposals of this step were drafted in the last, so a round runs from one verify's end to
            # the next.
            follows = previous is not None and step.number == previous.number + 1 and bool(decoding)
            seconds = (
                step.verify.end - (previous.verify.end if previous and follows else step.verify.start)
            ) / 1e9
            if previous and follows and previous.length in controller.lengths:
                telling = [record for record in decoding if record.request not in step.unsynced]
                for record in telling:
                    if record.proposed and self._health:
                        self._health.observe(record.request, record.accepted > 0)
                controller.suspended = self._plan is not None and self.alarm is not None
                clean = not (step.prefill_tokens or previous.prefill_tokens) and seconds > 0
                accepted = [min(record.accepted, previous.length) for record in telling]
                controller.observe(len(decoding), previous.length, accepted, seconds if clean else None)
                self.publish()
            if step.prefill_tokens:
                self._count_prefill(step)

    def arrive(self, requests: int) -> None:
        with self._lock:
            self._meter.total.arrived += requests

    def on_reply(self, ttft: float, decoding: float, tokens: int, sequences: int) -> None:
        with self._lock:
            self._meter.total.finish(tokens, not self._slo.is_met(ttft, decoding, tokens // sequences))

    def measure(self, ongoing: int, startup_seconds: float) -> Load | None:
        with self._lock:
            waiting = min(sum([step.waiting for step in self._previous.values()]), ongoing)
            load = self._meter.measure(time.monotonic(), ongoing, waiting)
            return load and replace(load, startup_seconds=startup_seconds)

    def measured_speed(self) -> Speed | None:
        """How fast this target prefills and decodes, for routing. None until that has been measured."""
        return self._meter.speed

    def speed(self) -> dict[str, Any] | None:
        return asdict(self._meter.speed) if self._meter.speed else None

    def status(self) -> SteeringStatus:
        with self._lock:
            controller, meter = self._controller, self._meter
            decision, costs = controller.decision(), None
            if controller.cost.rounds:
                costs = {
                    "batches": controller.tiers,
                    "lengths": controller.lengths,
                    "chosen": [controller.lengths[column] for column in controller.chosen()],
                    "round_seconds": controller.cost.seconds(controller.tiers).round(6).tolist(),
                    "survival": controller.acceptance.survival().round(4).tolist(),
                    "prefill_token_seconds": meter.total.prefill_seconds / max(meter.total.prefill_tokens, 1),
                }
            return SteeringStatus.model_validate(
                {
                    "proposal_length": decision.length,
                    "length_reason": decision.reason,
                    "length_changes": controller.changes,
                    "probe_rounds": controller.probe_rounds,
                    "alarm": self.alarm,
                    "demand_tokens_per_second": meter.demand,
                    "capacity": asdict(meter.capacity),
                    "costs": costs,
                }
            )

    def _count_prefill(self, step: Step) -> None:
        """Its share of the step is what the decoding requests would not have taken anyway."""
        total, controller = self._meter.total, self._controller
        seconds = ((step.draft or step.verify).end - step.verify.start) / 1e9
        if step.decoding and step.length in controller.lengths:
            usual = controller.cost.seconds([len(step.decoding)])[0, controller.lengths.index(step.length)]
            seconds = max(seconds - usual, seconds / 10)
        total.prefills += sum([record.prefill and record.committed > 0 for record in step.rounds])
        total.prefill_tokens, total.prefill_seconds = (
            total.prefill_tokens + step.prefill_tokens,
            total.prefill_seconds + seconds,
        )

    def publish(self) -> None:
        if self._plan is not None:
            plan = self._controller.plan[: len(self._plan)]
            self._plan[: len(plan)] = plan


def steering_for(pair: Pair, vllm_config: Any, plan: mmap.mmap) -> Steering:
    from foredraft.engine.launch.graphs import graph_batches  # imports vLLM

    max_batch, longest = vllm_config.scheduler_config.max_num_seqs, longest_proposal(pair)
    guess = guess_for_cpu if vllm_config.device_config.device_type == "cpu" else guess_for_gpu
    if lengths := steered_lengths(pair):
        controller = LengthController(lengths, max_batch, graph_batches(vllm_config), guess=guess)
    else:
        schedule = pair.config.speculation.options.get("num_speculative_tokens_per_batch_size") or ()
        known = {0, longest, *(min(length, longest) for _, _, length in schedule)}
        controller = LengthController(sorted(known), max_batch, fixed=longest, guess=guess)
    has_model = method_of(pair).checkpoint != "refused"
    engines = vllm_config.parallel_config.data_parallel_size
    return Steering(controller, pair.config.slo, plan if may_steer(pair) else None, has_model, engines)
