"""Read a target's measured costs from a file that holds the output of `foredraft status --json`."""

import json
import math
from pathlib import Path

from pydantic import BaseModel, ValidationError

from foredraft.cli.inputs.files import FileError, reading
from foredraft.cluster.status import MeasuredCosts

_NOT_A_STATUS = "expected the output of `foredraft status --json`"


class _Target(BaseModel):
    costs: MeasuredCosts | None = None


class _Status(BaseModel):
    """The one part of a status that is needed, so that a file may leave out all the rest."""

    targets: list[_Target]


class _DoorStatus(BaseModel):
    applications: dict[str, _Status]


def read_costs(path: Path, app: str | None = None) -> MeasuredCosts:
    """Return the costs of the first target that has measured any. `app` chooses among a door's models."""
    with reading(path) as text:
        try:
            fields = json.loads(text)
            is_a_doors = isinstance(fields, dict) and "applications" in fields
            status = _DoorStatus.model_validate(fields) if is_a_doors else _Status.model_validate(fields)
        except json.JSONDecodeError as error:
            raise FileError(f"{_NOT_A_STATUS}, but line {error.lineno} is not JSON: {error.msg}") from None
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(str(part) for part in first["loc"]) or "the file"
            raise FileError(f"{_NOT_A_STATUS}, but {place} is wrong: {first['msg']}") from None
        if isinstance(status, _DoorStatus):
            status = _choose(status.applications, app)
        measured = [target.costs for target in status.targets if target.costs is not None]
        if not measured:
            raise FileError("no target in it has timed a round; send some requests first")
        if not _is_usable(measured[0]):
            raise FileError(f"{_NOT_A_STATUS}, but its `costs` lack a finite time for each batch and length")
    return measured[0]


def _choose(applications: dict[str, _Status], app: str | None) -> _Status:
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
