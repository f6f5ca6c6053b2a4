"""Read a target's measured costs from a file that holds the output of `foredraft status --json`."""

import json
from pathlib import Path

from pydantic import BaseModel, TypeAdapter, ValidationError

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


_EITHER: TypeAdapter[_Status | _DoorStatus] = TypeAdapter(_Status | _DoorStatus)


def read_costs(path: Path, app: str | None = None) -> MeasuredCosts:
    """Return the costs of the first target that has measured any. `app` chooses among a door's models."""
    with reading(path) as text:
        try:
            status = _EITHER.validate_python(json.loads(text))
        except json.JSONDecodeError as error:
            raise FileError(f"{_NOT_A_STATUS}, but line {error.lineno} is not JSON: {error.msg}") from None
        except ValidationError:
            raise FileError(_NOT_A_STATUS) from None
        if isinstance(status, _DoorStatus):
            status = _choose(status.applications, app)
        measured = [target.costs for target in status.targets if target.costs is not None]
        if not measured:
            raise FileError("no target in it has timed a round; send some requests first")
        if not _is_usable(measured[0]):
            raise FileError(_NOT_A_STATUS)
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
    """Whether each batch size has a proposal length and a time for every length, and no time is negative."""
    tiers = len(costs.batches)
    if tiers == 0 or len(costs.chosen) != tiers or len(costs.round_seconds) != tiers:
        return False
    if not set(costs.chosen) <= set(costs.lengths):
        return False
    for row in costs.round_seconds:
        if len(row) != len(costs.lengths) or not all(seconds >= 0 for seconds in row):
            return False
    return costs.prefill_token_seconds >= 0
