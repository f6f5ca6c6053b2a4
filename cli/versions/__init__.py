"""`foredraft versions`: list the versions of a drafter that learns, and choose which is in use.

Listing reads the status, from any address. The other commands go over Ray, as `foredraft apply` does, so that
an API key is not enough to change what a service drafts with.
"""

from pathlib import Path
from typing import Annotated

import typer
from pydantic import ValidationError

from foredraft.cli.output.terminal import JsonFlag, fail, out, print_json, printable
from foredraft.cli.status import fetch_status
from foredraft.cli.versions.report import print_versions, save_page
from foredraft.cluster.config.http_options import API_KEY_VARIABLE
from foredraft.cluster.errors import DeployError
from foredraft.cluster.status import LEARNING_ALARM, DoorStatus, LearningStatus, Status
from foredraft.errors import ForedraftError

_RayAddress = Annotated[str, typer.Option("--address", help="The Ray cluster.")]
_App = Annotated[str | None, typer.Option("--app", help="Which application, if several are running.")]

versions = typer.Typer()


@versions.callback(invoke_without_command=True)
def list_versions(
    context: typer.Context,
    address: Annotated[
        str, typer.Option(help="A Ray cluster, a ray:// address, or an http:// URL.")
    ] = "auto",
    app: _App = None,
    api_key: Annotated[str | None, typer.Option(envvar=API_KEY_VARIABLE, help="For a URL.")] = None,
    html: Annotated[Path | None, typer.Option(help="Also write a page that plots their acceptance.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """List the versions of a drafter that learns. A sub-command changes which is in use."""
    if context.invoked_subcommand is not None:
        # An option before the sub-command must not be lost, or the order would go to another cluster.
        context.default_map = {context.invoked_subcommand: {"address": address, "app": app}}
        return
    status = _fetch(address, app, api_key)
    learning = _learning_of(status)
    if html is not None:
        save_page(status.app, learning, html)
    if as_json:
        print_json(learning.model_dump(mode="json"))
    else:
        print_versions(learning)


@versions.command()
def pin(
    version: Annotated[int, typer.Argument(min=0, help="0 is the drafter that the config starts with.")],
    address: _RayAddress = "auto",
    app: _App = None,
) -> None:
    """Keep one version in use. None is promoted or rolled back until you unpin it."""
    out.print(f"Version {_order(address, app, 'pin', version)} is pinned.")


@versions.command()
def unpin(address: _RayAddress = "auto", app: _App = None) -> None:
    """Go back to the best version, and promote better ones again."""
    out.print(f"Version {_order(address, app, 'pin', None)} is in use, and none is pinned.")


@versions.command()
def rollback(address: _RayAddress = "auto", app: _App = None) -> None:
    """Take the version in use out of use, for the one before it."""
    out.print(f"Version {_order(address, app, 'roll_back')} is in use. Pin it to keep it there.")


@versions.command()
def offer(
    folder: Annotated[Path, typer.Argument(help="A checkpoint with the shape of the running drafter.")],
    force: Annotated[
        bool, typer.Option("--force", help="Skip the gate. Live traffic still judges it.")
    ] = False,
    address: _RayAddress = "auto",
    app: _App = None,
) -> None:
    """Put a checkpoint to the gate, such as one from `foredraft train`."""
    from foredraft.deployments.learning.orders import offer_checkpoint  # imports Ray
    from foredraft.drafters.learning.store import read_checkpoint

    try:
        files = read_checkpoint(folder)
    except OSError as error:
        fail(f"cannot read {error.filename}: {error.strerror}")
    try:
        outcome = offer_checkpoint(address, app, files, force)
    except DeployError as error:
        fail(error.message)
    if outcome.version is None:
        fail(f"{folder} was not promoted: {outcome.reason}")
    out.print(printable(f"It is in use as version {outcome.version}: {outcome.reason}."), soft_wrap=True)


def _order(address: str, app: str | None, method: str, *arguments: object) -> int:
    from foredraft.deployments.learning.orders import order_registry  # imports Ray

    try:
        return order_registry(address, app, method, *arguments)
    except DeployError as error:
        fail(error.message)


def _fetch(address: str, app: str | None, api_key: str | None) -> Status:
    try:
        answer = fetch_status(address, app, api_key)
        if "applications" not in answer:
            return Status.model_validate(answer)
        behind_door = DoorStatus.model_validate(answer).applications
    except ForedraftError as error:
        fail(f"no Foredraft status at {address}: {error}")
    except ValidationError:
        fail(f"the status at {address} seems to come from another release of Foredraft")
    learning = [status for status in behind_door.values() if status.learning is not None]
    if app in behind_door or len(learning) == 1:
        return behind_door[app] if app in behind_door else learning[0]
    fail(f"choose an application with --app, one of {', '.join(behind_door)}")


def _learning_of(status: Status) -> LearningStatus:
    if status.learning is None:
        alarms = [alarm for alarm in status.alarms if alarm.startswith(LEARNING_ALARM)]
        fail(alarms[0] if alarms else f"{status.app} does not learn; add `learning` to its config")
    return status.learning
