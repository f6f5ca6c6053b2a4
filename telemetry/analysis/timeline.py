"""One trace's requests, round by round. Times are seconds from the start of each request."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from foredraft.telemetry.analysis.reading import StoredSpan


def timelines(batches: Iterable[tuple[str, list[StoredSpan]]]) -> list[dict[str, Any]]:
    children, roots = defaultdict[str, list[StoredSpan]](list), []
    for replica, spans in batches:
        for span in spans:
            children[span.parent_span_id].append(span)
            roots += [(replica, span)] * (span.name == "foredraft.request")
    return [
        _request(replica, root, children) for replica, root in sorted(roots, key=lambda root: root[1].start)
    ]


def _request(replica: str, root: StoredSpan, children: dict[str, list[StoredSpan]]) -> dict[str, Any]:
    steps = sorted(children[root.span_id], key=lambda span: (span.count("foredraft.choice"), span.start))
    return {
        "trace_id": root.trace_id,
        "replica": replica,
        "seconds": root.nanoseconds / 1e9,
        "queue_seconds": (min((span.start for span in steps), default=root.end) - root.start) / 1e9,
        "model": root.get("gen_ai.request.model"),
        "method": root.get("foredraft.method"),
        "prompt_tokens": root.count("gen_ai.usage.input_tokens"),
        "output_tokens": root.count("gen_ai.usage.output_tokens"),
        "error": root.get("error.type"),
        "steps": [_step(span, root.start, children[span.span_id]) for span in steps],
    }


def _step(span: StoredSpan, origin: int, parts: list[StoredSpan]) -> dict[str, Any]:
    named = {part.name: part for part in parts}
    draft, verify = named.get("foredraft.draft"), named.get("foredraft.verify")
    transfer = min(draft.count("foredraft.transfer_ns"), draft.nanoseconds) if draft else 0
    texts = {kind: span.get(f"foredraft.{kind}_tokens") for kind in ("accepted", "rejected", "target")}
    return {
        "kind": span.name.removeprefix("foredraft."),
        "start": (span.start - origin) / 1e9,
        "seconds": span.nanoseconds / 1e9,
        "draft_seconds": (draft.nanoseconds - transfer) / 1e9 if draft else 0,
        "transfer_seconds": transfer / 1e9,
        "verify_seconds": verify.nanoseconds / 1e9 if verify else 0,
        "outcome": draft and draft.get("foredraft.outcome"),
        **{
            key: span.count(f"foredraft.{key}")
            for key in ("choice", "batch_size", "proposed", "accepted", "committed")
        },
        "tokens": {
            kind: [str(text) for text in found] for kind, found in texts.items() if isinstance(found, list)
        },
    }
