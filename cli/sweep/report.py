"""A sweep's table, its CSV and its page."""

import csv
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from foredraft.cli.output.pages import Page, label
from foredraft.cli.sweep.settings import PLAIN, Setting
from foredraft.cli.sweep.store import Result

HEADINGS = ("setting", "workload", "clients", "tokens/s", "/round", "speed-up", "TPOT ms", "output")


def _as_text(cell: object) -> object:
    """So that a spreadsheet does not take it for a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell


class Report:
    def __init__(self, model: str, results: list[Result]) -> None:
        self._model, self.results = model, results
        self._plain = {
            (r.workload, r.concurrency): r.tokens_per_second for r in results if r.setting == PLAIN
        }

    def speed_up(self, result: Result) -> float:
        return result.tokens_per_second / self._plain[result.workload, result.concurrency]

    def best(self) -> tuple[Setting, float]:
        """By the geometric mean of its speed-ups, among those that worked and never changed the output."""
        wrong = {result.setting for result in self.results if result.differences or result.broken}
        means = {
            setting: geometric_mean([self.speed_up(r) for r in self.results if r.setting == setting])
            for setting in dict.fromkeys(result.setting for result in self.results)
            if setting not in wrong
        }
        return max(means.items(), key=lambda item: item[1])

    def rows(self) -> list[dict[str, Any]]:
        """With the columns of the published sweeps first, which `foredraft simulate` reads."""
        return [
            {
                "model": self._model,
                "method": r.setting.drafter,
                "workload": r.workload,
                "gpu": r.hardware,
                "n": r.setting.length,
                "baseline_tok_s": round(self._plain[r.workload, r.concurrency], 3),
                "tok_s": round(r.tokens_per_second, 3),
                "mean_accepted_length": round(r.mean_accepted_length, 3),
                "acceptance_rate": round(r.accepted / max(r.proposed, 1), 3),
                "per_position": " ".join(f"{share:.3f}" for share in r.per_position),
                "concurrency": r.concurrency,
                "ttft_ms": round(r.ttft_ms, 1),
                "tpot_ms": round(r.tpot_ms, 2),
                "near_ties": r.near_ties,
                "differences": r.differences,
                "broken_drafter": r.broken,
            }
            for r in self.results
        ]

    def table(self) -> list[tuple[object, ...]]:
        def output(r: Result) -> str:
            if r.differences:
                return f"{r.differences} DIFFER"
            return "BROKEN drafter" if r.broken else f"{r.near_ties} near ties" if r.near_ties else "same"

        return [
            (
                f"{r.setting.method} {r.setting.length or ''}",
                r.workload,
                r.concurrency,
                f"{r.tokens_per_second:,.1f}",
                f"{r.mean_accepted_length:.2f}",
                f"{self.speed_up(r):.2f}x",
                f"{r.tpot_ms:.1f}",
                output(r),
            )
            for r in self.results
        ]

    def write_csv(self, path: Path) -> None:
        rows = self.rows()
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(
                [list(rows[0]), *([_as_text(cell) for cell in row.values()] for row in rows)]
            )

    def page(self, verdict: str, config: str) -> Page:
        page = Page(f"Sweep of {self._model}")
        page.add("p", f"Measured on {self.results[0].hardware}, greedy, with prefill included. {verdict}")
        page.add("pre", config)
        drafted = [result for result in self.results if result.setting != PLAIN]
        for drafter in dict.fromkeys(result.setting.drafter for result in drafted):
            page.add("h2", drafter)
            self._plot(page, [result for result in drafted if result.setting.drafter == drafter])
        page.add("h2", "Every measurement")
        page.table(HEADINGS, self.table())
        return page

    def _plot(self, page: Page, results: list[Result]) -> None:
        lengths = sorted({result.setting.length for result in results})
        cases: dict[str, list[Result]] = {}
        for result in sorted(results, key=lambda result: result.setting.length):
            cases.setdefault(label(f"{result.workload}, concurrency {result.concurrency}"), []).append(result)
        speed_ups = [[self.speed_up(result) for result in case] for case in cases.values()]
        curves = [
            {"name": name, "x": [0, *lengths], "y": [1, *row], "mode": "lines+markers"}
            for name, row in zip(cases, speed_ups, strict=True)
        ]
        xaxis = {"title": {"text": "proposal length"}, "tickvals": [0, *lengths]}
        page.figure(
            curves,
            340,
            xaxis=xaxis,
            yaxis={"title": {"text": "speed-up"}, "ticksuffix": "x"},
            showlegend=True,
        )
        heat = {"type": "heatmap", "y": list(cases), "showscale": False, "xgap": 2, "ygap": 2}
        height, rows = 100 + 30 * len(cases), {"type": "category", "autorange": "reversed", "showgrid": False}
        diverging = {
            "colorscale": [[0, "#dc2626"], [0.5, "#f8fafc"], [1, "#059669"]],
            "zmid": 1,
            "texttemplate": "%{z:.2f}x",
        }
        columns = {"title": {"text": "speed-up, by proposal length"}, "type": "category", "showgrid": False}
        page.figure(
            [heat | diverging | {"x": lengths, "z": speed_ups}], height, xaxis=columns, yaxis=dict(rows)
        )
        shares = {"x0": 1, "z": [case[-1].per_position for case in cases.values()], "zmin": 0, "zmax": 1}
        shares |= {"colorscale": [[0, "#f8fafc"], [1, "#2563eb"]], "texttemplate": "%{z:.0%}"}
        columns = {
            "title": {"text": f"accepted at each position, at length {lengths[-1]}"},
            "dtick": 1,
            "showgrid": False,
        }
        page.figure([heat | shares], height, xaxis=columns, yaxis=dict(rows))
