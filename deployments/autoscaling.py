"""`cluster.scaling` as a Serve policy.

It runs in Serve's controller, so it must be quick and may never raise. It leaves its reason in Ray's
internal key-value store, since a policy has no other way to reach the gateway.
"""

import contextlib
import json
import logging
import math
import time
from dataclasses import fields
from typing import Any

from ray.experimental import internal_kv
from ray.util.metrics import Counter, Gauge

from foredraft.cluster.policies.capacity import Load
from foredraft.cluster.policies.scaling import Scaling, ScalingState, decide
from foredraft.deployments.target.metrics import start_at_zero

REPORT_SECONDS = 2
_STALE_SECONDS = 30
_FIELDS = [field.name for field in fields(Load)]

logger = logging.getLogger("ray.serve")


def _key(app: str, deployment: str) -> bytes:
    return f"foredraft/scaling/{app}/{deployment}".encode()


def last_decision(app: str, deployment: str) -> dict[str, Any] | None:
    with contextlib.suppress(Exception):
        return dict(json.loads(internal_kv._internal_kv_get(_key(app, deployment))))
    return None


def fresh_loads(metrics: Any, now: float) -> list[Load]:
    """The last report of each replica, from Serve's series by metric and replica."""
    columns, loads = [(metrics or {}).get(name, {}) for name in _FIELDS], []
    for replica, series in columns[0].items():
        if series and now - series[-1].timestamp < _STALE_SECONDS:
            values = [points[-1].value if (points := column.get(replica)) else math.nan for column in columns]
            if min(values) >= 0 and math.isfinite(sum(values)):
                loads.append(Load(*values))
    return loads


class ScalingPolicy:
    def __init__(self, attainment: float) -> None:
        self._attainment = attainment
        self._last = Scaling(0, "", ScalingState())
        self._decided_at, self._wanted = -math.inf, -1

    def __call__(self, context: Any) -> tuple[int, dict[str, Any]]:
        wanted, now = context.target_num_replicas, context.current_time or time.time()
        # Serve asks ten times a second, and nothing new is known most times.
        if not 0 <= now - self._decided_at < 1 or wanted != self._wanted:
            self._count(context)
            self._decided_at, self._wanted = now, wanted
            try:
                loads = fresh_loads(context.raw_metrics, now)
                bounds = (context.capacity_adjusted_min_replicas, context.capacity_adjusted_max_replicas)
                running = context.current_num_replicas
                scaling = decide(loads, running, wanted, bounds, self._attainment, now, self._last.memory)
            except Exception as error:
                scaling = Scaling(wanted, f"holding: the policy failed with {error!r}", ScalingState())
            if (scaling.replicas, scaling.reason) != (self._last.replicas, self._last.reason):
                self._publish(context, scaling)
            self._last = scaling
        return self._last.replicas, {}

    def _count(self, context: Any) -> None:
        """The changes that took effect, after Serve's delays."""
        with contextlib.suppress(Exception):
            tags, wanted = (
                {"application": context.app_name, "deployment": context.deployment_name},
                context.target_num_replicas,
            )
            if self._wanted < 0:
                self._gauge = Gauge("foredraft_wanted_replicas", "The count in force.", (*tags,))
                self._changes = Counter(
                    "foredraft_scaling_decisions", "Changes of the count.", (*tags, "direction")
                )
                for direction in ("up", "down"):
                    start_at_zero(self._changes, **tags, direction=direction)
            elif wanted != self._wanted:
                self._changes.inc(1, tags | {"direction": "up" if wanted > self._wanted else "down"})
            self._gauge.set(wanted, tags)

    def _publish(self, context: Any, scaling: Scaling) -> None:
        with contextlib.suppress(Exception):
            if scaling.replicas != self._last.replicas:
                logger.info(
                    "%s wants %d replicas: %s.", context.deployment_name, scaling.replicas, scaling.reason
                )
            record = json.dumps({"replicas": scaling.replicas, "reason": scaling.reason})
            internal_kv._internal_kv_put(_key(context.app_name, context.deployment_name), record)
