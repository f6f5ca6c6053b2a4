"""The versions of a drafter as a table, and as a page with a plot."""

from pathlib import Path

from foredraft.cli.output.pages import Page
from foredraft.cli.output.terminal import out, print_table, printable
from foredraft.cli.status.learning import describe_trainer
from foredraft.cluster.status import LearningStatus
from foredraft.cluster.versions import HeldOutAcceptance, Version

_HEADINGS = ("version", "made (UTC)", "held out", "before it", "live", "state")
_LEGEND = (
    "held out: its mean accepted length when it was promoted. before it: that of the version that it "
    "replaced, on the same requests. live: the share of its first drafts that were right."
)


def print_versions(learning: LearningStatus) -> None:
    print_table(_HEADINGS, _rows(learning))
    for line in ["", _LEGEND, *_notes(learning)]:
        out.print(printable(line), soft_wrap=True)


def save_page(app: str, learning: LearningStatus, path: Path) -> None:
    """Write a page that plots acceptance over the versions."""
    page = Page(f"The drafter of {app}")
    page.bullets(_notes(learning))
    versions = learning.versions
    numbers = [version.number for version in versions]
    axis = {"title": {"text": "version"}, "type": "category"}

    page.add("h2", "Mean accepted length on held-out requests")
    page.add("p", "Each version was judged on the traffic of its time, beside the version that it replaced.")
    held_out = [
        _series("this version", numbers, [_length(version.held_out) for version in versions]),
        _series("the one before", numbers, [_length(version.replaced_held_out) for version in versions]),
    ]
    page.figure(held_out, xaxis=axis)

    page.add("h2", "Live first drafts that were right")
    failed = [version for version in versions if version.standing != "good"]
    failures = _series(
        "taken out of use", [each.number for each in failed], [each.live.rate for each in failed]
    )
    live = [
        _series("live", numbers, [version.live.rate for version in versions]),
        failures | {"mode": "markers", "marker": {"symbol": "x", "size": 12, "color": "#dc2626"}},
    ]
    page.figure(live, xaxis=axis, yaxis={"tickformat": ".0%", "rangemode": "tozero"})

    page.add("h2", "Versions")
    page.table(_HEADINGS, _rows(learning))
    page.add("p", _LEGEND)
    page.save(path)


def _series(name: str, numbers: list[int], values: list[float | None]) -> dict[str, object]:
    return {"name": name, "x": numbers, "y": values, "mode": "lines+markers"}


def _length(acceptance: HeldOutAcceptance | None) -> float | None:
    return acceptance.mean_accepted_length if acceptance and acceptance.rounds else None


def _rows(learning: LearningStatus) -> list[list[str]]:
    rows = []
    for version in learning.versions:
        lengths = [_length(version.held_out), _length(version.replaced_held_out)]
        rate = version.live.rate
        rows.append(
            [
                str(version.number),
                f"{version.created:%Y-%m-%d %H:%M}",
                *("-" if length is None else f"{length:.2f}" for length in lengths),
                "-" if rate is None else f"{rate:.0%}",
                _state(version, learning),
            ]
        )
    return rows


def _state(version: Version, learning: LearningStatus) -> str:
    words = []
    if version.number == learning.in_use:
        words.append("in use" if learning.pinned is None else "pinned")
        if version.on_probation and learning.pinned is None:
            words.append("on probation")
    if version.origin in ("offered", "forced", "recovered"):
        words.append(version.origin)
    if version.standing != "good":
        words.append(version.standing)
    if not version.is_kept:
        words.append("deleted")
    return ", ".join(words)


def _notes(learning: LearningStatus) -> list[str]:
    notes = [f"The checkpoints are in {learning.directory}, on the head node.", *describe_trainer(learning)]
    for version in learning.versions:
        if version.standing == "rolled back" and version.is_kept:
            notes.append(f"Version {version.number} was rolled back: {version.reason}.")
    return notes + [f"Problem: {problem}." for problem in learning.problems]
