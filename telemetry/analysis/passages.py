"""A request's passage through its gateway: its waits, the targets that it was sent to, and any refusal."""

from collections.abc import Iterable
from typing import TypedDict

from foredraft.telemetry.analysis.stored import Batch, StoredSpan, StoredValue
from foredraft.telemetry.analysis.timeline import SpanTree


class GatewayStep(TypedDict):
    """One of a gateway's spans. Its start is in seconds from the request's arrival."""

    kind: str  # queue, route, retry, continuation or refusal
    start: float
    seconds: float
    attributes: dict[str, StoredValue]


class Passage(TypedDict):
    """One request in one gateway."""

    trace_id: str
    gateway: str
    parent_id: str  # the request's span on the target that answered it, if one did
    seconds: float
    attributes: dict[str, StoredValue]
    steps: list[GatewayStep]


def passages(batches: Iterable[Batch]) -> list[Passage]:
    """Return each passage in the batches that `TraceFiles.spans` yields, earliest first."""
    tree = SpanTree(batches)
    return [_passage(span, tree) for span in tree.named("foredraft.gateway")]


def _passage(gateway: StoredSpan, tree: SpanTree) -> Passage:
    spans: list[StoredSpan] = []
    for child in _in_order(tree.children[gateway.span_id]):
        spans += [child, *_in_order(tree.children[child.span_id])]
    steps = [
        GatewayStep(
            kind=span.name.removeprefix("foredraft."),
            start=(span.start - gateway.start) / 1e9,
            seconds=span.nanoseconds / 1e9,
            attributes=span.values(),
        )
        for span in spans
    ]
    return Passage(
        trace_id=gateway.trace_id,
        gateway=tree.replica_of[gateway.span_id],
        parent_id=gateway.parent_span_id,
        seconds=gateway.nanoseconds / 1e9,
        attributes=gateway.values(),
        steps=steps,
    )


def _in_order(spans: list[StoredSpan]) -> list[StoredSpan]:
    return sorted(spans, key=lambda span: (span.start, span.end))
