"""One target as the gateway knows it: its work, its speed, and whether it should be given more."""

import math
from dataclasses import dataclass, field

from foredraft.cluster.policies.routing import Backlog
from foredraft.deployments.messages import TargetLoad

HEALTH_VERDICT_SECONDS = 15  # longer than Serve takes to stop a target whose health checks fail
_MOST_MISSED_POLLS = 3


@dataclass(slots=True, eq=False)
class KnownTarget:
    """One Target replica.

    When no target answers a poll, the cause may be on the gateway's side. So silence counts against a target
    only once it has missed polls that another one answered.
    """

    pool: str
    node: str | None = None
    backlog: Backlog = field(default_factory=Backlog)  # its requests include `foreign_requests`
    foreign_requests: int = 0  # from other gateways, as of the last poll or the last share
    max_batch: int = 0  # 0 until it has answered a poll
    model_names: tuple[str, ...] = ()

    is_stalled: bool = False  # by its own report
    is_shunned: bool = False  # a call has failed, so other targets are preferred
    failed_at: float = -math.inf  # when that was

    is_overlooked: bool = False  # Serve's list of replicas is incomplete, and lacks it
    missed_polls: int = 0  # in a row
    missed_polls_of_others: int = 0  # those of them that another target answered
    missed_polls_unlisted: int = 0  # counted apart, since it may be stopping, and is then not asked
    silent_seconds: float = 0  # since it answered a poll or sent part of a reply

    @property
    def own_requests(self) -> int:
        return self.backlog.requests - self.foreign_requests

    @property
    def is_silent(self) -> bool:
        return self.missed_polls >= _MOST_MISSED_POLLS

    @property
    def is_unreachable(self) -> bool:
        """Whether its process seems to be frozen, or its node cut off."""
        return self.missed_polls_of_others >= _MOST_MISSED_POLLS

    @property
    def has_vanished(self) -> bool:
        return self.missed_polls_unlisted >= _MOST_MISSED_POLLS

    @property
    def is_usable(self) -> bool:
        return not self.is_stalled and not self.is_unreachable

    def seems_sound(self, now: float) -> bool:
        """Return whether nothing suggests that its engine has already died."""
        return not self.missed_polls and now - self.failed_at > HEALTH_VERDICT_SECONDS

    def count_foreign_requests(self, count: int) -> None:
        self.backlog.requests = self.own_requests + count
        self.foreign_requests = count

    def take_report(self, load: TargetLoad, asked_at: float) -> None:
        self.count_foreign_requests(max(load.ongoing_requests - self.own_requests, 0))
        self.model_names = load.model_names
        self.backlog.speed = load.speed
        self.max_batch = load.max_batch

        self.is_stalled = load.stalled
        if asked_at >= self.failed_at:
            self.is_shunned = False
        self.missed_polls = 0
        self.missed_polls_of_others = 0
        self.missed_polls_unlisted = 0
        self.silent_seconds = 0

    def miss_poll(self, seconds: float, others_answered: bool, now: float) -> None:
        """Note a poll without its answer, which came `seconds` after the one before."""
        if now - self.failed_at > HEALTH_VERDICT_SECONDS:
            self.is_shunned = False
        if self.is_overlooked:
            self.missed_polls_unlisted += 1
            return
        self.missed_polls += 1
        self.silent_seconds += seconds
        if others_answered:
            self.missed_polls_of_others += 1
