"""Call a running application over Ray, without HTTP."""

import contextlib
import logging
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from foredraft.cluster.placement.pools import TARGET
from foredraft.deployments.messages import CHAT, COMPLETIONS, GATEWAY, Call
from foredraft.errors import UnavailableError
from foredraft.replies import Messages, Prompt, Reply, make_call
from foredraft.results import Chunk, Generation


def _find_app(wanted: str | None) -> str:
    ours = sorted(
        name
        for name, app in serve.status().applications.items()
        if GATEWAY in app.deployments and any(deployment.startswith(TARGET) for deployment in app.deployments)
    )
    if wanted in ours or (wanted is None and len(ours) == 1):
        return wanted or ours[0]
    if not ours:
        raise UnavailableError("this Ray cluster runs no Foredraft application; start one with `serve run`")
    problem = "several applications are running" if wanted is None else f"there is no application {wanted!r}"
    raise UnavailableError(f"{problem}; pass one of app={', '.join(map(repr, ours))}")


def _stream_call(prompt: Prompt | Messages, options: dict[str, Any]) -> Call:
    if isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping):
        return make_call(CHAT, {"messages": prompt}, options, stream=True)
    return make_call(COMPLETIONS, {"prompt": prompt}, options, stream=True)


@contextlib.contextmanager
def _translating_errors() -> Iterator[None]:
    try:
        yield
    except (RayError, RayServeException) as error:
        raise UnavailableError(f"the gateway did not answer: {error}", 503) from error


class _Connection:
    def __init__(self, address: str = "auto", app: str | None = None) -> None:
        """Join the Ray cluster, unless this process already has. `app` is needed if several run."""
        if not ray.is_initialized():
            try:
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
            except ConnectionError as error:
                raise UnavailableError(
                    f"no Ray cluster at {address!r}; start one with `serve run`"
                ) from error
        self.app = _find_app(app)
        self._gateway = serve.get_app_handle(self.app)
        self._relay = self._gateway.options(stream=True, method_name="relay")

    @contextlib.contextmanager
    def _send(self, call: Call) -> Iterator[Any]:
        """The parts of the reply. Leaving early cancels the request."""
        with _translating_errors():
            parts = self._relay.remote(call)
            try:
                yield parts
            except BaseException:
                parts.cancel()
                raise


class Client(_Connection):
    """`options` are fields of the OpenAI request, vLLM's extra ones included, such as `max_tokens`."""

    def generate(self, prompt: Prompt, **options: Any) -> Generation:
        """Continue a text, or a list of token ids."""
        return self._complete(make_call(COMPLETIONS, {"prompt": prompt}, options))

    def chat(self, messages: Messages, **options: Any) -> Generation:
        return self._complete(make_call(CHAT, {"messages": messages}, options))

    def stream(self, prompt: Prompt | Messages, **options: Any) -> Iterator[Chunk]:
        """Stream a continuation, or a chat reply if given messages. Closing the iterator cancels it."""
        reply = Reply()
        with self._send(_stream_call(prompt, options)) as parts:
            for part in parts:
                yield from reply.feed(part)
        reply.end_stream()

    def status(self) -> dict[str, Any]:
        """What `/foredraft/status` answers."""
        with _translating_errors():
            return dict(self._gateway.status.remote().result())

    def _complete(self, call: Call) -> Generation:
        reply = Reply()
        with self._send(call) as parts:
            for part in parts:
                reply.feed(part)
        return reply.generation()


class AsyncClient(_Connection):
    """`Client`, for asyncio."""

    async def generate(self, prompt: Prompt, **options: Any) -> Generation:
        return await self._complete(make_call(COMPLETIONS, {"prompt": prompt}, options))

    async def chat(self, messages: Messages, **options: Any) -> Generation:
        return await self._complete(make_call(CHAT, {"messages": messages}, options))

    async def stream(self, prompt: Prompt | Messages, **options: Any) -> AsyncIterator[Chunk]:
        reply = Reply()
        with self._send(_stream_call(prompt, options)) as parts:
            async for part in parts:
                for chunk in reply.feed(part):
                    yield chunk
        reply.end_stream()

    async def status(self) -> dict[str, Any]:
        with _translating_errors():
            return dict(await self._gateway.status.remote())

    async def _complete(self, call: Call) -> Generation:
        reply = Reply()
        with self._send(call) as parts:
            async for part in parts:
                reply.feed(part)
        return reply.generation()
