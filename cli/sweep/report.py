"""Compare a sweep's results with plain decoding's: their ratios, a table to read, and a CSV file."""

import csv
from collections.abc import Sequence
from pathlib import Path

from msgspec import UNSET, UnsetType

from foredraft.cli.sweep.settings import PLAIN, Setting
from foredraft.cli.sweep.store import Result
from foredraft.cli.sweep.uncertainty import (
    CONFIDENCE,
    Measured,
    mean_of,
    ratio_margin,
    throughput_margin,
    with_drift,
)

HEADINGS = ("setting", "workload", "clients", "tokens/s", "/round", "speed-up", "TPOT ms", "output")
INTERVAL_NOTE = (
    f"In brackets are {CONFIDENCE:.0%} confidence intervals, and (?) is an unknown one. Each is widened by "
    "the gap between plain decoding's runs before and after the others. On a busy machine that is too little."
)


class SweepReport:
    """The results of a whole sweep, which include plain decoding's on each workload and concurrency."""

    def __init__(self, model: str, results: list[Result], repeats: Sequence[Result] = ()) -> None:
        """`repeats` are plain decoding's results on later deployments. Without them no interval is known."""
        self.model = model
        self.results = results
        self._repeats = repeats
        self.settings = list(dict.fromkeys(result.setting for result in results))
        # The settings whose drafter was ever broken, or that ever changed the output.
        self.ruled_out = {result.setting for result in results if result.differences or result.broken}
        self._by_trial = {(result.setting, result.workload, result.concurrency): result for result in results}

    def speed_up(self, result: Result) -> float:
        """Return a result's throughput over plain decoding's, on the same workload and concurrency."""
        return self.ratio(result, PLAIN).value

    def ratio(self, result: Result, setting: Setting) -> Measured:
        """Return a result's throughput over that of `setting`, on the same workload and concurrency."""
        if setting == result.setting:
            return Measured(1.0, margin=0.0)
        other = self._by_trial[setting, result.workload, result.concurrency]
        margin = ratio_margin(result.blocks or [], other.blocks or [])
        return Measured(result.tokens_per_second / other.tokens_per_second, self._with_drift(margin, result))

    def mean_ratio(self, setting: Setting, other: Setting) -> Measured:
        """Return the geometric mean of one setting's throughputs over another's."""
        return mean_of([self.ratio(result, other) for result in self.results if result.setting == setting])

    def best(self) -> tuple[Setting, float]:
        """Return the setting with the highest mean speed-up of those not ruled out, and that mean.

        Whether it is faster than the others by more than chance is for `verdict.py` to say.
        """
        means = {
            setting: self.mean_ratio(setting, PLAIN).value
            for setting in self.settings
            if setting not in self.ruled_out
        }
        leader = max(means, key=lambda setting: means[setting])
        return leader, means[leader]

    def table(self) -> list[tuple[object, ...]]:
        """Return a row for each result, with the columns of `HEADINGS`."""
        return [
            (
                f"{result.setting.method} {result.setting.length or ''}",
                result.workload,
                result.concurrency,
                self._throughput(result).describe(digits=1 if result.tokens_per_second < 100 else 0),
                f"{result.mean_accepted_length:.2f}",
                "1.00x" if result.setting == PLAIN else self.ratio(result, PLAIN).describe(2, "x"),
                f"{result.tpot_ms:.1f}",
                _describe_output(result),
            )
            for result in self.results
        ]

    def rows(self) -> list[dict[str, object]]:
        """Return the rows of the CSV file and of `--json`.

        The first columns are those of the published sweeps, which `foredraft simulate` reads. None stands
        for what is unknown.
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
                "tok_s_low": _rounded(self._throughput(result).low, 3),
                "tok_s_high": _rounded(self._throughput(result).high, 3),
                "speed_up_low": _rounded(self._measured_speed_up(result).low, 3),
                "speed_up_high": _rounded(self._measured_speed_up(result).high, 3),
                "gpus": None if result.gpus is UNSET else result.gpus,
                "placement": result.placement or None,
                "prompt_tokens": _rounded(result.prompt_tokens, 1),
                "output_tokens": _rounded(result.output_tokens, 1),
            }
            for result in self.results
        ]

    def write_csv(self, path: Path) -> None:
        """Write `rows` under a line of their column names. A column that no row knows is left out."""
        rows = self.rows()
        columns = [column for column in rows[0] if any(row[column] is not None for row in rows)]
        with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
            writer = csv.writer(file)
            writer.writerow(columns)
            for row in rows:
                writer.writerow(_escape_formula(row[column]) for column in columns)

    def _plain_throughput(self, result: Result) -> float:
        return self._by_trial[PLAIN, result.workload, result.concurrency].tokens_per_second

    def _measured_speed_up(self, result: Result) -> Measured:
        """Return a result's speed-up. Plain decoding's is 1 by definition, and so has no interval."""
        return Measured(1.0, margin=None) if result.setting == PLAIN else self.ratio(result, PLAIN)

    def _throughput(self, result: Result) -> Measured:
        margin = throughput_margin(result.blocks or [])
        return Measured(result.tokens_per_second, self._with_drift(margin, result))

    def _with_drift(self, margin: float | None, result: Result) -> float | None:
        """Widen a margin by the drift of plain decoding on the result's workload and concurrency."""
        later_throughputs = [
            repeat.tokens_per_second
            for repeat in self._repeats
            if (repeat.workload, repeat.concurrency) == (result.workload, result.concurrency)
        ]
        return with_drift(margin, [self._plain_throughput(result), *later_throughputs])


def _rounded(figure: float | UnsetType | None, digits: int) -> float | None:
    return None if figure is None or figure is UNSET else round(figure, digits)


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
