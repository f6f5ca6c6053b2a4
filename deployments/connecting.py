"""How the client, the commands and the builder join a Ray cluster without filling the terminal with logs."""

import logging
from contextlib import ExitStack

import ray


def join_cluster(address: str | None, serve_log_level: int = logging.WARNING) -> ExitStack:
    """Connect this process to Ray as `ray.init(address)` does, and return the connection.

    Use the result in a `with` statement to disconnect at its end, or drop it to stay connected. While the
    connection lasts, Ray logs only errors here, and Serve only what is at `serve_log_level` or above.

    If the process is connected already, the connection and the logs are its program's own. Nothing is then
    changed, and closing the result does nothing. Raises `ConnectionError` if there is no such cluster.
    """
    connection = ExitStack()
    if ray.is_initialized():
        return connection

    def is_shown(record: logging.LogRecord) -> bool:
        return record.levelno >= serve_log_level

    context = ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    # A level would not last, since Serve sets its logger's level whenever it is first imported.
    serve_logger = logging.getLogger("ray.serve")
    serve_logger.addFilter(is_shown)
    connection.callback(serve_logger.removeFilter, is_shown)
    connection.enter_context(context)
    return connection
