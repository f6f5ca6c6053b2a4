"""Lay a status out on a terminal, for a reader who has not seen the docs.

From the top: what the application serves, whatever needs attention, a table of each kind of replica, the
decisions of the policies, and a legend. `sentences` has the wording of the parts that are prose. All of it
fits 80 columns, and every piece of text goes through `printable`, since most of it comes from a server.
"""

import textwrap
from collections.abc import Iterable, Sequence

from rich.padding import Padding
from rich.rule import Rule
from rich.table import Table

from foredraft.cli.output.terminal import out, printable
from foredraft.cli.status import sentences
from foredraft.cli.status.adapters import adapter_table
from foredraft.cli.status.learning import describe_learning
from foredraft.cli.status.sentences import Remark
from foredraft.cluster.status import DoorStatus, DrafterStatus, ReplicaStatus, Status, TargetStatus
from foredraft.results import Acceptance

_WIDTH = 80
_INDENT = "  "
_NODE_ID_CHARACTERS = 6

_REPLICA_HEADINGS = ("replica", "state", "hardware", "node")
_TARGET_HEADINGS = ("requests\nnow", "mean\naccepted\nlength", "drafts\naccepted")
_DRAFTER_HEADINGS = ("requests\nnow", "targets\nserved", "cache\nused", "evictions")
_GATEWAY_HEADINGS = ("replica", "application", "node", "requests\nnow", "refused for\noverload")

_PLACEMENTS = {
    "colocated": "colocated (each target replica drafts for itself)",
    "disaggregated": "disaggregated (drafters are replicas of their own)",
}

_SPECULATION_TERMS = {
    "target": "The model whose output you get.",
    "drafter": "Guesses the next tokens (drafts) for the target to check.",
    "round": "One check of a request's drafts by the target.",
    "proposal length": "How many drafts are proposed in a round.",
    "mean accepted length": "Tokens gained a round, with the target's own token. Plain decoding gains 1.",
    "drafts accepted": "The share of the proposed drafts that the target kept.",
    "batch": "How many requests a replica decodes at once.",
}
_DRAFTER_TERMS = {
    "cache used": "The share of a drafter's KV cache that is in use.",
    "evictions": "Idle requests that a drafter dropped to make room.",
}
_SCALING_TERMS = {
    "headroom": "Spare capacity that a pool keeps, as a factor.",
}


def print_status(status: Status) -> None:
    """Print the whole status. A section with nothing to say is left out."""
    _print_application(status)
    _print_legend([status])


def print_door_status(status: DoorStatus) -> None:
    """Print a door's own problems, and then each of its applications."""
    readiness = "is ready" if status.ready else "is not ready, since none of its models is"
    listed = ", ".join([*status.applications, *status.absent])
    _print_wrapped(f"The door {status.app} {readiness}. Its applications are: {listed}.")
    _print_remarks("Needs attention", sentences.door_problems(status))
    for application in status.applications.values():
        out.print()
        out.print(Rule(printable(application.app)), width=_line_width())
        _print_application(application)
    if status.applications:
        _print_legend(list(status.applications.values()))


def _print_application(status: Status) -> None:
    _print_summary(status)
    _print_remarks("Needs attention", sentences.problems(status))
    _print_targets(status)
    _print_adapters(status)
    _print_drafters(status)
    _print_gateways(status)
    _print_remarks("Proposal length", sentences.proposal_lengths(status))
    _print_remarks("Learning", map(Remark, describe_learning(status)))
    _print_remarks("Load", sentences.loads(status))
    _print_remarks("Drafting ahead", sentences.overlaps(status))
    _print_remarks("Scaling", sentences.scaling(status))
    _print_remarks("Routing", sentences.routing(status))


def _print_summary(status: Status) -> None:
    _print_wrapped(sentences.readiness(status))
    facts = {"target model": status.model}
    if status.method == "none":
        facts["method"] = "none (plain decoding, without speculation)"
    else:
        if status.drafter_model:
            facts["drafter model"] = status.drafter_model
        facts["method"] = status.method
        facts["placement"] = _PLACEMENTS.get(status.placement, status.placement)
        if status.proposal_length == "auto":
            facts["proposal length"] = "auto (each target replica chooses its own)"
        else:
            facts["proposal length"] = str(status.proposal_length)
    facts["requests"] = (
        f"{status.ongoing_requests:,} in progress, {status.rejected_requests:,} refused for overload so far"
    )
    _print_definitions(facts)


