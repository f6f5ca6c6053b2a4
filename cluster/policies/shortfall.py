"""Why a pool misses its SLO, when scaling cannot mend that."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from foredraft.cluster.policies.history import SAMPLE_SECONDS, History
from foredraft.cluster.policies.misses import MissCurve, hopeless_share

_LEAST_REQUESTS = 20  # for a verdict

ShortfallCause = Literal["prompts", "latency", "bounds"]


@dataclass(frozen=True)
class Shortfall:
    """The cause, and the share of the recent requests that missed the SLO by it."""

    cause: ShortfallCause
    share: float

    @property
    def explanation(self) -> str:
        if self.cause == "bounds":
            return f"the SLO cannot be met within `max_replicas`, and {self.share:.1%} of requests miss it"
        if self.cause == "prompts":
            return (
                f"no fleet can meet the SLO, since {self.share:.1%} of requests have a prompt that takes "
                "longer than `slo.ttft_ms` by itself"
            )
        return f"no fleet can meet the SLO, since about {self.share:.0%} of requests miss it at any load"


def find_shortfall(
    history: History, curve: MissCurve, attainment: float, max_replicas: int
) -> Shortfall | None:
    """Return what keeps the pool from its SLO, or None if nothing does that more replicas will not mend."""
    total = history.total()
    if total.finished * SAMPLE_SECONDS < _LEAST_REQUESTS:
        return None
    allowed = 1 - attainment
    hopeless = hopeless_share(history, curve)
    if hopeless > allowed:
        too_long = min(total.too_long / total.finished, 1)
        return Shortfall("prompts", too_long) if 2 * too_long >= hopeless else Shortfall("latency", hopeless)

    missed = (total.too_long + total.too_slow + total.missed) / total.finished
    if missed <= allowed or not total.demand:
        return None
    shares_at_most = curve.share(history.demand, np.array(float(max_replicas)))  # [samples]
    missed_at_most = hopeless + (history.weights * history.demand) @ shares_at_most / total.demand
    return Shortfall("bounds", min(missed, 1)) if missed_at_most > allowed else None
