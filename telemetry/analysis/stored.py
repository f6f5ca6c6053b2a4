"""Spans as trace files store them: the parts of OTLP JSON that the analysis reads, and no others."""

from collections.abc import Sequence

import msgspec

StoredValue = int | str | float | bool | Sequence["StoredValue"] | None


class _ArrayValue(msgspec.Struct, gc=False):
    values: list["_AnyValue"] = []


class _AnyValue(msgspec.Struct, rename="camel", omit_defaults=True, gc=False):
    """An attribute's value, which is in whichever field has its type."""

    int_value: int | None = None
    string_value: str | None = None
    double_value: float | None = None
    bool_value: bool | None = None
    array_value: _ArrayValue | None = None

    def plain(self) -> StoredValue:
        if self.array_value is not None:
            return [item.plain() for item in self.array_value.values]
        for value in (self.int_value, self.string_value, self.double_value, self.bool_value):
            if value is not None:
                return value
        return None


class _Attribute(msgspec.Struct, gc=False):
    key: str
    value: _AnyValue | None = None


def _find(attributes: list[_Attribute], key: str) -> StoredValue:
    for attribute in attributes:
        if attribute.key == key and attribute.value is not None:
            return attribute.value.plain()
    return None


class StoredSpan(msgspec.Struct, rename="camel", gc=False):
    """A span as it was read from a trace file."""

    name: str = ""
    trace_id: str = ""
    span_id: str = ""
    parent_span_id: str = ""
    start: int = msgspec.field(default=0, name="startTimeUnixNano")
    end: int = msgspec.field(default=0, name="endTimeUnixNano")
    attributes: list[_Attribute] = []

    @property
    def nanoseconds(self) -> int:
        """The span's duration, which is never negative."""
        return max(self.end - self.start, 0)

    def get(self, key: str) -> StoredValue:
        """Return an attribute's value, or None if the span has no such attribute."""
        return _find(self.attributes, key)

    def values(self) -> dict[str, StoredValue]:
        """Return all of its attributes."""
        return {each.key: each.value.plain() for each in self.attributes if each.value is not None}

    def count(self, key: str) -> int:
        """Return an integer attribute, or 0 if it is absent, negative or of another type."""
        for attribute in self.attributes:
            if attribute.key == key and attribute.value is not None:
                return max(attribute.value.int_value or 0, 0)
        return 0


class _Resource(msgspec.Struct, gc=False):
    attributes: list[_Attribute] = []


class _ScopeSpans(msgspec.Struct, gc=False):
    spans: list[StoredSpan] = []


class _ResourceSpans(msgspec.Struct, rename="camel", gc=False):
    resource: _Resource | None = None
    scope_spans: list[_ScopeSpans] = []

    @property
    def replica(self) -> str:
        """The name of the replica whose spans these are."""
        return str(self.get("service.instance.id") or "unknown")

    def get(self, key: str) -> StoredValue:
        """Return an attribute of the resource, or None if it has no such attribute."""
        return None if self.resource is None else _find(self.resource.attributes, key)


class ExportRequest(msgspec.Struct, rename="camel", gc=False):
    """One line of a trace file: spans, grouped by the replica that made them and then by library."""

    resource_spans: list[_ResourceSpans] = []


Batch = tuple[str, list[StoredSpan]]  # some spans, after the name of the replica that made them

# It is not strict, because OTLP writes 64-bit integers as strings.
decode_export = msgspec.json.Decoder(ExportRequest, strict=False).decode
