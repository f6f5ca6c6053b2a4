"""Hand what a scaling policy has learnt of its pool to the policy that follows it.

Serve makes a new policy at each change of a config, and when its controller restarts. One that began afresh
would have to miss the pool's bursts again to learn their size. So the memory is kept in Ray's key-value
store.

A history counts demand in replicas, so it holds only while a replica can serve as much as it could then.
Each replica reports its *capacity basis*, a digest of the settings that decide this.
"""

import logging
from concurrent.futures import Future

import numpy as np
from pydantic import BaseModel, ConfigDict

from foredraft.cluster.policies.history import History, PoolSample
from foredraft.cluster.policies.rules import Rule
from foredraft.cluster.policies.scaling import ScalingState, resumed
from foredraft.deployments.background_store import get_soon, put_soon
from foredraft.telemetry.guard import Guard

_STALE_SECONDS = 600  # after which a kept memory says too little of the present demand

logger = logging.getLogger("ray.serve")


def memory_key(app: str | None, deployment: str) -> str:
    return f"foredraft/scaling-memory/{app}/{deployment}"


class KeptMemory(BaseModel):
    """The part of a `ScalingState` that cannot be worked out again, as it is stored."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    samples: list[PoolSample]
    sampled_at: float
    rule: Rule
    startup_seconds: float
    busy_at: float
    bases: frozenset[float]  # two of them during a rolling change

    @property
    def history(self) -> History:
        table = np.array(self.samples).reshape(-1, len(PoolSample._fields))
        return History(table, self.sampled_at)


class MemoryKeeper:
    """The stored memory of one pool. No method waits for the store."""

    def __init__(self, app: str | None, deployment: str) -> None:
        self._key = memory_key(app, deployment)
        self._reading: Future[bytes | None] | None = get_soon(self._key)
        self._bases: frozenset[float] = frozenset()
        self._kept_history: History | None = None
        self._guard = Guard(logger, f"The scaling policy of {deployment} starts without its earlier history")

    def recall(self, memory: ScalingState, bases: frozenset[float], now: float) -> ScalingState:
        """Return the memory to decide by, given the capacity bases that the replicas now report."""
        if self._reading is not None and self._reading.done():
            reading = self._reading
            self._reading = None
            with self._guard:
                memory = self._with_record(memory, reading.result(), now)

        if not bases:  # as when the pool has scaled to zero
            return memory
        has_new_basis = bool(self._bases) and not bases <= self._bases
        self._bases = bases
        return ScalingState() if has_new_basis else memory

    def keep(self, memory: ScalingState) -> None:
        """Have the memory stored if its history has changed. It must not replace one that is still unread."""
        history = memory.history
        if self._reading is not None or history is self._kept_history or not history.seconds:
            return
        self._kept_history = history
        record = KeptMemory(
            samples=history.table.tolist(),
            sampled_at=history.sampled_at,
            rule=memory.rule,
            startup_seconds=memory.starts.seconds,
            busy_at=memory.busy_at,
            bases=self._bases,
        )
        put_soon(self._key, record.model_dump_json().encode())

    def _with_record(self, memory: ScalingState, record: bytes | None, now: float) -> ScalingState:
        if record is None:
            return memory
        kept = KeptMemory.model_validate_json(record)
        if abs(now - kept.sampled_at) > _STALE_SECONDS:
            return memory
        self._bases = kept.bases
        return resumed(memory, kept.history, kept.rule, kept.startup_seconds, kept.busy_at)