def _print_targets(status: Status) -> None:
    _print_heading("Target replicas")
    if not status.targets:
        _print_wrapped("There are none. A pool that has scaled to zero starts one on request.", depth=1)
        return
    has_remote_drafters = status.placement == "disaggregated"
    headings = [*_REPLICA_HEADINGS, *_TARGET_HEADINGS]
    if has_remote_drafters:
        headings.append("drafter")
    rows = []
    for target in status.targets:
        row = _replica_cells(target)
        if isinstance(target, TargetStatus):
            row += _target_cells(target)
            if has_remote_drafters:
                row.append(target.drafter or "none")
        rows.append(row)
    _print_replica_table(headings, rows)


def _print_adapters(status: Status) -> None:
    table = adapter_table(status)
    if table.rows:
        _print_heading("Adapters")
        _print_replica_table(table.headings, table.rows)


def _print_drafters(status: Status) -> None:
    if not status.drafters:
        return
    _print_heading("Drafter replicas")
    rows = []
    for drafter in status.drafters:
        row = _replica_cells(drafter)
        if isinstance(drafter, DrafterStatus):
            row += _drafter_cells(drafter)
        rows.append(row)
    _print_replica_table([*_REPLICA_HEADINGS, *_DRAFTER_HEADINGS], rows)


def _print_gateways(status: Status) -> None:
    if len(status.gateways) < 2:  # the summary has the counts of an only one
        return
    _print_heading("Gateways")
    rows = [
        [each.id, each.app, _node_cell(each.node), str(each.ongoing_requests), str(each.rejected_requests)]
        for each in status.gateways
    ]
    _print_replica_table(_GATEWAY_HEADINGS, rows)


def _node_cell(node: str | None) -> str:
    return node[:_NODE_ID_CHARACTERS] if node else "-"


def _replica_cells(replica: ReplicaStatus) -> list[str]:
    """Return the cells under `_REPLICA_HEADINGS`, which Serve knows even of a replica that did not answer."""
    state = replica.state.lower().replace("_", " ")
    if isinstance(replica, TargetStatus) and replica.stalled:
        state = "stalled"
    hardware = f"{replica.gpus:g}x {replica.hardware}" if replica.gpus else replica.hardware
    return [replica.id, state, hardware, _node_cell(replica.node)]


def _target_cells(target: TargetStatus) -> list[str]:
    """Return the cells under `_TARGET_HEADINGS`."""
    requests = str(target.ongoing_requests)
    if not target.proposed:
        return [requests, "-", "-"]
    acceptance = Acceptance(target.rounds, target.proposed, target.accepted)
    return [requests, f"{acceptance.mean_accepted_length:.2f}", f"{acceptance.rate:.0%}"]


def _drafter_cells(drafter: DrafterStatus) -> list[str]:
    """Return the cells under `_DRAFTER_HEADINGS`."""
    cache_used = drafter.kv_blocks_used / max(drafter.kv_blocks, 1)
    return [str(drafter.requests), str(len(drafter.targets)), f"{cache_used:.0%}", str(drafter.evictions)]


def _print_replica_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print a row for each replica. One that did not answer has a short row, which a note explains."""
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    _print_indented(table)
    if any(len(row) < len(headings) for row in rows):
        _print_wrapped("A replica without figures is starting or stopping, or did not answer.", depth=1)


def _print_legend(statuses: Sequence[Status]) -> None:
    terms = dict(_SPECULATION_TERMS)
    if any(status.drafters for status in statuses):
        terms |= _DRAFTER_TERMS
    if any(status.scaling for status in statuses):
        terms |= _SCALING_TERMS
    _print_heading("Terms")
    _print_definitions(terms)


def _print_remarks(heading: str, remarks: Iterable[Remark]) -> None:
    remarks = list(remarks)
    if remarks:
        _print_heading(heading)
    for remark in remarks:
        _print_wrapped(remark.statement, depth=1)
        if remark.detail:
            _print_wrapped(remark.detail, depth=2)


def _print_heading(heading: str) -> None:
    out.print()
    out.print(heading, style="bold")


def _print_definitions(definitions: dict[str, str]) -> None:
    """Print names in one column and their values in the next."""
    table = Table(box=None, pad_edge=False, show_header=False)
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for name, value in definitions.items():
        table.add_row(name, printable(value))
    _print_indented(table)


def _print_indented(table: Table) -> None:
    out.print(Padding.indent(table, len(_INDENT)), width=_line_width())


def _print_wrapped(text: str, depth: int = 0) -> None:
    indent = _INDENT * depth
    for paragraph in printable(text).splitlines():
        lines = textwrap.wrap(
            paragraph, _line_width(), initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False
        )
        out.print("\n".join(lines), soft_wrap=True)


def _line_width() -> int:
    return min(out.width, _WIDTH)
