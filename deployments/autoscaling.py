"""The scaling policy of `cluster/policies/scaling.py`, in the form that Serve calls.

Each replica reports a `Load` to Serve every few seconds, and Serve hands the policy those reports. The policy
runs in Serve's controller, so it must be quick and may never block or raise. It leaves its latest decision in
Ray's key-value store, since a policy has no other way to reach the gateway.

Serve pickles this module by value, and makes a new policy whenever a config changes. So nothing here may own
a thread, or be meant to exist only once. `scaling_memory.py` hands each policy's history to the next.

Configs from `serve build` name `ScalingPolicy` by this import path, so it must stay here.
"""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import fields
from typing import TYPE_CHECKING

from ray.util.metrics import Counter, Gauge

from foredraft.cluster.config import Pool, Slo
from foredraft.cluster.policies.capacity import Load
from foredraft.cluster.policies.scaling import Patience, Scaling, ScalingState, decide
from foredraft.cluster.status import ScalingStatus
from foredraft.deployments.background_store import put_soon
from foredraft.deployments.ray_internals import add_to_counter, store_get
from foredraft.deployments.scaling_memory import MemoryKeeper
from foredraft.telemetry.guard import Guard

if TYPE_CHECKING:
    from ray.serve.config import AutoscalingContext

REPORT_SECONDS = 2  # between a replica's reports
ATTAINMENT_REPORT = "attainment"  # the name under which a target reports `slo.attainment`, beside its `Load`
STALLED_REPORT = "stalled"  # the same for whether it is stalled, as 0 or 1
_HOLD_REPORT = "max_hold_s"  # which is negative if that key is not set
_DELAY_REPORT = "downscale_delay_s"
_BASIS_REPORT = "capacity_basis"
_STALE_SECONDS = 30  # after which a report is ignored
_DECISION_SECONDS = 1  # Serve asks ten times a second, and nothing new is known most times
_LOAD_FIELDS = [field.name for field in fields(Load)]
_OPTIONAL_FIELDS = {"too_long": 0.0, "too_slow": 0.0, "reach": 1.0}  # which earlier releases do not report

logger = logging.getLogger("ray.serve")
_reading_guard = Guard(logger, "Could not read a scaling decision")


def _decision_key(app: str | None, deployment: str) -> str:
    return f"foredraft/scaling/{app}/{deployment}"


def last_decision(app: str, deployment: str) -> ScalingStatus | None:
    """Return the policy's latest decision for a deployment, or None if none can be read. It may block."""
    with _reading_guard:
        record = store_get(_decision_key(app, deployment))
        if record is not None:
            return ScalingStatus.model_validate_json(record)
    return None


def _stalled_replicas(context: "AutoscalingContext", now: float) -> set[object]:
    """Return the replicas whose last report is fresh, and says that they are stalled."""
    stalled: set[object] = set()
    for replica, series in (context.raw_metrics or {}).get(STALLED_REPORT, {}).items():
        if series and series[-1].value and now - series[-1].timestamp < _STALE_SECONDS:
            stalled.add(replica)
    return stalled


def fresh_loads(context: "AutoscalingContext", now: float) -> list[Load]:
    """Return the last report of each replica that is not stalled, unless it is stale, incomplete or nonsense.

    Serve keeps a time series for each field of `Load` and each replica.
    """
    metrics = context.raw_metrics or {}
    columns = [metrics.get(name, {}) for name in _LOAD_FIELDS]
    stalled = _stalled_replicas(context, now)
    loads = []
    for replica, first_series in columns[0].items():
        is_fresh = bool(first_series) and now - first_series[-1].timestamp < _STALE_SECONDS
        if not is_fresh or replica in stalled:
            continue
        values = []
        for name, column in zip(_LOAD_FIELDS, columns, strict=True):
            series = column.get(replica)
            values.append(series[-1].value if series else _OPTIONAL_FIELDS.get(name, math.nan))
        if min(values) >= 0 and math.isfinite(sum(values)):
            loads.append(Load(*values))
    return loads


def pool_report(pool: Pool, capacity_basis: int) -> dict[str, float]:
    """Return what a replica reports of its pool's settings. A policy's own arguments cannot change live."""
    max_hold = -1 if pool.max_hold_s is None else pool.max_hold_s
    return {
        _HOLD_REPORT: max_hold,
        _DELAY_REPORT: pool.downscale_delay_s,
        _BASIS_REPORT: float(capacity_basis),
    }


def _reported_bases(context: "AutoscalingContext") -> frozenset[float]:
    all_series = (context.raw_metrics or {}).get(_BASIS_REPORT, {}).values()
    return frozenset(series[-1].value for series in all_series if series)


def _latest_report(
    context: "AutoscalingContext", name: str, is_valid: Callable[[float], bool]
) -> float | None:
    """Return a setting from the latest report that has a valid one."""
    all_series = (context.raw_metrics or {}).get(name, {}).values()
    latest_reports = [series[-1] for series in all_series if series and is_valid(series[-1].value)]
    if not latest_reports:
        return None
    return max(latest_reports, key=lambda report: report.timestamp).value


