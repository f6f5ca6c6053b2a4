"""Call a running application from Python: from a node of its cluster, over `ray://`, or at its URL.

A client sends the gateway the same OpenAI request in each case. `session.py` makes the requests and reads the
replies, and `transports/` carries them.
"""

import asyncio
import atexit
import weakref
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Iterable
from concurrent.futures import Future, wait
from contextlib import aclosing, closing
from functools import partial
from types import EllipsisType
from typing import Any, Self, TypeVar

from foredraft.batch import DEFAULT_CONCURRENCY, BatchInterrupt
from foredraft.errors import ForedraftError
from foredraft.progress import ProgressCallback, reporting
from foredraft.replies import Messages, Prompt
from foredraft.results import Chunk, Generation
from foredraft.session import ClientSession, Options
from foredraft.threads import LoopThread, as_generator
from foredraft.timeouts import DEFAULT_TIMEOUT, TimeoutByPhase, read_timeout
from foredraft.transports import Transport, open_transport

Timeout = float | TimeoutByPhase | None
Value = TypeVar("Value")

_CLOSING_SECONDS = 3  # the longest that closing waits for a cluster

# Runs the sessions of the blocking clients, so that they work whether or not the caller has an event loop.
_BLOCKING_CALLS = LoopThread()


class _Connection:
    """What the two clients share: their arguments, and a transport that is closed when they are dropped."""

    def __init__(
        self,
        address: str = "auto",
        app: str | None = None,
        *,
        model: str | None = None,
        api_key: str | None = None,
        timeout: Timeout = DEFAULT_TIMEOUT,
    ) -> None:
        """Join the Ray cluster at `address`, which blocks, or note the URL that it is.

        `app` is needed over Ray if several applications run. `model` is the default of each request.
        `api_key` is for a URL, and defaults to `FOREDRAFT_API_KEY`. `timeout` is as in OpenAI's client.
        """
        limits = read_timeout(timeout)
        self._transport = open_transport(address or "auto", app, api_key, limits)
        self._session = ClientSession(self._transport, model, limits)
        self.app = self._transport.app or app
        self._make_again = partial(
            type(self), address, self.app, model=model, api_key=api_key, timeout=limits
        )

        # Registered after Ray's own exit handler, so that it runs while Ray can still cancel requests.
        self._at_exit = partial(_close_and_wait, self._transport)
        atexit.register(self._at_exit)
        finalizer = weakref.finalize(self, _begin_closing, self._transport, self._at_exit)
        finalizer.atexit = False

    def __reduce__(self) -> tuple[Callable[[], "_Connection"], tuple[()]]:
        """A copy in another process, such as a Ray task, makes a connection of its own."""
        return self._make_again, ()


class Client(_Connection):
    """A blocking client of one application. Threads may share it.

    The `options` of its methods are fields of the OpenAI request, such as `max_tokens`, or vLLM's extra ones.
    `timeout`, `extra_body` and `extra_headers` mean what they mean in OpenAI's client.
    """

    def generate(self, prompt: Prompt, **options: object) -> Generation:
        """Continue a text, or a list of token ids."""
        return _block_on(partial(self._session.generate, prompt, options))

    def chat(self, messages: Messages, **options: object) -> Generation:
        """Answer a conversation."""
        return _block_on(partial(self._session.chat, messages, options))

    def stream(self, prompt: Prompt | Messages, **options: object) -> Generator[Chunk, None, None]:
        """Stream a continuation, or a chat reply if given messages. Closing the iterator cancels it."""
        yield from _BLOCKING_CALLS.iterate_blocking(self._session.stream(prompt, options))

    def batch(
        self,
        prompts: Iterable[Prompt | Messages],
        *,
        concurrency: int = DEFAULT_CONCURRENCY,
        progress: bool | ProgressCallback | None = None,
        **options: object,
    ) -> list[Generation | ForedraftError]:
        """Return each prompt's reply or error, in order. At most `concurrency` are in flight at a time.

        `progress` turns the bar on or off, or is called as each item ends. Ctrl-C cancels what is in flight,
        and raises a `BatchInterrupt` that holds the results so far.
        """
        batch = self._session.batch(prompts, concurrency, options)
        try:
            with (
                reporting(progress, batch.total) as report,
                closing(_BLOCKING_CALLS.iterate_blocking(batch.run())) as events,
            ):
                for event in events:
                    report(event)
        except KeyboardInterrupt:
            raise BatchInterrupt(batch.results()) from None
        return batch.results()

    def models(self, *, timeout: Timeout | EllipsisType = ...) -> list[str]:
        """Return the names that a request's `model` may have."""
        return _block_on(partial(self._session.models, _timeout_option(timeout)))

    def status(self, *, timeout: Timeout | EllipsisType = ...) -> dict[str, Any]:
        """Return the JSON that `/foredraft/status` answers. `cluster.status.Status` describes it."""
        return _block_on(partial(self._session.status, _timeout_option(timeout)))

    def close(self) -> None:
        """Cancel what is in flight, and disconnect. Later calls raise `UnavailableError`."""
        _close_and_wait(self._transport)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()


