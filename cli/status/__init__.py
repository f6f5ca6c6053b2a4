"""`foredraft status`: fetch the status of a running application, and explain it.

The gateway gives the same JSON over Ray and at `/foredraft/status`. `--json` passes it on unchanged, so that
it keeps the keys of a later release. Otherwise `text` puts it into words.
"""

from collections.abc import Mapping
from typing import Annotated

import typer
from pydantic import ValidationError

from foredraft.cli.output.terminal import JsonFlag, err, fail, print_json
from foredraft.cli.status.text import print_door_status, print_status
from foredraft.cluster.config.http_options import API_KEY_VARIABLE
from foredraft.cluster.status import DoorStatus, Status
from foredraft.errors import ForedraftError

_TIMEOUT_SECONDS = 15


def status(
    address: Annotated[
        str, typer.Option(help="A Ray cluster, a ray:// address, or an http:// URL.")
    ] = "auto",
    app: Annotated[str | None, typer.Option(help="Which application, if several are running.")] = None,
    api_key: Annotated[str | None, typer.Option(envvar=API_KEY_VARIABLE, help="For a URL.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show a running application: its replicas, where they are, and what they wait for."""
    try:
        answer = fetch_status(address, app, api_key)
    except ForedraftError as error:
        fail(f"no Foredraft status at {address}: {error}")

    if as_json:
        print_json(answer)
        return
    try:
        is_door = "applications" in answer
        parsed = DoorStatus.model_validate(answer) if is_door else Status.model_validate(answer)
    except ValidationError:
        err.print("This status seems to come from another release of Foredraft, so it is shown as JSON.")
        print_json(answer)
        return
    if isinstance(parsed, DoorStatus):
        print_door_status(parsed)
    else:
        print_status(parsed)


def fetch_status(address: str, app: str | None, api_key: str | None) -> Mapping[str, object]:
    """Return the status of a running application, unchecked. Raises `ForedraftError`."""
    from foredraft.client import Client

    with Client(address, app, api_key=api_key, timeout=_TIMEOUT_SECONDS) as client:
        answer = client.status()
    if "targets" not in answer and "applications" not in answer:
        raise ForedraftError("the answer lists no targets")
    return answer
