"""The time and the memory that `foredraft trace` takes for a million spans.

It runs twice: on requests of 40 rounds, and on requests that end with their prefill. The second is the worst
case for memory, which grows with the number of requests.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.spread import spread
from foredraft.cli.output.terminal import print_json
from foredraft.telemetry.context import start_trace
from foredraft.telemetry.export.files import FileExporter
from foredraft.telemetry.records import Interval, Round
from foredraft.telemetry.tracing.gathered import Choice, RequestTrace
from foredraft.telemetry.tracing.span import Span
from foredraft.telemetry.tracing.spans import build_spans

SPANS = 1_000_000
RUNS = 3
STEP_NS = 10_000_000
NEVER_PRUNE_BYTES = 10**10
SAMPLE_SECONDS = 0.05  # between readings of the command's memory


def make_choice(rounds: int) -> Choice:
    """Return a sequence with a prefill and this many rounds, which each accept two of four drafts."""
    now = time.time_ns()
    step = Interval(now, now + STEP_NS)

    def record(prefill: bool, proposed: int, accepted: int) -> Round:
        return Round(
            request="r",
            prefill=prefill,
            proposed=proposed,
            accepted=accepted,
            committed=accepted + 1,
            batch_size=8,
            verify=step,
            next_draft=step,
        )

    records = [record(prefill=True, proposed=0, accepted=0)]
    records += [record(prefill=False, proposed=4, accepted=2)] * rounds
    return Choice(records, delivered=sum(each.committed for each in records))


def make_traces(choice: Choice, count: int) -> Iterator[list[Span]]:
    """Yield the spans of `count` requests that each generated the same sequence."""
    for _ in range(count):
        trace = RequestTrace(start_trace({}, sample_ratio=1), attributes={}, choices={"r": choice})
        yield build_spans(trace, token_text=None)


def run_command(folder: Path) -> tuple[float, int]:
    """Run `foredraft trace` on the folder, and return its seconds and its peak resident bytes."""
    foredraft = Path(sys.executable).parent / "foredraft"
    peak_bytes = 0
    started = time.perf_counter()
    with psutil.Popen([foredraft, "trace", folder], stdout=subprocess.DEVNULL) as command:
        while command.poll() is None:
            peak_bytes = max(peak_bytes, command.memory_info().rss)
            time.sleep(SAMPLE_SECONDS)
    return time.perf_counter() - started, peak_bytes


def measure(rounds: int) -> dict:
    """Write `SPANS` spans as requests of this many rounds, and measure the command on them."""
    spans_a_request = 2 + 3 * rounds  # the request and its prefill; then a round, a draft and a verify
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        exporter = FileExporter(folder, NEVER_PRUNE_BYTES, resource={"service.name": "foredraft"})
        exporter.export(make_traces(make_choice(rounds), count=SPANS // spans_a_request))
        seconds, peak_bytes = zip(*[run_command(folder) for _ in range(RUNS)], strict=True)
    return {
        "spans_a_request": spans_a_request,
        "seconds": spread(seconds),
        "megabytes": max(peak_bytes) / 1e6,
    }


if __name__ == "__main__":
    print_json([measure(rounds=40), measure(rounds=0)])
