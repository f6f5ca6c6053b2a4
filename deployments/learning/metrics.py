"""The registry's Prometheus metrics. Each target reports the version that it has by itself."""

from prometheus_client import CollectorRegistry

from foredraft.cluster.status import LearningStatus
from foredraft.deployments.target import instruments

# Every name is exported with the prefix `foredraft_learning_`.
_GAUGES = {
    "version": "The version of the drafter that every replica should have.",
    "held_out_accepted_length": "The mean accepted length of that version when it was promoted, or 0.",
    "problems": "How many things keep the application from learning.",
    "buffered_bytes": "Of the examples that the trainer holds.",
}
_COUNTERS = {
    "promotions": "Versions that were put in use.",
    "rollbacks": "Versions that were rolled back, by their live acceptance or by an operator.",
}


class LearningMetrics:
    """The metrics of the Registry replica."""

    def __init__(self, collectors: CollectorRegistry) -> None:
        self._gauges = {
            name: instruments.Gauge(f"foredraft_learning_{name}", text, collectors)
            for name, text in _GAUGES.items()
        }
        self._counters = {
            name: instruments.Counter(f"foredraft_learning_{name}", text, collectors)
            for name, text in _COUNTERS.items()
        }
        self._reported = dict.fromkeys(_COUNTERS, 0)

    def report(self, status: LearningStatus, promotions: int, rollbacks: int) -> None:
        (held_out,) = [version.held_out for version in status.versions if version.number == status.in_use]
        self._gauges["version"].set(status.in_use)
        self._gauges["held_out_accepted_length"].set(held_out.mean_accepted_length if held_out else 0)
        self._gauges["problems"].set(len(status.problems))
        self._gauges["buffered_bytes"].set(status.trainer.buffered_bytes if status.trainer else 0)
        for name, total in {"promotions": promotions, "rollbacks": rollbacks}.items():
            self._counters[name].add(total - self._reported[name])
            self._reported[name] = total
