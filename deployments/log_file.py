"""Keep a replica's log file going when a library configures logging, as vLLM does.

`logging.config.dictConfig` closes every handler of the process, and by default disables every logger that it
does not name. Serve writes the file through a `MemoryHandler`, which forgets its file when it is closed. The
log would end there. Worse, a new controller asks each replica for that file, and stops any that cannot say.
"""

import asyncio
import contextlib
import logging
from logging.handlers import MemoryHandler

_SERVE_LOGGER = "ray.serve"
_OUR_LOGGER = "foredraft"


class _LastingHandler(MemoryHandler):
    """A copy of a `MemoryHandler` that goes on after it is closed. A file's handler reopens it by itself."""

    def __init__(self, original: MemoryHandler, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(original.capacity, original.flushLevel, original.target)
        self.setLevel(original.level)
        self.filters = list(original.filters)
        self._loop = loop

    def close(self) -> None:
        """Flush, and have our loggers enabled once the caller has finished configuring."""
        self.flush()
        with contextlib.suppress(RuntimeError):  # the loop has ended, so the process is exiting
            self._loop.call_soon_threadsafe(self._enable_loggers)

    def _enable_loggers(self) -> None:
        # `getLogger` waits for the lock that `dictConfig` holds, should that be running on another thread.
        serve_logger = logging.getLogger(_SERVE_LOGGER)
        serve_logger.disabled = False
        for name in list(logging.root.manager.loggerDict):
            if name.startswith(f"{_OUR_LOGGER}."):
                logging.getLogger(name).disabled = False
        # `logging` has forgotten this handler, and would neither flush it at exit nor close it again.
        _replace(serve_logger, self, self._loop)


def keep_log_file() -> None:
    """Send our messages to this replica's log file, and make that outlast any configuring of `logging`.

    Call it on the replica's event loop, before vLLM is imported.
    """
    serve_logger = logging.getLogger(_SERVE_LOGGER)
    logging.getLogger(_OUR_LOGGER).parent = serve_logger
    for handler in list(serve_logger.handlers):
        if isinstance(handler, MemoryHandler):
            _replace(serve_logger, handler, asyncio.get_running_loop())


def _replace(logger: logging.Logger, handler: MemoryHandler, loop: asyncio.AbstractEventLoop) -> None:
    """Put a lasting copy in the handler's place. It takes one assignment, as other threads may be logging."""
    lasting = _LastingHandler(handler, loop)
    logger.handlers = [lasting if other is handler else other for other in logger.handlers]
    handler.flush()
