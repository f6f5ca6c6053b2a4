"""When each request arrives, gets its first token and ends, for the policies and the metrics."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from foredraft.telemetry.records import Step
from foredraft.telemetry.tracing.spans import RequestTrace


class Observer(Protocol):
    def on_step(self, step: Step) -> None: ...
    def on_reply(self, ttft: float, decoding: float, tokens: int, sequences: int) -> None: ...


@dataclass(eq=False)
class Watch:
    trace: RequestTrace
    on_first_token: Callable[[], object]  # called on the thread that reads the rounds
    refused: int = 0  # requests that arrived with it, and that the gateway turned away
    first_token_ns: int = 0


class Watcher:
    """First tokens come from the round records, since an unstreamed reply shows none until its end."""

    def __init__(self, on_arrival: Callable[[int], None], observers: list[Observer]) -> None:
        self.observers = observers
        self._on_arrival, self._prefilling = on_arrival, dict[str, Watch]()

    def follow(self, watch: Watch, sequence: str) -> None:
        if not watch.trace.choices:
            self._on_arrival(1 + watch.refused)
        self._prefilling[sequence] = watch

    def on_step(self, step: Step) -> None:
        for record in step.rounds if len(step.rounds) > len(step.decoding) else ():
            if (
                record.committed
                and (watch := self._prefilling.pop(record.request, None))
                and not watch.first_token_ns
            ):
                watch.first_token_ns = record.verify.end
                watch.on_first_token()
        for observer in self.observers:
            observer.on_step(step)

    def end(self, watch: Watch) -> None:
        trace, now = watch.trace, time.time_ns()
        for sequence in trace.choices:
            self._prefilling.pop(sequence, None)
        if tokens := sum(choice.delivered for choice in trace.choices.values()):
            first = watch.first_token_ns or now
            times = (max(first - trace.context.received_ns, 0) / 1e9, max(now - first, 0) / 1e9)
            for observer in self.observers:
                observer.on_reply(*times, tokens, len(trace.choices))
