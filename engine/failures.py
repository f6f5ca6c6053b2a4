"""Bring the cause of an engine's failure back to the replica, which vLLM tells only to "see above"."""

import contextlib
import logging
import os
from pathlib import Path

FILE_VARIABLE = "FOREDRAFT_FAILURE_FILE"


class _FirstCause(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info and (error := record.exc_info[1]):
            with contextlib.suppress(OSError), Path(os.environ[FILE_VARIABLE]).open("x") as file:
                file.write(f"{type(error).__name__}: {error}")


def record_first_cause() -> None:
    for name in ("vllm.v1.engine.core", "vllm.v1.executor.multiproc_executor"):
        logging.getLogger(name).addHandler(_FirstCause(logging.ERROR))


def first_cause(error: BaseException) -> str:
    with contextlib.suppress(KeyError, OSError):
        return Path(os.environ[FILE_VARIABLE]).read_text()
    if ": -9}" in str(error):  # among the exit codes that vLLM lists
        return "its process was killed, most likely for lack of memory"
    return str(error)
