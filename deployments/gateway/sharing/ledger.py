"""The lead's record of what every gateway of an application holds. It knows nothing of Ray."""

import time
from collections import Counter, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import takewhile

from foredraft.deployments.gateway.admission import Refusals
from foredraft.deployments.gateway.sharing.messages import Report, SentPrompt, Share

SILENCE_SECONDS = 3  # after which a gateway is taken for dead, and its part of the queue is free
_SPARE_SHARE = 8  # a gateway may grow by one part in this many without asking again
_MOST_PROMPTS = 4096  # that are kept for the gateways which have not had them
_MOST_DEPARTED = 1024  # gateways whose counts are kept apart, in case they report again


@dataclass
class _Account:
    report: Report
    reserved: int  # the sequences that it holds or may admit
    reported_at: float
    prompts_seen: int  # the number of the last that it was sent


class Ledger:
    """The accounts of one application's gateways."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._accounts: dict[str, _Account] = {}  # by member, the longest silent first
        self._reserved = 0
        self._requests_by_target: Counter[str] = Counter()
        self._streams_by_proxy: Counter[str] = Counter()
        self._refusals = Refusals(clock)
        self._prompts: deque[tuple[int, str, SentPrompt]] = deque(maxlen=_MOST_PROMPTS)  # number and sender
        self._prompt_count = 0
        self._departed: dict[str, int] = {}  # the rejected requests of each
        self._forgotten_refusals = 0

    def settle(self, report: Report) -> Share:
        """Put a gateway's report in place of its last, and return its share."""
        member = report.member
        self._close_silent_accounts()
        self._departed.pop(member, None)
        prompts_seen = self._close(member).prompts_seen if member in self._accounts else 0

        others = [account.report for account in self._accounts.values()]
        allowance = self._allowance(report, members=len(others) + 1)
        reserved = max(allowance, report.held)
        self._refusals.add(report.refusals)
        # Refusals reach a target along with a request, so they go to a gateway that is sending some.
        will_admit = report.waiting > 0 and allowance > report.held
        share = Share(
            allowance=allowance,
            members=len(others) + 1,
            busy_others=sum(1 for other in others if other.held),
            is_tight=2 * (self._reserved + reserved) >= report.room,
            refusals=self._refusals.take() if will_admit or report.is_admitting else 0,
            requests_by_target=dict(self._requests_by_target),
            streams_by_proxy=dict(self._streams_by_proxy),
            prompts=self._prompts_since(prompts_seen, member),
            gateways=[each.gateway for each in [report, *others]] if report.wants_gateways else (),
            departed_refusals=self._departed_refusals() if report.wants_gateways else 0,
        )
        self._open(report, reserved)
        return share

    def _allowance(self, report: Report, members: int) -> int:
        """Return what the gateway needs and a little more, as far as the others leave room."""
        available = report.room - self._reserved
        needed = report.held + report.waiting
        # The last of the room is given out only on request, so that none lies idle while others are refused.
        plenty = max(available - needed - report.room // _SPARE_SHARE, 0)
        spare = min(report.held // _SPARE_SHARE, plenty // members)
        return min(needed + spare, available)

    def _open(self, report: Report, reserved: int) -> None:
        for prompt in report.prompts:
            self._prompt_count += 1
            self._prompts.append((self._prompt_count, report.member, prompt))
        self._accounts[report.member] = _Account(report, reserved, self._clock(), self._prompt_count)
        self._reserved += reserved
        self._requests_by_target.update(report.requests_by_target)
        self._streams_by_proxy.update(report.streams_by_proxy)

    def _close(self, member: str) -> _Account:
        account = self._accounts.pop(member)
        self._reserved -= account.reserved
        _take_away(self._requests_by_target, account.report.requests_by_target)
        _take_away(self._streams_by_proxy, account.report.streams_by_proxy)
        return account

    def _close_silent_accounts(self) -> None:
        oldest = self._clock() - SILENCE_SECONDS
        silent = list(takewhile(lambda member: self._accounts[member].reported_at < oldest, self._accounts))
        for member in silent:
            self._departed[member] = self._close(member).report.gateway.rejected_requests
        while len(self._departed) > _MOST_DEPARTED:
            self._forgotten_refusals += self._departed.pop(next(iter(self._departed)))

    def _departed_refusals(self) -> int:
        return self._forgotten_refusals + sum(self._departed.values())

    def _prompts_since(self, seen: int, member: str) -> list[SentPrompt]:
        """Return the prompts after the one of this number that other gateways have sent, the oldest first."""
        newest_first = takewhile(lambda entry: entry[0] > seen, reversed(self._prompts))
        prompts = [prompt for _, sender, prompt in newest_first if sender != member]
        return prompts[::-1]


def _take_away(totals: Counter[str], counts: Mapping[str, int]) -> None:
    """Subtract in place, keeping no zeros. Counter's own `-=` would go through all of the totals."""
    for key, count in counts.items():
        totals[key] -= count
        if totals[key] <= 0:
            del totals[key]
