"""A finished span, and what a target's and a gateway's spans of a request have in common."""

from collections.abc import Iterable, Iterator

import msgspec

from foredraft.telemetry.context import TraceContext, new_span_id
from foredraft.telemetry.records import Interval
from foredraft.telemetry.tags import TAG_PREFIX

Value = str | int | float | bool | list[str] | list[int]
Attributes = dict[str, Value]

FIRST_SERVER_ERROR = 500  # of HTTP's statuses; one below it is no fault of ours, and so no span's error
_OWN_TO_A_REPLICA = ("host.name", "foredraft.hardware")


class Span(msgspec.Struct, gc=False):
    """A finished span, ready for an exporter."""

    name: str
    trace_id: str
    span_id: str
    parent_id: str  # empty for the root of a trace
    time: Interval
    attributes: Attributes
    is_server: bool = False
    error: str | None = None
    drafter: tuple[str, str] | None = None  # the replica and the node, for work that a remote drafter did
    trace_state: str = ""

    def child(self, name: str, time: Interval, attributes: Attributes) -> "Span":
        """Return a new span under this one."""
        return Span(
            name, self.trace_id, new_span_id(), self.span_id, time, attributes, trace_state=self.trace_state
        )

    def fail(self, error: str | None) -> None:
        """Mark the span with the type of an error, if there is one."""
        if error:
            self.error = error
            self.attributes["error.type"] = error


def server_span(name: str, context: TraceContext, end_ns: int, attributes: Attributes) -> Span:
    """Return the span that stands for a whole request under its caller's, with the request's tags."""
    tags: Attributes = {TAG_PREFIX + key: value for key, value in context.tags.items()}
    if context.dropped_tags:
        tags["foredraft.dropped_tags"] = context.dropped_tags
    return Span(
        name=name,
        trace_id=context.trace_id,
        span_id=context.span_id or new_span_id(),
        parent_id=context.parent_id,
        time=Interval(context.received_ns, max(end_ns, context.received_ns)),
        attributes=attributes | tags,
        is_server=True,
        trace_state=context.trace_state,
    )


def by_resource(spans: Iterable[Span], own: Attributes) -> Iterator[tuple[Attributes, list[Span]]]:
    """Group spans under the resource of whoever did their work: the replica's `own`, or a drafter's."""
    groups: dict[tuple[str, str] | None, list[Span]] = {}
    for span in spans:
        groups.setdefault(span.drafter, []).append(span)

    for drafter, group in groups.items():
        if drafter is None:
            yield own, group
        else:
            replica, node = drafter
            resource = {key: value for key, value in own.items() if key not in _OWN_TO_A_REPLICA}
            resource["service.name"] = f"{own['service.name']}-drafter"
            resource["service.instance.id"] = replica
            resource["host.id"] = node
            resource["foredraft.role"] = "drafter"
            yield resource, group