def _reported_attainment(context: "AutoscalingContext") -> float:
    return _latest_report(context, ATTAINMENT_REPORT, lambda value: 0 < value < 1) or Slo().attainment


def _patience(context: "AutoscalingContext") -> Patience:
    max_hold = _latest_report(context, _HOLD_REPORT, math.isfinite)
    is_set = max_hold is not None and max_hold >= 0
    delay = _latest_report(context, _DELAY_REPORT, lambda value: 0 <= value < math.inf)
    return Patience(delay or 0, max_hold if is_set else None)


class _ScalingMetrics:
    """The Prometheus metrics of one deployment's replica count, as it is after Serve's delays."""

    def __init__(self, context: "AutoscalingContext") -> None:
        self._tags = {"application": context.app_name or "", "deployment": context.deployment_name}
        self._wanted = context.target_num_replicas
        tag_names = tuple(self._tags)
        self._gauge = Gauge("foredraft_wanted_replicas", "The count in force.", tag_names)
        self._changes = Counter(
            "foredraft_scaling_decisions", "Changes of the count.", (*tag_names, "direction")
        )
        for direction in ("up", "down"):
            add_to_counter(self._changes, 0, self._tags | {"direction": direction})

    def record(self, wanted: int) -> None:
        if wanted != self._wanted:
            direction = "up" if wanted > self._wanted else "down"
            self._changes.inc(1, self._tags | {"direction": direction})
            self._wanted = wanted
        self._gauge.set(wanted, self._tags)


class ScalingPolicy:
    """Serve's autoscaling policy for one pool.

    `attainment` is the share of requests to keep in the SLO. Without it, the policy follows the targets'
    reports, since Serve restarts every replica when a config changes a policy's arguments.
    """

    def __init__(self, attainment: float | None = None) -> None:
        self._attainment = attainment
        self._decision = Scaling(0, "", ScalingState())
        self._decided_at = -math.inf
        self._counts: tuple[int, int] | None = None  # the wanted and running replicas, at the last decision
        self._metrics: _ScalingMetrics | None = None
        self._keeper: MemoryKeeper | None = None
        self._deciding_guard = Guard(logger, "The scaling policy failed, and holds the pool's size")
        self._reporting_guard = Guard(logger, "The scaling policy could not report a decision")

    def __call__(self, context: "AutoscalingContext") -> tuple[int, dict[str, object]]:
        """Return how many replicas the pool should have. The policy leaves no state with Serve."""
        now = context.current_time or time.time()
        is_recent = 0 <= now - self._decided_at < _DECISION_SECONDS
        # Serve applies a decision without its delay while no replica runs, so none may outlast a replica.
        counts = (context.target_num_replicas, context.current_num_replicas)
        if not is_recent or counts != self._counts:
            self._decided_at = now
            self._counts = counts
            self._record_metrics(context)
            decision = self._decide(context, now)
            self._publish(context, decision)
            self._decision = decision
        return self._decision.replicas, {}

    def _decide(self, context: "AutoscalingContext", now: float) -> Scaling:
        wanted = context.target_num_replicas
        try:
            return decide(
                loads=fresh_loads(context, now),
                running=context.current_num_replicas,
                wanted=wanted,
                bounds=(context.capacity_adjusted_min_replicas, context.capacity_adjusted_max_replicas),
                attainment=self._attainment or _reported_attainment(context),
                now=now,
                memory=self._memory(context, now),
                stalled=len(_stalled_replicas(context, now)),
                patience=_patience(context),
            )
        except Exception as error:
            self._deciding_guard.count_failure(error)
            return Scaling(wanted, f"holding: the policy failed with {error!r}", ScalingState())

    def _memory(self, context: "AutoscalingContext", now: float) -> ScalingState:
        """Return what the last decision has left, with whatever an earlier policy has handed on."""
        if self._keeper is None:
            self._keeper = MemoryKeeper(context.app_name, context.deployment_name)
        memory = self._keeper.recall(self._decision.memory, _reported_bases(context), now)
        self._keeper.keep(memory)
        return memory

    def _record_metrics(self, context: "AutoscalingContext") -> None:
        with self._reporting_guard:
            if self._metrics is None:
                self._metrics = _ScalingMetrics(context)
            self._metrics.record(context.target_num_replicas)

    def _publish(self, context: "AutoscalingContext", decision: Scaling) -> None:
        """Store a decision that differs from the last, and log it if its count does."""
        count_changed = decision.replicas != self._decision.replicas
        shortfall = decision.memory.shortfall
        is_news = decision.reason != self._decision.reason or shortfall != self._decision.memory.shortfall
        if not count_changed and not is_news:
            return
        with self._reporting_guard:
            deployment = context.deployment_name
            if count_changed:
                logger.info("%s wants %d replicas: %s.", deployment, decision.replicas, decision.reason)
            record = ScalingStatus(
                replicas=decision.replicas,
                reason=decision.reason,
                shortfall=shortfall.cause if shortfall else None,
                shortfall_reason=shortfall.explanation if shortfall else None,
            )
            put_soon(_decision_key(context.app_name, deployment), record.model_dump_json().encode())
