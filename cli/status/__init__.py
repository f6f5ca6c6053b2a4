"""`foredraft status`: fetch the status of a running application, and explain it.

The gateway gives the same JSON over Ray and at `/foredraft/status`. `--json` passes it on unchanged, so that
it keeps the keys of a later release. Otherwise `text` puts it into words.
"""

from collections.abc import Mapping
from typing import Annotated

import httpx
import typer
from pydantic import ValidationError

from foredraft.cli.output.terminal import JsonFlag, err, fail, print_json
from foredraft.cli.status.text import print_status
from foredraft.cluster.status import Status
from foredraft.errors import ForedraftError

_TIMEOUT_SECONDS = 15
_QUOTED_CHARACTERS = 200  # of the body of a refusal


def status(
    address: Annotated[str, typer.Option(help="The Ray cluster, or the application's http:// URL.")] = "auto",
    app: Annotated[str | None, typer.Option(help="Which application, if several are running.")] = None,
    api_key: Annotated[str | None, typer.Option(envvar="FOREDRAFT_API_KEY", help="For a URL.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show a running application: its replicas, where they are, and what they wait for."""
    try:
        if address.startswith(("http://", "https://")):
            answer = _fetch_over_http(address, api_key)
        else:
            answer = _fetch_over_ray(address, app)
    except ForedraftError as error:
        fail(error)

    if as_json:
        print_json(answer)
        return
    try:
        parsed = Status.model_validate(answer)
    except ValidationError:
        err.print("This status seems to come from another release of Foredraft, so it is shown as JSON.")
        print_json(answer)
        return
    print_status(parsed)


def _fetch_over_ray(address: str, app: str | None) -> Mapping[str, object]:
    from foredraft.client import Client  # imports Ray

    return Client(address, app).status()


def _fetch_over_http(address: str, api_key: str | None) -> Mapping[str, object]:
    """Return the status of the application at this URL, which may end in `/v1` or not."""
    root = address.rstrip("/").removesuffix("/v1")
    url = f"{root}/foredraft/status"
    headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
    try:
        response = httpx.get(url, headers=headers, timeout=_TIMEOUT_SECONDS)
        if not response.is_success:
            body = response.text[:_QUOTED_CHARACTERS]
            raise ForedraftError(f"{url} answered {response.status_code}: {body}")
        answer = response.json()
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        raise ForedraftError(f"no Foredraft status at {url}: {error}") from None
    if not isinstance(answer, dict) or "targets" not in answer:
        raise ForedraftError(f"no Foredraft status at {url}: the answer lists no targets")
    return answer
