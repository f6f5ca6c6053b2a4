"""How the client, the commands and the builder join a Ray cluster without filling the terminal with logs."""

import logging
from contextlib import ExitStack

import ray
from ray.exceptions import AuthenticationError

from foredraft.cluster.errors import DeployError


class CannotJoinError(DeployError):
    """A cluster may well be running, but cannot be joined in this way. The message says what to change.

    It is no `ConnectionError`, which callers take to mean that there is no cluster.
    """


def join_cluster(address: str | None, serve_log_level: int = logging.WARNING) -> ExitStack:
    """Connect this process to Ray as `ray.init(address)` does, and return the connection.

    Use the result in a `with` statement to disconnect at its end, or drop it to stay connected. While the
    connection lasts, Ray logs only errors here, and Serve only what is at `serve_log_level` or above.

    If the process is connected already, the connection and the logs are its program's own. Nothing is then
    changed, and closing the result does nothing.

    Raises `ConnectionError` if there is no such cluster, and `CannotJoinError` for a wrong token or a URL.
    """
    connection = ExitStack()
    if ray.is_initialized():
        return connection

    def is_shown(record: logging.LogRecord) -> bool:
        return record.levelno >= serve_log_level

    if address is not None and address.startswith(("http://", "https://")):
        raise CannotJoinError(f"{address} is a URL; give the address of Ray's head, such as 10.0.0.1:6379")
    try:
        context = ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except AuthenticationError as error:
        raise CannotJoinError(f"Ray's token is missing or wrong; check RAY_AUTH_TOKEN. {error}") from None
    # A level would not last, since Serve sets its logger's level whenever it is first imported.
    serve_logger = logging.getLogger("ray.serve")
    serve_logger.addFilter(is_shown)
    connection.callback(serve_logger.removeFilter, is_shown)
    connection.enter_context(context)
    return connection
