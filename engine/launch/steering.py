"""Feed a target's round records to its policies, and publish the proposal lengths that they choose.

The thread that reads the records calls `on_step`, and the replica's event loop calls the other methods.
"""

import math
import mmap
import threading
import time
from dataclasses import replace

from foredraft.cluster.config import Slo
from foredraft.cluster.policies.acceptance import DrafterHealth
from foredraft.cluster.policies.capacity import Load, LoadMeter, Speed
from foredraft.cluster.policies.length import LengthController
from foredraft.cluster.policies.rounds import RoundParts
from foredraft.cluster.status import CapacityStatus, MeasuredCosts, SteeringStatus
from foredraft.engine.launch.planning import Planner, Planning
from foredraft.telemetry.records import ENGINE_SHIFT, NO_ADAPTER, Round, Step

_BROKEN_DRAFTER = (
    "the drafter is broken: next to none of its drafts are accepted, on any request, so it is switched off "
    "until a probe succeeds; check that it was trained for this target"
)
_NS_PER_SECOND = 1e9


class Steering:
    """A target's policies at work: its length controller, its load meter, and its drafter's health check.

    Without a length `table` it only measures. Drafts that come from no model, such as a lookup's, cannot be
    broken, so their health is checked only if `has_model`. `engines` is the data-parallel size.
    With `waits_for_drafts` off, as under overlap, drafting is not timed apart from verifying.
    """

    def __init__(
        self,
        controller: LengthController,
        slo: Slo,
        table: mmap.mmap | None,
        has_model: bool,
        engines: int = 1,
        planning: Planning | None = None,
        waits_for_drafts: bool = True,
    ) -> None:
        self.stall_s = math.inf  # a step that takes this long has stalled, and is no measure of a prefill
        self._controller = controller
        self._slo = slo
        self._planner = None if table is None else Planner(controller, table, planning or Planning())
        self._waits_for_drafts = waits_for_drafts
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

    def change_drafter(self, has_drafter: bool) -> None:
        """Forget how the drafter has fared, since it has other weights now, or none that can draft."""
        with self._lock:
            self._health = DrafterHealth()
            self._controller.change_drafter(has_drafter)
            self.publish()

    def publish(self) -> None:
        """Write the controller's proposal lengths to the table that the scheduler reads."""
        if self._planner is not None:
            self._planner.write()

    def on_step(self, step: Step) -> None:
        """Learn from one step of the engine."""
        with self._lock:
            engine = step.number >> ENGINE_SHIFT
            previous = self._latest_steps.get(engine)
            self._latest_steps[engine] = step
            self._meter.total.committed += sum([record.committed for record in step.rounds])
            if self._planner is not None and step.prospects is not None and step.decoding:
                self._planner.prospects.observe(step.prospects.share, step.prospects.survival)
            if previous is not None and step.number == previous.number + 1 and step.decoding:
                self._observe_round(drafting=previous, verifying=step)
            if step.prefill_tokens:
                self._count_prefill(step)

    def _observe_round(self, drafting: Step, verifying: Step) -> None:
        """Tell the controller of a round: one step drafted its proposals, and the next verified them."""
        # A request of which the drafter has missed tokens says nothing of how well it drafts.
        records = [record for record in verifying.decoding if record.request not in verifying.unsynced]
        self._check_health(records)
        self._controller.suspended = self._planner is not None and self.alarm is not None

        # A round runs from the end of one verification to the end of the next.
        seconds = (verifying.verify.end - drafting.verify.end) / _NS_PER_SECOND
        has_prefill = drafting.prefill_tokens > 0 or verifying.prefill_tokens > 0
        has_timed_out = drafting.remote is not None and drafting.remote.outcome == "timeout"
        is_timed = seconds > 0 and not (has_prefill or has_timed_out or drafting.catches_up)
        if drafting.catches_up and drafting.draft is not None:
            self._controller.observe_catching_up((drafting.draft.end - drafting.draft.start) / _NS_PER_SECOND)
        drafted = [record for record in records if not record.copied]
        self._controller.observe(
            batch=len(verifying.decoding),
            length=drafting.length,
            accepted=[min(record.accepted, drafting.length) for record in drafted],
            seconds=seconds if is_timed else None,
            parts=self._parts_of_round(drafting, verifying, records),
        )
        if self._planner is not None:
            self._planner.write_if_changed()

    def _check_health(self, records: list[Round]) -> None:
        """Judge the drafter by its own first drafts, whichever source proposed."""
        if self._health is None:
            return
        for record in records:
            # An adapter can spoil a sound drafter, so it may end an alarm but never raises one.
            is_evidence = record.adapter == NO_ADAPTER or self._health.broken
            if record.first_draft_right is not None and is_evidence:
                self._health.observe(record.request, record.first_draft_right)

    def _parts_of_round(self, drafting: Step, verifying: Step, records: list[Round]) -> RoundParts:
        """Describe a round, of which these `records` tell how the drafter fares."""
        batch = len(verifying.decoding)
        width = float(drafting.width)  # without trimming, even an empty slot takes a row
        if self._controller.model.is_trimmed:
            width = sum([record.proposed for record in verifying.decoding]) / batch

        drafting_seconds = None
        has_answered = drafting.remote is None or drafting.remote.outcome == "answered"
        if (
            drafting.draft is not None
            and has_answered
            and not drafting.skips_drafter
            and self._waits_for_drafts
        ):
            drafting_seconds = (drafting.draft.end - drafting.draft.start) / _NS_PER_SECOND
        return RoundParts(
            width=width,
            committed=1 + sum([record.accepted for record in verifying.decoding]) / batch,
            proposed=[record.proposed for record in records if not record.copied],
            passes=drafting.passes,
            drafting_seconds=drafting_seconds,
            first_drafts=[each.first_draft_right for each in records if each.first_draft_right is not None],
        )

    def _count_prefill(self, step: Step) -> None:
        """Charge a step's prefills with the time that its decoding requests would not have taken anyway."""
        controller = self._controller
        last_phase = step.draft or step.verify
        seconds = (last_phase.end - step.verify.start) / _NS_PER_SECOND
        if seconds >= self.stall_s:
            return
        if step.decoding and step.length in controller.lengths:
            round_seconds = controller.model.estimate([len(step.decoding)]).seconds  # [1, lengths]
            decoding_seconds = round_seconds[0, controller.lengths.index(step.length)]
            seconds = max(seconds - decoding_seconds, seconds / 10)  # at least a tenth of the step
        finished_prefills = [record for record in step.rounds if record.prefill and record.committed > 0]
        total = self._meter.total
        total.prefills += len(finished_prefills)
        total.prefill_tokens += step.prefill_tokens
        total.prefill_seconds += seconds

    def arrive(self, requests: int) -> None:
        """Count a request that has arrived. The rest of `requests` are those that the gateway refused."""
        with self._lock:
            self._meter.total.arrive(refused=requests - 1)

    def on_reply(
        self, ttft: float, decoding: float, tokens: int, sequences: int, prefill_tokens: int = 0
    ) -> None:
        """Count a finished reply, given the seconds until its first token and those after it."""
        with self._lock:
            met_slo = self._slo.is_met(ttft, decoding, tokens // sequences)
            self._meter.total.finish(
                tokens, missed=not met_slo, is_too_long=self._meter.is_too_long(prefill_tokens)
            )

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
                speedup=self._controller.speedup.over_plain,
            )

    def _measured_costs(self) -> MeasuredCosts | None:
        controller = self._controller
        if not controller.cost.rounds:
            return None
        total = self._meter.total
        estimate = controller.model.estimate(controller.tiers)
        tokens = estimate.tokens * controller.lookup_gains()[:, None]  # [tiers, lengths]
        return MeasuredCosts(
            batches=controller.tiers,
            lengths=list(controller.lengths),
            chosen=[controller.lengths[column] for column in controller.chosen()],
            round_seconds=estimate.seconds.round(6).tolist(),
            survival=controller.acceptance.survival().round(4).tolist(),
            prefill_token_seconds=total.prefill_seconds / max(total.prefill_tokens, 1),
            round_tokens=tokens.round(4).tolist(),
            largest_batch=controller.cost.largest_batch,
        )