class AsyncClient(_Connection):
    """A client for asyncio, with the same methods as `Client`. It is tied to no event loop."""

    async def generate(self, prompt: Prompt, **options: object) -> Generation:
        """Continue a text, or a list of token ids."""
        return await self._session.generate(prompt, options)

    async def chat(self, messages: Messages, **options: object) -> Generation:
        """Answer a conversation."""
        return await self._session.chat(messages, options)

    async def stream(self, prompt: Prompt | Messages, **options: object) -> AsyncGenerator[Chunk, None]:
        """Stream a continuation, or a chat reply if given messages. Closing the iterator cancels it."""
        async with aclosing(self._session.stream(prompt, options)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def batch(
        self,
        prompts: Iterable[Prompt | Messages],
        *,
        concurrency: int = DEFAULT_CONCURRENCY,
        progress: bool | ProgressCallback | None = None,
        **options: object,
    ) -> list[Generation | ForedraftError]:
        """Return each prompt's reply or error, in order. At most `concurrency` are in flight at a time.

        `progress` turns the bar on or off, or is called as each item ends. Cancelling the call cancels what
        is in flight.
        """
        batch = self._session.batch(prompts, concurrency, options)
        with reporting(progress, batch.total) as report:
            async with aclosing(batch.run()) as events:
                async for event in events:
                    report(event)
        return batch.results()

    async def models(self, *, timeout: Timeout | EllipsisType = ...) -> list[str]:  # noqa: ASYNC109
        """Return the names that a request's `model` may have."""
        return await self._session.models(_timeout_option(timeout))

    async def status(self, *, timeout: Timeout | EllipsisType = ...) -> dict[str, Any]:  # noqa: ASYNC109
        """Return the JSON that `/foredraft/status` answers. `cluster.status.Status` describes it."""
        return await self._session.status(_timeout_option(timeout))

    async def close(self) -> None:
        """Cancel what is in flight, and disconnect. Later calls raise `UnavailableError`."""
        await asyncio.to_thread(_close_and_wait, self._transport)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *details: object) -> None:
        await self.close()


def _block_on(function: Callable[[], Coroutine[object, object, Value]]) -> Value:
    (value,) = _BLOCKING_CALLS.iterate_blocking(as_generator(function))
    return value


def _timeout_option(timeout: Timeout | EllipsisType) -> Options:
    """None means no limit, so `...` stands for the client's own time-out."""
    return {} if timeout is ... else {"timeout": timeout}


def _close_and_wait(transport: Transport) -> None:
    wait([transport.close()], _CLOSING_SECONDS)


def _begin_closing(transport: Transport, at_exit: Callable[[], None]) -> None:
    """Close the transport of a client that has been dropped. An exit still waits until that is done."""
    closed: Future[None] = transport.close()
    closed.add_done_callback(lambda _: atexit.unregister(at_exit))
