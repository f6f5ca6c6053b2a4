"""Metrics in Prometheus's text format, in a form in which those of many replicas are cheap to join."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from prometheus_client import Metric, generate_latest

_START_TIME_SUFFIX = "_created"  # the library gives each counter such a twin, which doubles a fleet's series


@dataclass(frozen=True)
class Exposition:
    """One replica's metrics. The format wants all the samples of a family together, under one heading."""

    id: str
    samples_by_heading: dict[str, str]


@dataclass(frozen=True)
class _Collected:
    """What `generate_latest` needs of a registry."""

    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


def expose(replica: str, families: Iterable[Metric], labels: Mapping[str, str]) -> Exposition:
    """Write out these metrics, with `labels` added to each sample."""
    labelled = []
    for family in families:
        copy = Metric(family.name, family.documentation, family.type)
        samples = [sample for sample in family.samples if not sample.name.endswith(_START_TIME_SUFFIX)]
        copy.samples = [sample._replace(labels={**sample.labels, **labels}) for sample in samples]
        labelled.append(copy)

    # Each family is a line `# HELP`, a line `# TYPE`, and its samples. No label's value has a bare newline.
    _, *blocks = ("\n" + generate_latest(_Collected(labelled)).decode()).removesuffix("\n").split("\n# HELP ")
    samples_by_heading = {}
    for block in blocks:
        help_line, type_line, *lines = block.split("\n")
        samples_by_heading[f"# HELP {help_line}\n{type_line}\n"] = "".join(f"{line}\n" for line in lines)
    return Exposition(replica, samples_by_heading)


def join(expositions: Iterable[Exposition]) -> str:
    """Return the text that a scrape of all these replicas gets."""
    pieces_by_type_line: dict[str, list[str]] = {}  # a family's help may differ between two replicas
    for exposition in expositions:
        for heading, samples in exposition.samples_by_heading.items():
            _, type_line, _ = heading.split("\n")
            pieces_by_type_line.setdefault(type_line, [heading]).append(samples)
    return "".join(piece for pieces in pieces_by_type_line.values() for piece in pieces)
