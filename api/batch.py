"""Run many prompts, a bounded number at a time, so that no failure loses the others."""

import asyncio
import contextlib
import random
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from dataclasses import dataclass

from foredraft.errors import ForedraftError, OverloadedError, RequestError, UnavailableError
from foredraft.results import Generation

Outcome = Generation | ForedraftError

DEFAULT_CONCURRENCY = 32

_LEAST_RETRY_SECONDS = 0.1
_RETRY_SPREAD = 1.5  # a wait is up to this many times `retry_after`, so that the retries do not come at once
_CHECK_PAUSES = (0, 1, 2)  # the seconds before each check of a cluster that seems dead


@dataclass(frozen=True)
class BatchProgress:
    """What a batch's callback is told each time that an item ends."""

    index: int  # of that item's prompt
    result: Generation | ForedraftError
    finished: int  # the items that have ended so far, the failed ones included
    failed: int
    total: int


class BatchInterrupt(KeyboardInterrupt):
    """Ctrl-C during a batch. `results` is its list, with an error for each item that had not ended."""

    def __init__(self, results: list[Generation | ForedraftError]) -> None:
        generated = sum(isinstance(result, Generation) for result in results)
        super().__init__(
            f"{generated} of {len(results)} replies were finished, and are in this error's `results`"
        )
        self.results = results


class BatchRun:
    """One batch: the items that are still to be sent, and the outcomes of those that have ended.

    Once as many items in a row as can be in flight have found the application unavailable, it sends no more
    until `check` has succeeded. If that keeps failing, it gives up on the rest.
    """

    def __init__(
        self,
        total: int,
        concurrency: int,
        send: Callable[[int], Awaitable[Generation]],
        check: Callable[[], Awaitable[object]],
    ) -> None:
        """`send` takes an item's index. `check` makes a request that any working application answers."""
        if not isinstance(concurrency, int) or concurrency < 1:
            raise RequestError(f"concurrency: got {concurrency!r}; pass a whole number of at least 1")
        self.total = total
        self._concurrency = concurrency
        self._send = send
        self._check = check
        self._unsent = iter(range(total))
        self._outcomes: dict[int, Outcome] = {}
        self._failed = 0
        self._unavailable_in_a_row = 0
        self._checking = asyncio.Lock()
        # What has happened, for `run`. An exception ends the batch.
        self._events: asyncio.Queue[BatchProgress | Exception] = asyncio.Queue()

    def results(self) -> list[Outcome]:
        """Return the outcomes in the order of the prompts. An item that has not ended gets an error."""
        return [
            self._outcomes.get(index) or ForedraftError("the batch was interrupted before this item ended")
            for index in range(self.total)
        ]

    @contextlib.contextmanager
    def keeping_results(self) -> Iterator[None]:
        """Give an exception that ends the batch, such as its callback's, the outcomes so far as `results`."""
        try:
            yield
        except Exception as error:
            if self._outcomes:
                vars(error)["results"] = self.results()
                error.add_note("What the batch had finished is in this error's `results`.")
            raise

    async def run(self) -> AsyncGenerator[BatchProgress]:
        """Send the items, and yield once for each as it ends. Leaving early cancels what is in flight."""
        workers = [asyncio.create_task(self._work()) for _ in range(min(self._concurrency, self.total))]
        try:
            for _ in range(self.total):
                event = await self._events.get()
                if isinstance(event, Exception):
                    raise event
                yield event
        finally:
            for worker in workers:
                worker.cancel()
            await asyncio.gather(*workers, return_exceptions=True)

    async def _work(self) -> None:
        try:
            for index in self._unsent:
                await self._check_if_in_doubt()
                if index in self._outcomes:  # the batch has been given up
                    return
                self._note_outcome(index, await self._outcome(index))
        except Exception as error:
            self._events.put_nowait(error)

    async def _outcome(self, index: int) -> Outcome:
        """Send an item until the queue has room for it."""
        while True:
            try:
                generation = await self._send(index)
            except OverloadedError as error:
                self._unavailable_in_a_row = 0
                seconds = max(error.retry_after, _LEAST_RETRY_SECONDS)
                await asyncio.sleep(seconds * random.uniform(1, _RETRY_SPREAD))
            except ForedraftError as error:
                if isinstance(error, UnavailableError):
                    self._unavailable_in_a_row += 1
                return error.with_traceback(None)  # thousands of these would each keep their request
            else:
                self._unavailable_in_a_row = 0
                return generation

    async def _check_if_in_doubt(self) -> None:
        async with self._checking:
            if self._unavailable_in_a_row < self._concurrency:
                return
            failure = await self._failure_of_checks()
            self._unavailable_in_a_row = 0
            if failure is not None:
                message = (
                    f"the batch gave up before this item ended, since nothing is being served: {failure}"
                )
                for index in range(self.total):
                    self._note_outcome(index, UnavailableError(message, failure.status))

    async def _failure_of_checks(self) -> UnavailableError | None:
        """Return why the application cannot serve, or None if it can."""
        failure = None
        for pause in _CHECK_PAUSES:
            await asyncio.sleep(pause)
            try:
                with contextlib.suppress(OverloadedError, RequestError):  # a refusal is an answer too
                    await self._check()
                return None
            except UnavailableError as error:
                failure = error
            if self._unavailable_in_a_row < self._concurrency:  # an item has succeeded meanwhile
                return None
        return failure

    def _note_outcome(self, index: int, outcome: Outcome) -> None:
        if index in self._outcomes:
            return
        self._outcomes[index] = outcome
        if isinstance(outcome, ForedraftError):
            self._failed += 1
        self._events.put_nowait(BatchProgress(index, outcome, len(self._outcomes), self._failed, self.total))
