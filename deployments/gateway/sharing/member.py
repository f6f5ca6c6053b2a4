"""One gateway's dealings with the lead: it reports its own state, and applies the share that it gets back."""

import asyncio
import contextlib
import math
import time
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from foredraft.cluster.status import GatewayStatus
from foredraft.deployments.background import FailureLog
from foredraft.deployments.gateway.admission import Admission
from foredraft.deployments.gateway.pacing import Pacer
from foredraft.deployments.gateway.routing import Router
from foredraft.deployments.gateway.sharing.messages import Report, Share

_REPORT_SECONDS = 0.25
_MOST_REPORTS_PER_SECOND = 200  # over all members, so that a large fleet's reports do not crowd the lead
_MOST_REPORTS_PER_SECOND_WHEN_FULL = 500  # when every refusal would cause one
_FEW_MEMBERS = 8  # which cannot crowd the lead, since each waits for its answer
_LONGEST_REPORT_SECONDS = 1  # well under the silence after which the ledger closes an account

# Takes a report to the lead. It returns None if there is no lead just now, and raises if that fails.
Settle = Callable[[Report], Awaitable[Share | None]]


@dataclass(frozen=True)
class Census:
    """All the gateways of an application."""

    gateways: Sequence[GatewayStatus]
    departed_refusals: int = 0  # the rejected requests of those that are gone

    @property
    def ongoing_requests(self) -> int:
        return sum(gateway.ongoing_requests for gateway in self.gateways)

    @property
    def rejected_requests(self) -> int:
        return self.departed_refusals + sum(gateway.rejected_requests for gateway in self.gateways)

    @property
    def requests_by_reason(self) -> dict[str, int]:
        totals: Counter[str] = Counter()
        for gateway in self.gateways:
            totals.update(gateway.requests_by_reason)
        return totals


