"""Bring the cause of an engine's failure back to the replica, which vLLM tells only to "see above".

The first of the engine's processes to log an error writes it to a file, and the replica reads it. Whatever
the other ranks and engines log afterwards only follows from that one. A process that is killed logs nothing,
so it is known by its exit code, or by what the others say of it.
"""

import contextlib
import logging
import os
import re
import signal
from pathlib import Path

import msgspec

from foredraft.engine.causes import VANISHED, Cause, Outlook, cause_of

FILE_VARIABLE = "FOREDRAFT_FAILURE_FILE"

_LOGGERS_OF_FAILURES = ("vllm.v1.engine.core", "vllm.v1.executor.multiproc_executor")
# What vLLM says of processes that have ended: an engine of its ranks, and the replica of its engines.
_DEAD_RANK = re.compile(r"Worker proc (?P<name>\S+) died unexpectedly \(exit code: (?P<code>-?\d+)?")
_DEAD_ENGINES = "Failed core proc(s):"
_DEAD_ENGINE = re.compile(r"'(?P<name>[^']+)': (?P<code>-?\d+)")  # or the coordinator of several engines


def record_first_cause() -> None:
    """Record the first error that vLLM logs. Call it in each of the engine's processes, as early as can be.

    It adds a filter and no handler, because each of those processes has `dictConfig` clear vLLM's handlers.
    """
    for name in _LOGGERS_OF_FAILURES:
        logging.getLogger(name).addFilter(_record_if_first)


def first_cause(error: BaseException) -> str:
    """Say why the engine failed, given the `error` that vLLM raised in the replica."""
    return diagnose(error).text


def diagnose(error: BaseException) -> Cause:
    """Return why the engine failed and whether that may pass, given the `error` raised in the replica."""
    _, lists_the_dead, listing = str(error).partition(_DEAD_ENGINES)
    exit_codes = {match["name"]: int(match["code"]) for match in _DEAD_ENGINE.finditer(listing)}
    for name, code in exit_codes.items():
        if code < 0:  # vLLM signals the others only after it has made this list
            return _ending(name, code)

    with contextlib.suppress(KeyError, OSError, msgspec.DecodeError):
        return msgspec.json.decode(Path(os.environ[FILE_VARIABLE]).read_bytes(), type=Cause)

    if exit_codes:
        name = min(exit_codes)
        return _ending(name, exit_codes[name])
    if lists_the_dead:  # and the list is empty, since the process had yet to be reaped
        return Cause(f"its process {VANISHED}", Outlook.PASSING)
    return cause_of(error)


def _record_if_first(record: logging.LogRecord) -> bool:
    """Write the cause in a record to the file, unless one is already there. It lets every record through."""
    cause = _cause_in(record) if record.levelno >= logging.ERROR else None
    if cause is not None:
        with contextlib.suppress(KeyError, OSError), Path(os.environ[FILE_VARIABLE]).open("xb") as file:
            file.write(msgspec.json.encode(cause))
    return True


def _cause_in(record: logging.LogRecord) -> Cause | None:
    if record.exc_info:
        _, error, _ = record.exc_info
        return None if error is None else cause_of(error)
    dead_rank = _DEAD_RANK.match(record.getMessage())
    if dead_rank is None:
        return None
    if dead_rank["code"] is None:
        return Cause(f"its process {dead_rank['name']} {VANISHED}", Outlook.PASSING)
    return _ending(dead_rank["name"], int(dead_rank["code"]))


def _ending(process: str, exit_code: int) -> Cause:
    """Return what its exit code says of a process that recorded no error."""
    if exit_code == -signal.SIGKILL:
        how = "was killed, most likely for lack of memory"
    elif exit_code < 0:
        how = f"ended on signal {-exit_code} ({signal.strsignal(-exit_code)})"
    else:
        how = f"ended with code {exit_code}; its traceback is in the replica's standard error"
    return Cause(f"its process {process} {how}", Outlook.PASSING)
