"""The sweeps that a simulation takes its costs from: a file of the user's, or else the published ones."""

from pathlib import Path

from foredraft.cli.inputs import published
from foredraft.cli.inputs.measurements import read_sweeps
from foredraft.cli.output.terminal import fail
from foredraft.cluster.simulation.comparison import median_sweep
from foredraft.cluster.simulation.sweeps import Sweep


def sweeps_in(path: Path | None) -> list[Sweep]:
    """Return the sweeps of a file, or the published ones. Raises `FileError`."""
    return read_sweeps(path or published.SWEEPS)


def credit_for(path: Path | None) -> list[str]:
    """Return the assumption that names the published sweeps' source, if they were used."""
    return [] if path else [f"The sweeps are those published in {published.SWEEPS_CREDIT}."]


def choose_sweep(sweeps: list[Sweep], words: str | None) -> Sweep:
    """Return the median of the sweeps whose names hold every one of the words."""
    wanted = (words or "").lower().split()
    matching = [sweep for sweep in sweeps if all(word in sweep.name.lower() for word in wanted)]
    if not matching:
        fail(f"--sweep: no sweep is named by {words!r}; one is {sweeps[0].name!r}")
    return median_sweep(matching)
