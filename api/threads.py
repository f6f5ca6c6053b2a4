"""The client's background threads, on which its connections live.

A connection cannot live on the caller's event loop, which may close between two calls or not exist. Nor may
the caller wait inside Ray, which can block for as long as a cluster is frozen. So the work runs here, and the
caller only waits on a queue, which it can always leave. Every thread is a daemon, so none holds up an exit.
"""

import asyncio
import contextlib
import os
import queue
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from foredraft.errors import TimedOutError, UnavailableError

Item = TypeVar("Item")


@dataclass(frozen=True, slots=True)
class _End:
    """What follows the last item of a generator."""

    error: BaseException | None = None


def run_in_thread(function: Callable[[], Item]) -> Future[Item]:
    """Start a call that may never return, and give its future."""
    future: Future[Item] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="foredraft-client", daemon=True).start()
    return future


async def as_generator(function: Callable[[], Coroutine[object, object, Item]]) -> AsyncGenerator[Item]:
    """Yield the one result of a call, so that it can be awaited in the same way as a stream."""
    yield await function()


class LoopThread:
    """An event loop on a thread of its own, which runs generators for other threads.

    It starts on first use, and again in a forked child. A generator runs ahead of its reader, and is
    cancelled when the reader leaves.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._process_id = os.getpid()
        self._readers: set[Callable[[_End], None]] = set()
        self._stop_reason: str | None = None
        self._stopped: Future[None] = Future()

    @property
    def is_busy(self) -> bool:
        return bool(self._readers)

    async def iterate(
        self, source: AsyncGenerator[Item], seconds: float | None = None
    ) -> AsyncGenerator[Item]:
        """Yield the items of `source` on the caller's loop. `seconds` bounds the wait for each."""
        callers_loop = asyncio.get_running_loop()
        items: asyncio.Queue[Item | _End] = asyncio.Queue()

        def deliver(item: Item | _End) -> None:
            with contextlib.suppress(RuntimeError):  # the caller's loop has closed
                callers_loop.call_soon_threadsafe(items.put_nowait, item)

        with self._running(source, deliver):
            while True:
                item = await _next_item(items, seconds)
                if isinstance(item, _End):
                    break
                yield item
        if item.error is not None:
            raise item.error

    def iterate_blocking(self, source: AsyncGenerator[Item]) -> Generator[Item]:
        """Yield the items of `source` on the caller's thread."""
        items: queue.SimpleQueue[Item | _End] = queue.SimpleQueue()
        with self._running(source, items.put):
            while True:
                item = items.get()
                if isinstance(item, _End):
                    break
                yield item
        if item.error is not None:
            raise item.error

    def stop(self, reason: str, clean_up: Callable[[], Coroutine[object, object, None]]) -> Future[None]:
        """Fail every reader with `reason`, now and later. Then cancel their work, clean up and stop.

        It does not block. The future is done once the thread has no more to do.
        """
        with self._lock:
            if self._stop_reason is None:
                self._stop_reason = reason
                asyncio.run_coroutine_threadsafe(self._wind_down(clean_up), self._started_loop())
                for deliver in list(self._readers):
                    deliver(_End(UnavailableError(reason, 503)))
        return self._stopped

    @contextlib.contextmanager
    def _running(
        self, source: AsyncGenerator[Item], deliver: Callable[[Item | _End], None]
    ) -> Generator[None]:
        with self._lock:
            if self._stop_reason is not None:
                raise UnavailableError(self._stop_reason, 503)
            work = asyncio.run_coroutine_threadsafe(self._pump(source, deliver), self._started_loop())
            self._readers.add(deliver)
        try:
            yield
        finally:
            self._readers.discard(deliver)
            if self._stop_reason is None:
                work.cancel()

    async def _pump(self, source: AsyncGenerator[Item], deliver: Callable[[Item | _End], None]) -> None:
        try:
            async with contextlib.aclosing(source):
                async for item in source:
                    deliver(item)
        except asyncio.CancelledError:
            deliver(_End(UnavailableError(self._stop_reason or "the request was cancelled", 503)))
            raise
        except Exception as error:
            deliver(_End(error))
        else:
            deliver(_End())

    async def _wind_down(self, clean_up: Callable[[], Coroutine[object, object, None]]) -> None:
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        try:
            await asyncio.gather(*others, return_exceptions=True)
            await clean_up()
        finally:
            self._stopped.set_result(None)
            asyncio.get_running_loop().stop()

    def _started_loop(self) -> asyncio.AbstractEventLoop:
        if self._loop is None or self._process_id != os.getpid():
            self._loop = asyncio.new_event_loop()
            self._process_id = os.getpid()
            run_in_thread(partial(_run_until_stopped, self._loop))
        return self._loop


def _run_until_stopped(loop: asyncio.AbstractEventLoop) -> None:
    with contextlib.closing(loop):
        loop.run_forever()


async def _next_item(items: asyncio.Queue[Item], seconds: float | None) -> Item:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            return await items.get()
    if not items.empty():  # it came in time, but the caller's loop was busy
        return items.get_nowait()
    raise silence_error(seconds)


def silence_error(seconds: float | None) -> TimedOutError:
    """Return the error of a request whose next bytes did not come in time."""
    return TimedOutError(f"nothing came for {seconds:g} s, so the request was cancelled; `timeout` sets this")
