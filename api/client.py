"""Call a running application from Python: from a node of its cluster, over `ray://`, or at its URL.

A client sends the gateway the same OpenAI request in each case. `session.py` makes the requests and reads the
replies, and `transports/` carries them.
"""

import asyncio
import atexit
import inspect
import weakref
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Iterable
from concurrent.futures import Future, wait
from contextlib import aclosing, closing
from dataclasses import dataclass, field, replace
from functools import partial
from types import EllipsisType
from typing import Any, Self, TypeVar

import httpx2

from foredraft.batch import DEFAULT_CONCURRENCY, BatchInterrupt
from foredraft.deployments.routes import COMPLETIONS
from foredraft.errors import ForedraftError, RequestError
from foredraft.progress import ProgressCallback, reporting
from foredraft.replies import Messages, Prompt, make_call
from foredraft.results import Chunk, Generation
from foredraft.session import ClientSession, Options, Tags
from foredraft.threads import LoopThread, as_generator
from foredraft.timeouts import DEFAULT_TIMEOUT, TimeoutByPhase, read_timeout
from foredraft.transports import Transport, open_transport

Timeout = float | TimeoutByPhase | None
Value = TypeVar("Value")

_CLOSING_SECONDS = 3  # the longest that closing waits for a cluster
_OF_THE_CONNECTION = ("_transport", "_session")  # the attributes that a copy makes anew

# Runs the sessions of the blocking clients, so that they work whether or not the caller has an event loop.
_BLOCKING_CALLS = LoopThread()


@dataclass(frozen=True)
class _Arguments:
    """What a client was made with."""

    address: str
    app: str | None
    model: str | None
    api_key: str | None = field(repr=False)
    timeout: httpx2.Timeout
    tags: Tags | None = None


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
        tags: Tags | None = None,
    ) -> None:
        """Join the Ray cluster at `address`, which blocks, or note the URL that it is.

        `app` is needed over Ray if several applications run. `model` is the default of each request.
        `api_key` is for a URL, and defaults to `FOREDRAFT_API_KEY`. `timeout` is as in OpenAI's client.
        `tags` go on the trace of every request.
        """
        if tags is not None:
            make_call(COMPLETIONS, {}, {"tags": tags})  # which refuses a bad one
        self._connect(_Arguments(address, app, model, api_key, read_timeout(timeout), tags))

    def __getstate__(self) -> dict[str, object]:
        """A copy in another process, such as a Ray task, makes a connection of its own."""
        return {name: value for name, value in vars(self).items() if name not in _OF_THE_CONNECTION}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._connect(replace(self._arguments, app=self.app))

    def _connect(self, arguments: _Arguments) -> None:
        self._arguments = arguments
        address = arguments.address or "auto"
        self._transport = open_transport(address, arguments.app, arguments.api_key, arguments.timeout)
        self._session = ClientSession(self._transport, arguments.model, arguments.timeout, arguments.tags)
        self.app: str | None = self._transport.app or arguments.app

        # Registered after Ray's own exit handler, so that it runs while Ray can still cancel requests.
        at_exit = partial(_close_and_wait, self._transport)
        atexit.register(at_exit)
        finalizer = weakref.finalize(self, _begin_closing, self._transport, at_exit)
        finalizer.atexit = False


class Client(_Connection):
    """A blocking client of one application. Threads may share it.

    The `options` of its methods are fields of the OpenAI request, such as `max_tokens`, or vLLM's extra ones.
    `timeout`, `extra_body` and `extra_headers` mean what they mean in OpenAI's client. `tags` is a dictionary
    of labels for the request's trace, by which `foredraft trace` filters and groups.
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
        if inspect.iscoroutinefunction(progress):
            raise RequestError("progress: got an async function; pass a plain one, or use AsyncClient")
        batch = self._session.batch(prompts, concurrency, options)
        try:
            with (
                batch.keeping_results(),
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

        `progress` turns the bar on or off, or is called as each item ends, and may be async. Cancelling the
        call cancels what is in flight.
        """
        batch = self._session.batch(prompts, concurrency, options)
        with batch.keeping_results(), reporting(progress, batch.total) as report:
            async with aclosing(batch.run()) as events:
                async for event in events:
                    reported = report(event)
                    if inspect.isawaitable(reported):
                        await reported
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
