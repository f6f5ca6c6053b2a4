"""Bring the cause of an engine's failure back to the replica, which vLLM tells only to "see above".

The engine's processes write the first error that they log to a file, and the replica reads it.
"""

import contextlib
import logging
import os
from pathlib import Path

FILE_VARIABLE = "FOREDRAFT_FAILURE_FILE"

_LOGGERS_OF_FAILURES = ("vllm.v1.engine.core", "vllm.v1.executor.multiproc_executor")
_KILLED = ": -9}"  # how SIGKILL shows among the exit codes that vLLM lists


class _FirstCauseHandler(logging.Handler):
    """Writes a logged exception to the file, unless one is already there."""

    def emit(self, record: logging.LogRecord) -> None:
        if not record.exc_info:
            return
        _, error, _ = record.exc_info
        if error is None:
            return
        path = Path(os.environ[FILE_VARIABLE])
        with contextlib.suppress(OSError), path.open("x") as file:
            file.write(f"{type(error).__name__}: {error}")


def record_first_cause() -> None:
    """Record the first exception that vLLM logs as an error. Call it in each of the engine's processes."""
    for name in _LOGGERS_OF_FAILURES:
        logging.getLogger(name).addHandler(_FirstCauseHandler(logging.ERROR))


def first_cause(error: BaseException) -> str:
    """Say why the engine failed, given the `error` that vLLM raised in the replica."""
    with contextlib.suppress(KeyError, OSError):
        return Path(os.environ[FILE_VARIABLE]).read_text()
    if _KILLED in str(error):
        return "its process was killed, most likely for lack of memory"
    return str(error)
