"""Background work that may fail or hang, without ending its task, flooding the log or piling up."""

import asyncio
import contextlib
import contextvars
import logging
import time
from collections.abc import Callable, Coroutine, Iterator
from typing import Generic, TypeVar

_MOST_CAUSES = 20  # that are logged between two successes, in case each failure has a text of its own

logger = logging.getLogger("ray.serve")

Result = TypeVar("Result")


class FailureLog:
    """The log of work that is done again and again. It gets each new cause once, and then the recovery."""

    def __init__(self, work: str) -> None:
        """`work` is the subject of the log's sentences, such as "Polling the targets"."""
        self.cause: str | None = None  # of the latest failure, until the work succeeds
        self._work = work
        self._logged: set[str] = set()

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Note how the `with` block ends, and swallow its exception."""
        try:
            yield
        except Exception as error:
            self.failed(error)
        else:
            self.succeeded()

    def failed(self, error: BaseException) -> None:
        lines = str(error).strip().splitlines()  # Ray puts the remote traceback before the message
        self.cause = ": ".join([type(error).__name__, *lines[-1:]])
        if self.cause not in self._logged and len(self._logged) < _MOST_CAUSES:
            self._logged.add(self.cause)
            trace = None if isinstance(error, TimeoutError) else error
            logger.warning("%s failed, and will be tried again. %s", self._work, self.cause, exc_info=trace)

    def succeeded(self) -> None:
        if self.cause is not None:
            logger.info("%s works again.", self._work)
        self.cause = None
        self._logged.clear()


class SharedCall(Generic[Result]):
    """A call of which only one runs at a time. Whoever wants another meanwhile shares that one."""

    def __init__(self, function: Callable[[], Coroutine[object, object, Result]]) -> None:
        self._function = function
        self._running: asyncio.Future[Result] | None = None
        self._began_at = 0.0

    async def result(self) -> Result:
        """Return the call's result. It runs on if the caller is cancelled."""
        return await asyncio.shield(self._start())

    async def wait(self, seconds: float) -> None:
        """Wait until the call has ended or is `seconds` old, and leave it running. It must not raise."""
        running = self._start()
        remaining = self._began_at + seconds - time.monotonic()
        if remaining > 0:
            await asyncio.wait([running], timeout=remaining)

    def _start(self) -> asyncio.Future[Result]:
        if self._running is None or self._running.done():
            # In the caller's context, Serve would cancel its calls along with the caller's request.
            self._running = asyncio.create_task(self._function(), context=contextvars.Context())
            self._began_at = time.monotonic()
        return self._running


class BackgroundTasks:
    """Tasks whose results nobody needs. An event loop alone would let them be collected as they run."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[object, object, None]) -> None:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._running.discard)

    async def wait(self) -> None:
        await asyncio.gather(*self._running)
