"""Metrics that are kept twice: for Ray's export on the node, and for the gateway's `/metrics`."""

from __future__ import annotations

from collections.abc import Sequence

import prometheus_client
from prometheus_client import CollectorRegistry
from ray.serve import metrics as serve_metrics

from foredraft.deployments.ray_internals import add_to_counter


def start_at_zero(counter: serve_metrics.Counter, **tags: str) -> serve_metrics.Counter:
    """Export one of Ray's counters before its first increase, so that Prometheus sees that, and return it."""
    add_to_counter(counter, 0, tags or None)
    return counter


class Counter:
    """A counter, with one label at most. Without one, it starts at zero."""

    def __init__(self, name: str, description: str, registry: CollectorRegistry, label: str = "") -> None:
        labels = (label,) if label else ()
        self._label = label
        self._in_ray = serve_metrics.Counter(name, description, (label,) if label else None)
        self._local = prometheus_client.Counter(name, description, labels, registry=registry)
        if not label:
            start_at_zero(self._in_ray)

    def add(self, amount: float, label_value: str = "") -> None:
        if self._label:
            add_to_counter(self._in_ray, amount, {self._label: label_value})
            self._local.labels(label_value).inc(amount)
        else:
            add_to_counter(self._in_ray, amount)
            self._local.inc(amount)


class Gauge:
    """A gauge, which is exported only once it has been set."""

    def __init__(self, name: str, description: str, registry: CollectorRegistry) -> None:
        self._registry: CollectorRegistry | None = registry  # until it is in there
        self._in_ray = serve_metrics.Gauge(name, description)
        self._local = prometheus_client.Gauge(name, description, registry=None)

    def set(self, value: float) -> None:
        self._in_ray.set(value)
        self._local.set(value)
        if self._registry is not None:
            self._registry.register(self._local)
            self._registry = None


class Histogram:
    """A histogram with the given upper bounds."""

    def __init__(
        self, name: str, description: str, registry: CollectorRegistry, bounds: Sequence[float]
    ) -> None:
        self._in_ray = serve_metrics.Histogram(name, description, list(bounds))
        self._local = prometheus_client.Histogram(name, description, registry=registry, buckets=bounds)

    def observe(self, value: float) -> None:
        self._in_ray.observe(value)
        self._local.observe(value)
