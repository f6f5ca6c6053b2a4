"""The tracer of a gateway, which decides whether each request is traced, and exports the gateway's spans.

It has a budget of spans, as a target has. Past that, a request that a target has answered is left to that
target's spans. Those that none has answered are counted: each second, one span stands for all of a kind.
"""

import asyncio
import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from foredraft.cluster.config import Slo, Tracing
from foredraft.telemetry.context import start_trace
from foredraft.telemetry.environment import sampler_of
from foredraft.telemetry.export.destinations import Destinations
from foredraft.telemetry.guard import Guard
from foredraft.telemetry.tracing.budget import Priority, SpanBudget
from foredraft.telemetry.tracing.gateway_trace import GatewayTrace
from foredraft.telemetry.tracing.span import Attributes, Span
from foredraft.telemetry.tracing.unanswered import UnansweredCounts

_COUNTING_SECONDS = 1
_MOST_MODEL_CHARACTERS = 256

logger = logging.getLogger(__name__)


class GatewayTracer:
    """The tracer of one application in one gateway. It is used on the gateway's event loop."""

    def __init__(self, config: Tracing, slo: Slo, gateway: Attributes) -> None:
        self._config = config
        self._slo = slo
        self._sampler = sampler_of(config)
        self._budget = SpanBudget(config.max_spans_per_second)
        self._destinations = Destinations(config, gateway)
        self._changes = ThreadPoolExecutor(1, thread_name_prefix="foredraft-tracing")  # each may take seconds
        self._counts = UnansweredCounts()
        self._guard = Guard(logger, "Could not build the gateway's spans of a request")

    @property
    def dropped_spans(self) -> int:
        return self._destinations.dropped_spans

    def reconfigure(self, config: Tracing, slo: Slo) -> None:
        """Follow another config, without blocking."""
        self._slo = slo
        if config.as_written() == self._config.as_written():
            return
        self._config = config
        self._sampler = sampler_of(config)
        self._budget.per_second = config.max_spans_per_second
        self._changes.submit(self._destinations.follow, config)

    def start(self, headers: Mapping[str, str], model: object, attributes: Attributes) -> GatewayTrace:
        """Begin the trace of a request that has just arrived. `model` is that field of it, unchecked."""
        context = start_trace(headers, self._sampler)
        if isinstance(model, str):
            context = replace(context, model=model[:_MOST_MODEL_CHARACTERS])
        return GatewayTrace(context, attributes)

    def end(self, trace: GatewayTrace) -> None:
        """Export the spans of a request that has just ended, as far as the budget allows."""
        if not trace.context.sampled or not self._destinations.has_any:
            return
        with self._guard:
            if self._budget.available(self._priority_of(trace)):
                spans = trace.spans(self._slo)
                self._budget.spend(len(spans))
                self._destinations.put(spans)
            elif not trace.is_answered:
                self._count(trace.spans(self._slo)[0])

    def close(self) -> None:
        """Export what is left. It blocks for a few seconds at most, and any thread may call it."""
        self._export_counts()
        self._changes.shutdown()
        self._destinations.close()

    def _priority_of(self, trace: GatewayTrace) -> Priority:
        if trace.has_lost_a_target:
            return Priority.FAILURE
        is_late = trace.ttft_ns is not None and not self._slo.meets_ttft(trace.ttft_ns / 1e9)
        if is_late or not trace.is_answered or trace.has_failed:
            return Priority.NOTABLE
        return Priority.ASKED_FOR if trace.context.parent_id else Priority.ORDINARY

    def _count(self, span: Span) -> None:
        if self._counts.is_empty:
            asyncio.get_running_loop().call_later(_COUNTING_SECONDS, self._export_counts)
        self._counts.add(span)

    def _export_counts(self) -> None:
        counts = self._counts
        self._counts = UnansweredCounts()
        for span in counts.spans():
            self._destinations.put([span])
