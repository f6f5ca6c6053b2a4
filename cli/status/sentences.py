"""Say in sentences what a status holds: what is wrong, what each policy decided, and what to do about it.

The policies word their own reasons, which are quoted here as they are. A later release may report a limit or
an alarm that this one does not know. It is then shown without advice.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from foredraft.cluster.status import (
    LEARNING_ALARM,
    SILENT_ALARM,
    STALLED_ALARM,
    DoorStatus,
    DrafterStatus,
    Status,
    TargetStatus,
)


@dataclass(frozen=True)
class Remark:
    """A statement, and under it the reason for it or the advice that goes with it."""

    statement: str
    detail: str = ""


@dataclass(frozen=True)
class _Limit:
    """What stops a target from serving more, and what its operator can do."""

    name: str
    advice: str


_LIMITS = {
    "batch": _Limit(
        name="a full batch",
        advice="A replica with a full batch queues further requests. To serve more, add replicas or raise "
        "`max_num_seqs` in `target.engine_args`.",
    ),
    "tpot": _Limit(
        name="the time per output token",
        advice="In a larger batch, tokens would come too slowly for `slo.tpot_ms`. To serve more, add "
        "replicas or raise that objective.",
    ),
    "ttft": _Limit(
        name="the time to the first token",
        advice="In a larger batch, first tokens would come too late for `slo.ttft_ms`. To serve more, add "
        "replicas or raise that objective.",
    ),
    "unreachable": _Limit(
        name="latency",
        advice="Even a lone request misses the latency objectives, as is usual on a CPU. Requests are still "
        "served. Set `slo.tpot_ms` and `slo.ttft_ms` to what this hardware can meet, or use faster hardware.",
    ),
}

_ALARM_ADVICE = {  # by a part of the alarm
    "the drafter is broken": "Replies are still correct, but no faster than plain decoding. "
    "`foredraft check CONFIG` compares the drafter with the target.",
    STALLED_ALARM: "Its requests go to other targets, or wait for one. It is replaced if it stays so.",
    SILENT_ALARM: "Its process may be frozen, or its node cut off. If another target answers, this one gets "
    "no new requests, and those that it has move after `limits.stall_s`.",
}
_SHORTFALL_ADVICE = {
    "bounds": "Raise `target.max_replicas`, or loosen `slo`. `foredraft size` says how many it would take.",
    "prompts": "More replicas cannot help those, so the pool is sized for the other requests. Raise "
    "`slo.ttft_ms`, or `target.tensor_parallel_size` to read a prompt faster.",
    "latency": "More replicas cannot help, so none is started for these misses. Raise `slo.tpot_ms`, or use "
    "faster hardware.",
}
_STALE_ADVICE = "Requests are still routed, by what was last known. The gateway's log has more."
_WAITING_ADVICE = (
    "Ray has found no node with that much free. Add a node, or ask for less. `foredraft plan CONFIG` shows "
    "what fits."
)
_ABSENCE_ADVICE = "The other models are served, and this one will be as soon as it runs."
_FAILURE_ADVICE = "`serve status` has the whole message."


def readiness(status: Status) -> str:
    """Say whether the application can serve."""
    if status.ready:
        sentence = f"The application {status.app} is ready."
    elif any(target.state == "RUNNING" for target in status.targets):
        sentence = f"The application {status.app} is not ready: no target replica can take a request."
    else:
        sentence = f"The application {status.app} is not ready: no target replica is running."
    if status.rehearsal:
        sentence += "\nIt is rehearsed on the CPU: replicas are placed on GPUs, but do not use them."
    return sentence


def problems(status: Status) -> Iterator[Remark]:
    """Describe each failure, each alarm, each pool that lacks a node or misses its SLO, and what is stale."""
    for failure in status.failures:
        yield Remark(f"FAILED: {failure}", _FAILURE_ADVICE)
    for alarm in status.alarms:  # each starts with the id of its target, unless it is about learning
        if alarm.startswith(LEARNING_ALARM):
            yield Remark(f"ALARM on {alarm}.", "Requests are served all the same.")
            continue
        advice = next((advice for part, advice in _ALARM_ADVICE.items() if part in alarm), "")
        yield Remark(f"ALARM on target {alarm}.", advice)
    for waiting in status.waiting:  # each starts with the name of its pool
        yield Remark(f"WAITING in the pool {waiting}.", _WAITING_ADVICE)
    for pool, decision in status.scaling.items():
        if decision.shortfall is not None:
            advice = _SHORTFALL_ADVICE.get(decision.shortfall, "")
            yield Remark(f"SLO MISSED in the pool {pool}: {decision.shortfall_reason}.", advice)
    for stale in status.stale:
        yield Remark(f"STALE: {stale}.", _STALE_ADVICE)
    for warning in status.warnings:
        yield Remark(f"WARNING: {warning}")


def door_problems(status: DoorStatus) -> Iterator[Remark]:
    """Describe each application that a door cannot serve, and each of its warnings."""
    for app, cause in status.absent.items():
        yield Remark(f"ABSENT: the application {app}, since {cause}.", _ABSENCE_ADVICE)
    for warning in status.warnings:
        yield Remark(f"WARNING: {warning}.")


def proposal_lengths(status: Status) -> Iterator[Remark]:
    """Say how many drafts each target proposes and why, what its lookups add, and what it all gains."""
    if status.method == "none":
        return
    for target in _answering_targets(status):
        if target.proposal_length:
            statement = f"Target {target.id} proposes {_count(target.proposal_length, 'draft')} a round."
        else:
            otherwise = "except from its lookup" if target.lookup_rounds else "and so decodes plainly"
            statement = f"Target {target.id} proposes no drafts, {otherwise}."
        yield Remark(statement, f"Reason: {target.length_reason}.")
        if target.lookup_rounds:
            yield Remark(
                f"Target {target.id} has copied from the context in "
                f"{target.lookup_rounds / target.rounds:.0%} of its rounds, which committed "
                f"{1 + target.lookup_accepted / target.lookup_rounds:.1f} tokens each."
            )
        if target.speedup is not None:
            yield Remark(
                f"Target {target.id} has lately been {target.speedup:.2f}x as fast as its plain steps."
            )


def loads(status: Status) -> Iterator[Remark]:
    """Compare each target's demand with its capacity, and then explain each of the limits once."""
    advice: list[str] = []
    for target in _answering_targets(status):
        capacity = target.capacity
        if capacity.limit == "unmeasured":
            yield Remark(f"Target {target.id} has served too little to know its capacity.")
            continue
        limit = _LIMITS.get(capacity.limit, _Limit(name=capacity.limit, advice=""))
        yield Remark(
            f"Target {target.id} is asked for {target.demand_tokens_per_second:,.0f} tokens a second, "
            f"and can serve {capacity.tokens_per_second:,.0f}.",
            f"That capacity is at batch {capacity.batch}, and is limited by {limit.name}.",
        )
        if limit.advice and limit.advice not in advice:
            advice.append(limit.advice)
    yield from map(Remark, advice)


