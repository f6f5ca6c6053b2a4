"""Count requests that no target has answered, so that a storm of refusals takes few spans and loses none."""

from foredraft.telemetry.tags import TAG_PREFIX
from foredraft.telemetry.tracing.gateway_trace import REQUESTS_ATTRIBUTE
from foredraft.telemetry.tracing.span import Span

_MOST_KINDS = 64
_DROPPED_TAGS = "foredraft.dropped_tags"
_NO_PART_OF_A_KIND = ("gen_ai.response.id", _DROPPED_TAGS, REQUESTS_ATTRIBUTE)
_CHOSEN_BY_THE_CLIENT = (TAG_PREFIX, "gen_ai.request.model")


class UnansweredCounts:
    """Gateway spans, with one for each kind of request: each combination of status, model and tags.

    When there are too many kinds, the tag that has the most values is left out, such as a user's id.
    The counts by the other tags stay exact.
    """

    def __init__(self) -> None:
        self._spans: dict[str, Span] = {}  # the first of each kind
        self._counts: dict[str, int] = {}
        self._left_out: set[str] = set()  # names of attributes

    @property
    def is_empty(self) -> bool:
        return not self._spans

    def add(self, span: Span) -> None:
        self._add(span, requests=1)
        while len(self._spans) > _MOST_KINDS:
            most_varied = self._most_varied_attribute()
            if most_varied is None:
                return
            self._left_out.add(most_varied)
            counted = [(first, self._counts[kind]) for kind, first in self._spans.items()]
            self._spans = {}
            self._counts = {}
            for first, requests in counted:
                self._add(first, requests)

    def spans(self) -> list[Span]:
        """Return each kind's span, which says how many requests it stands for."""
        for kind, span in self._spans.items():
            span.attributes[REQUESTS_ATTRIBUTE] = self._counts[kind]
        return list(self._spans.values())

    def _add(self, span: Span, requests: int) -> None:
        for name in self._left_out & span.attributes.keys():
            del span.attributes[name]
            dropped = span.attributes.get(_DROPPED_TAGS)
            span.attributes[_DROPPED_TAGS] = dropped + 1 if isinstance(dropped, int) else 1
        kind = str([item for item in span.attributes.items() if item[0] not in _NO_PART_OF_A_KIND])
        self._spans.setdefault(kind, span)
        self._counts[kind] = self._counts.get(kind, 0) + requests

    def _most_varied_attribute(self) -> str | None:
        values: dict[str, set[str]] = {}
        for span in self._spans.values():
            for name, value in span.attributes.items():
                if name.startswith(_CHOSEN_BY_THE_CLIENT):
                    values.setdefault(name, set()).add(str(value))
        return max(values, key=lambda name: len(values[name]), default=None)
