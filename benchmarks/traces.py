"""The time and the memory that `foredraft trace` takes for a million spans."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from foredraft.cli.output.terminal import print_json
from foredraft.telemetry.context import start_trace
from foredraft.telemetry.export.files import FileExporter
from foredraft.telemetry.records import Interval, Round
from foredraft.telemetry.tracing.spans import Choice, RequestTrace, build_spans

SPANS = 1_000_000


def measure(rounds: int) -> dict[str, float]:
    now = time.time_ns()
    step = Interval(now, now + 10**7)
    records = [
        Round("r", True, 0, 0, 1, 8, step, step),
        *[Round("r", False, 4, 2, 3, 8, step, step)] * rounds,
    ]
    with tempfile.TemporaryDirectory() as folder:
        exporter, each = FileExporter(Path(folder), 10**10, {"service.name": "foredraft"}), 2 + 3 * rounds
        traces = (
            RequestTrace(start_trace({}, 1), {}, {"r": Choice(records, 1 + 3 * rounds)})
            for _ in range(SPANS // each)
        )
        exporter.export(build_spans(trace, None) for trace in traces)  # type: ignore[arg-type]
        started, peak = time.perf_counter(), 0
        with psutil.Popen(
            [Path(sys.executable).parent / "foredraft", "trace", folder], stdout=subprocess.DEVNULL
        ) as command:
            while command.poll() is None:
                peak = max(peak, command.memory_info().rss)
                time.sleep(0.05)
        return {"spans_a_request": each, "seconds": time.perf_counter() - started, "megabytes": peak / 1e6}


if __name__ == "__main__":
    print_json([measure(40), measure(0)])
