"""The table that shows how speculation fares with each LoRA adapter."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from foredraft.cluster.status import AdapterStatus, Status, TargetStatus
from foredraft.results import Acceptance

_HEADINGS = ("name", "requests\nended", "rounds", "mean\naccepted\nlength", "drafts\naccepted")


class AdapterTable(NamedTuple):
    """A table's text. The names in it come from a server, and have yet to be made printable."""

    headings: Sequence[str]
    rows: list[list[str]]


def adapter_table(status: Status) -> AdapterTable:
    """Return a row for the target's own name and one for each adapter, summed over the Target replicas.

    There are no rows if the application has no adapters.
    """
    reports_by_name: dict[str, list[AdapterStatus]] = defaultdict(list)
    for target in status.targets:
        if isinstance(target, TargetStatus):
            for name, report in target.adapters.items():
                reports_by_name[name].append(report)
    return AdapterTable(_HEADINGS, [_row(name, reports) for name, reports in reports_by_name.items()])


def _row(name: str, reports: Sequence[AdapterStatus]) -> list[str]:
    requests = sum(report.requests for report in reports)
    acceptance = Acceptance(
        rounds=sum(report.rounds for report in reports),
        proposed=sum(report.proposed for report in reports),
        accepted=sum(report.accepted for report in reports),
    )
    counts = [name, f"{requests:,}", f"{acceptance.rounds:,}"]
    if not acceptance.proposed:
        return [*counts, "-", "-"]
    return [*counts, f"{acceptance.mean_accepted_length:.2f}", f"{acceptance.rate:.0%}"]
