"""Count how speculation fares with each LoRA adapter, since an adapter can spoil a drafter."""

from collections.abc import Iterable

import msgspec

from foredraft.cluster.config import Config
from foredraft.cluster.config.model_names import adapters, base_names
from foredraft.cluster.status import AdapterStatus
from foredraft.telemetry.records import NO_ADAPTER, Round
from foredraft.telemetry.tracing.gathered import ADAPTER_ATTRIBUTE, RequestTrace


class _Counts(msgspec.Struct):
    """The fields of an `AdapterStatus`, while they are being counted."""

    requests: int = 0
    rounds: int = 0
    proposed: int = 0
    accepted: int = 0


class AdapterTally:
    """A replica's running counts for each adapter and for the target itself, whatever the trace sampling.

    The thread that reads the records calls `on_rounds`, and the replica's event loop calls the other methods.
    If the config has no adapters, nothing is counted.
    """

    def __init__(self, config: Config) -> None:
        self._own_name = base_names(config)[0]
        self._counts: dict[str, _Counts] = {}  # by adapter
        names = [adapter.name for adapter in adapters(config)]
        if names:
            self._counts = {name: _Counts() for name in (NO_ADAPTER, *names)}

    def on_rounds(self, records: Iterable[Round]) -> None:
        """Count the records of one step, as `Totals` does."""
        if not self._counts:
            return
        for record in records:
            counts = self._counts.get(record.adapter)
            if counts is None:  # one that vLLM chose itself, for a request's media
                continue
            if not record.prefill:
                counts.rounds += 1
            counts.proposed += record.proposed
            counts.accepted += record.accepted

    def on_end(self, trace: RequestTrace) -> None:
        """Count a request that has ended, if it reached the engine."""
        counts = self._counts.get(str(trace.attributes.get(ADAPTER_ATTRIBUTE, NO_ADAPTER)))
        if counts is not None and trace.choices:
            counts.requests += 1

    def status(self) -> dict[str, AdapterStatus]:
        """Return the counts by the name that a request gives as its `model`, with the target's own first."""
        return {
            adapter or self._own_name: AdapterStatus(**msgspec.structs.asdict(counts))
            for adapter, counts in self._counts.items()
        }