def overlaps(status: Status) -> Iterator[Remark]:
    """Say how well each drafter does at drafting the next round while its target verifies this one."""
    for drafter in status.drafters:
        if not isinstance(drafter, DrafterStatus) or drafter.overlap is None:
            continue
        overlap = drafter.overlap
        rounds = overlap.hits + overlap.misses
        if rounds:
            yield Remark(
                f"Drafter {drafter.id} had {overlap.hits / rounds:.0%} of its proposals ready in advance.",
                f"It last prepared for {_count(overlap.fan_out, 'possible outcome')} of the target's check.",
            )


def scaling(status: Status) -> Iterator[Remark]:
    """Say how many replicas each pool that scales wants, and why."""
    for pool, decision in status.scaling.items():
        statement = f"The pool {pool} wants {_count(decision.replicas, 'replica')}."
        yield Remark(statement, f"Reason: {decision.reason}.")


def routing(status: Status) -> Iterator[Remark]:
    """Say by which rules the gateway has chosen a target for its requests."""
    requests_by_reason = status.routing.requests_by_reason
    for reason, requests in requests_by_reason.items():
        yield Remark(f'The gateway routed {_count(requests, "request")} by the rule "{reason}".')
    if requests_by_reason:
        yield Remark(f'Its latest choice was "{status.routing.last}".')


def _answering_targets(status: Status) -> list[TargetStatus]:
    return [target for target in status.targets if isinstance(target, TargetStatus)]


def _count(number: int, noun: str) -> str:
    """Return a phrase such as "1 replica" or "2 replicas"."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"
