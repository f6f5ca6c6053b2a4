"""Turn a length controller's decisions into the contents of the length table.

The controller chooses the drafter's length. Where a lookup runs beside the drafter, a step's width may be
more.
"""

import mmap
from dataclasses import dataclass

from foredraft.cluster.policies.copying import Prospects, Retrials, best_shape
from foredraft.cluster.policies.length import LengthController
from foredraft.engine.length_table import (
    READS_EVERY_STEP,
    READS_NOTHING,
    READS_PROMPTS_LATER,
    write_prices,
    write_shapes,
)


@dataclass(frozen=True)
class Planning:
    """What a planner must know of its engine."""

    looks_up: bool = False
    trims_on_host: bool = False
    least_length: int = 1  # at which the drafter does no more than keep its cache filled
    may_miss_prompts: bool = (
        False  # a broken drafter is not even shown them, and an idle one may put them off
    )


class Planner:
    """Keeps one engine's length table up to date."""

    def __init__(self, controller: LengthController, table: mmap.mmap, planning: Planning) -> None:
        self.prospects = Prospects(controller.model.widths[-1])
        self._controller = controller
        self._table = table
        self._planning = planning
        self._retrials = Retrials()
        self._written_for: tuple[int, int] | None = None  # the controller's plan, and the tier in use

    def write_if_changed(self) -> None:
        """Write the table if the controller has a new plan, or the batch size has moved to another tier."""
        if self._written_for != (self._controller.plans, self._controller.current_tier()):
            self.write()

    def write(self) -> None:
        """Write the table."""
        controller = self._controller
        planning = self._planning
        self._written_for = (controller.plans, controller.current_tier())
        widths = bytearray(controller.plan)
        lengths = bytearray(controller.plan)
        if planning.trims_on_host:
            write_prices(self._table, controller.tiers, controller.model.prices(controller.tiers))

        is_timing_plain = controller.is_probing and controller.plan[controller.batch] == 0
        if planning.looks_up and planning.trims_on_host and not is_timing_plain:
            widths[:] = bytes([controller.model.widths[-1]]) * len(widths)  # what is not needed is trimmed
        elif planning.looks_up and not controller.is_probing:
            self._reshape_current_tier(widths, lengths)

        if controller.suspended and planning.may_miss_prompts:
            lengths = lengths.replace(bytes([0]), bytes([READS_NOTHING]))
        elif planning.may_miss_prompts:
            self._mark_idle_tiers(lengths)
        write_shapes(self._table, bytes(widths), bytes(lengths))

    def _mark_idle_tiers(self, lengths: bytearray) -> None:
        """Let the drafter put off prompts where length 0 is the choice, and not merely being timed."""
        controller = self._controller
        start = 1
        for largest_batch, column in zip(controller.tiers, controller.chosen(), strict=True):
            end = largest_batch + 1
            if controller.lengths[column] == 0:
                lengths[start:end] = lengths[start:end].replace(bytes([0]), bytes([READS_PROMPTS_LATER]))
            start = end

    def _reshape_current_tier(self, widths: bytearray, lengths: bytearray) -> None:
        controller = self._controller
        model = controller.model
        latest_batch = controller.batch
        planned = controller.plan[latest_batch]
        allowed = controller.allowed_widths()
        least_length = self._planning.least_length
        shape, gain = best_shape(model, self.prospects, latest_batch, planned, least_length, allowed)
        controller.gain_by_reshaping = gain
        width = self._retrials.width(
            model, self.prospects, latest_batch, shape.width, allowed, now=controller.rounds
        )

        tier = controller.current_tier()
        first_batch = controller.tiers[tier - 1] + 1 if tier else 1
        only_fills_cache = planned > 0 and shape.length == 0
        for batch in range(first_batch, controller.tiers[tier] + 1):
            widths[batch] = width
            lengths[batch] = READS_EVERY_STEP if only_fills_cache else shape.length
