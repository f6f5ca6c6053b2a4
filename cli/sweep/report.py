"""Compare a sweep's results with plain decoding's: the best setting, a table to read, and a CSV file."""

import csv
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

from foredraft.cli.sweep.settings import PLAIN, Setting
from foredraft.cli.sweep.store import Result

HEADINGS = ("setting", "workload", "clients", "tokens/s", "/round", "speed-up", "TPOT ms", "output")


class SweepReport:
    """The results of a whole sweep, which include plain decoding's on each workload and concurrency."""

    def __init__(self, model: str, results: list[Result]) -> None:
        self.model = model
        self.results = results
        self._plain_results = {
            (result.workload, result.concurrency): result for result in results if result.setting == PLAIN
        }

    def speed_up(self, result: Result) -> float:
        """Return a result's throughput over plain decoding's, on the same workload and concurrency."""
        return result.tokens_per_second / self._plain_throughput(result)

    def best(self) -> tuple[Setting, float]:
        """Return the fastest setting, and the geometric mean of its speed-ups.

        A setting is passed over if its drafter was ever broken, or if it ever changed the output.
        """
        passed_over = {result.setting for result in self.results if result.differences or result.broken}
        speed_ups: dict[Setting, list[float]] = defaultdict(list)
        for result in self.results:
            if result.setting not in passed_over:
                speed_ups[result.setting].append(self.speed_up(result))
        means = {setting: geometric_mean(values) for setting, values in speed_ups.items()}
        fastest = max(means, key=lambda setting: means[setting])
        return fastest, means[fastest]

    def table(self) -> list[tuple[object, ...]]:
        """Return a row for each result, with the columns of `HEADINGS`."""
        return [
            (
                f"{result.setting.method} {result.setting.length or ''}",
                result.workload,
                result.concurrency,
                f"{result.tokens_per_second:,.1f}",
                f"{result.mean_accepted_length:.2f}",
                f"{self.speed_up(result):.2f}x",
                f"{result.tpot_ms:.1f}",
                _describe_output(result),
            )
            for result in self.results
        ]

    def rows(self) -> list[dict[str, object]]:
        """Return the rows of the CSV file and of `--json`.

        The first columns are those of the published sweeps, which `foredraft simulate` reads.
        """
        return [
            {
                "model": self.model,
                "method": result.setting.drafter,
                "workload": result.workload,
                "gpu": result.hardware,
                "n": result.setting.length,
                "baseline_tok_s": round(self._plain_throughput(result), 3),
                "tok_s": round(result.tokens_per_second, 3),
                "mean_accepted_length": round(result.mean_accepted_length, 3),
                "acceptance_rate": round(result.acceptance_rate, 3),
                "per_position": " ".join(f"{share:.3f}" for share in result.per_position),
                "concurrency": result.concurrency,
                "ttft_ms": round(result.ttft_ms, 1),
                "tpot_ms": round(result.tpot_ms, 2),
                "near_ties": result.near_ties,
                "differences": result.differences,
                "broken_drafter": result.broken,
            }
            for result in self.results
        ]

    def write_csv(self, path: Path) -> None:
        """Write `rows` under a line of their column names."""
        rows = self.rows()
        with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
            writer = csv.writer(file)
            writer.writerow(rows[0].keys())
            for row in rows:
                writer.writerow(map(_escape_formula, row.values()))

    def _plain_throughput(self, result: Result) -> float:
        return self._plain_results[result.workload, result.concurrency].tokens_per_second


def _describe_output(result: Result) -> str:
    """Say how the replies compare with plain decoding's, or that the drafter was broken."""
    if result.differences:
        return f"{result.differences} DIFFER"
    if result.broken:
        return "BROKEN drafter"
    if result.near_ties:
        return f"{result.near_ties} near ties"
    return "same"


def _escape_formula(cell: object) -> object:
    """Put a quote before text that a spreadsheet would take for a formula."""
    if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{cell}"
    return cell