class Member:
    """The keeper of one gateway's part of one application's state."""

    def __init__(
        self,
        app: str,
        identity: GatewayStatus,
        settle: Settle,
        admission: Admission,
        router: Router,
        pacer: Pacer,
        dropped_spans: Callable[[], int] = lambda: 0,
    ) -> None:
        self.failures = FailureLog(f"Sharing the counts of {app} with its other gateways")
        self._id = uuid.uuid4().hex
        self._app = app
        self._identity = identity
        self._settle = settle
        self._admission = admission
        self._router = router
        self._pacer = pacer
        self._dropped_spans = dropped_spans

        self._last_share: Share | None = None
        self._is_alone = True  # the last report got no answer
        self._was_denied = False  # it got less than it asked for
        self._waiting = 0  # sequences
        self._wants_gateways = False
        self._census: Census | None = None
        self._is_due = asyncio.Event()
        self._next_report_done = asyncio.Event()

    async def keep_reporting(self) -> None:
        """Report until cancelled: regularly, and at once when something waits for an answer."""
        try:
            while True:
                await self.report()
                await self._wait_until_due()
        finally:
            self._go_on_alone()
            self._next_report_done.set()

    async def report(self) -> None:
        """Send one report, and apply its answer. Without one, go on with an equal part of the queue."""
        done = self._next_report_done
        self._next_report_done = asyncio.Event()
        self._is_due.clear()
        share = None
        try:
            with self.failures.guard():
                report = self._make_report()
                share = await self._settle(report)
                self._was_denied = share is not None and share.allowance < report.held + report.waiting
        finally:
            if share is None:
                self._go_on_alone()
            else:
                self._apply(share)
            done.set()

    async def make_room(self, sequences: int) -> None:
        """Ask the lead for a larger allowance if this request needs one. `Admission` then decides."""
        admission = self._admission
        if self._is_alone:
            admission.allowance = self._part_alone()
            return
        if admission.sequences + self._waiting < admission.allowance:
            return
        self._waiting += sequences
        try:
            await self._report_now()
            # Others may have used up the grant while it was on its way.
            while admission.sequences >= admission.allowance and not self._was_denied and not self._is_alone:
                await self._report_now()
        finally:
            self._waiting -= sequences

    def note_leaving(self) -> None:
        """Note that a request has ended. If a few others may be short of its place, the lead is told at once.

        In a large fleet that would crowd the lead, and this gateway's own next request takes the place.
        """
        share = self._last_share
        if share is not None and share.is_tight and 1 < share.members <= _FEW_MEMBERS and not self._is_alone:
            self._is_due.set()

    async def census(self) -> Census:
        """Return every gateway's counts, or only this one's if the lead cannot be reached."""
        if not self._is_alone:
            self._wants_gateways = True
            await self._report_now()
        return self._census or Census([self._own_status()])

    async def _wait_until_due(self) -> None:
        began = time.monotonic()
        members = 1 if self._last_share is None else self._last_share.members
        pause = min(max(members / _MOST_REPORTS_PER_SECOND, _REPORT_SECONDS), _LONGEST_REPORT_SECONDS)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(pause):
                await self._is_due.wait()
        if members > _FEW_MEMBERS and self._was_denied:
            least_pause = min(members / _MOST_REPORTS_PER_SECOND_WHEN_FULL, pause)
            await asyncio.sleep(began + least_pause - time.monotonic())

    async def _report_now(self) -> None:
        self._is_due.set()
        await self._next_report_done.wait()

    def _make_report(self) -> Report:
        wants_gateways = self._wants_gateways
        self._wants_gateways = False
        is_admitting = self._admission.is_admitting
        # A gateway that sends requests tells the targets of its own refusals.
        keeps_refusals = is_admitting or self._is_alone
        return Report(
            gateway=self._own_status(),
            member=self._id,
            room=self._admission.room(self._router.places),
            held=self._admission.sequences,
            waiting=self._waiting,
            is_admitting=is_admitting,
            refusals=0 if keeps_refusals else self._admission.take_refusals(),
            requests_by_target=self._router.requests_by_target(),
            streams_by_proxy=self._pacer.proxied_streams(self._app),
            prompts=self._router.take_sent_prompts(),
            wants_gateways=wants_gateways,
        )

    def _own_status(self) -> GatewayStatus:
        counts = {
            "ongoing_requests": self._admission.requests,
            "rejected_requests": self._admission.refused,
            "requests_by_reason": self._router.status().requests_by_reason,
            "dropped_spans": self._dropped_spans(),
        }
        return self._identity.model_copy(update=counts)

    def _apply(self, share: Share) -> None:
        self._last_share = share
        self._is_alone = False
        self._admission.allowance = share.allowance
        self._admission.refusals.add(share.refusals)
        self._router.note_other_gateways(share.members - 1, share.requests_by_target, share.prompts)
        self._pacer.note_elsewhere(self._app, share.streams_by_proxy)
        if share.gateways:
            self._census = Census(_one_for_each_gateway(share.gateways), share.departed_refusals)

    def _go_on_alone(self) -> None:
        self._is_alone = True
        self._census = None
        self._admission.allowance = self._part_alone()

    def _part_alone(self) -> int:
        """Return an equal part of the room, or less if the targets say that others have taken more."""
        room = self._admission.room(self._router.places)
        busy_others = 0 if self._last_share is None else self._last_share.busy_others
        return min(math.ceil(room / (busy_others + 1)), room - self._router.foreign_requests)


def _one_for_each_gateway(statuses: Sequence[GatewayStatus]) -> list[GatewayStatus]:
    """Add up the counts of members that are in the same gateway."""
    by_id: dict[str, GatewayStatus] = {}
    for status in statuses:
        twin = by_id.get(status.id)
        if twin is None:
            by_id[status.id] = status
            continue
        both = Census([twin, status])
        counts = {
            "ongoing_requests": both.ongoing_requests,
            "rejected_requests": both.rejected_requests,
            "requests_by_reason": both.requests_by_reason,
        }
        by_id[status.id] = status.model_copy(update=counts)
    return list(by_id.values())
