"""Read a target's measured costs from a file that holds the output of `foredraft status --json`."""

import json
import math
from pathlib import Path

from pydantic import BaseModel, ValidationError

from foredraft.cli.inputs.files import FileError, reading
from foredraft.cluster.status import MeasuredCosts

_NOT_A_STATUS = "expected the output of `foredraft status --json`"


class CostedTarget(BaseModel):
    """A target in a status. One that has timed no round has no costs."""

    costs: MeasuredCosts | None = None
    hardware: str | None = None
    gpus: float | None = None


class CostedStatus(BaseModel):
    """The parts of a status that say what a target's work costs. A file may leave out all but the costs."""

    targets: list[CostedTarget]
    drafters: list[CostedTarget] = []
    model: str | None = None
    method: str | None = None
    placement: str | None = None
    rehearsal: bool = False


class _DoorStatus(BaseModel):
    applications: dict[str, CostedStatus]


def read_costs(path: Path, app: str | None = None) -> MeasuredCosts:
    """Return the costs of the first target that has measured any. `app` chooses among a door's models."""
    return next(target.costs for target in read_status(path, app).targets if target.costs is not None)


def read_status(path: Path, app: str | None = None) -> CostedStatus:
    """Return a status in which some target has measured its costs."""
    with reading(path) as text:
        try:
            fields = json.loads(text)
        except json.JSONDecodeError as error:
            raise FileError(f"{_NOT_A_STATUS}, but line {error.lineno} is not JSON: {error.msg}") from None
        return parse_status(fields, app)


def parse_status(fields: object, app: str | None = None) -> CostedStatus:
    """Return the same for a status that has been decoded. Raises `FileError`."""
    try:
        is_a_doors = isinstance(fields, dict) and "applications" in fields
        status = _DoorStatus.model_validate(fields) if is_a_doors else CostedStatus.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(str(part) for part in first["loc"]) or "the file"
        raise FileError(f"{_NOT_A_STATUS}, but {place} is wrong: {first['msg']}") from None
    if isinstance(status, _DoorStatus):
        status = _choose(status.applications, app)
    measured = [target.costs for target in status.targets if target.costs is not None]
    if not measured:
        raise FileError("no target in it has timed a round; send some requests first")
    if not all(map(_is_usable, measured)):
        raise FileError(f"{_NOT_A_STATUS}, but its `costs` lack a finite time for each batch and length")
    return status


def _choose(applications: dict[str, CostedStatus], app: str | None) -> CostedStatus:
    if not applications:
        raise FileError("no application was running behind this door")
    if app is None and len(applications) == 1:
        return next(iter(applications.values()))
    if app not in applications:
        raise FileError(f"choose an application with --app, one of {', '.join(applications)}")
    return applications[app]


def _is_usable(costs: MeasuredCosts) -> bool:
    """Whether each batch size has a proposal length, and a possible time for every length."""
    tiers = len(costs.batches)
    if tiers == 0 or len(costs.chosen) != tiers or len(costs.round_seconds) != tiers:
        return False
    if not set(costs.chosen) <= set(costs.lengths):
        return False
    for row in costs.round_seconds:
        if len(row) != len(costs.lengths) or not all(0 <= seconds < math.inf for seconds in row):
            return False
    if costs.round_tokens is not None:
        if [len(row) for row in costs.round_tokens] != [len(costs.lengths)] * tiers:
            return False
        if not all(0 < tokens < math.inf for row in costs.round_tokens for tokens in row):
            return False
    return 0 <= costs.prefill_token_seconds < math.inf
