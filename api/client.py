"""Call a running application over Ray, without HTTP.

A client sends the gateway the same OpenAI request that it would get over HTTP, through a Serve handle.
"""

import contextlib
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from typing import Any, cast

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentResponse, DeploymentResponseGenerator

from foredraft.cluster.placement.pools import TARGET
from foredraft.deployments.connecting import CannotJoinError, join_cluster
from foredraft.deployments.messages import GATEWAY, Call, Head
from foredraft.deployments.routes import CHAT, COMPLETIONS
from foredraft.errors import UnavailableError
from foredraft.replies import Messages, Prompt, Reply, make_call
from foredraft.results import Chunk, Generation


def _running_apps() -> list[str]:
    """Return the names of the cluster's Foredraft applications: those with a gateway and a target."""
    names = []
    for name, app in serve.status().applications.items():
        has_target = any(deployment.startswith(TARGET) for deployment in app.deployments)
        if has_target and GATEWAY in app.deployments:
            names.append(name)
    return sorted(names)


def _find_app(wanted: str | None) -> str:
    """Return the name of the wanted application, or of the only one if none is named."""
    running = _running_apps()
    if not running:
        raise UnavailableError("this Ray cluster runs no Foredraft application; start one with `serve run`")
    if wanted is None and len(running) == 1:
        return running[0]
    if wanted is not None and wanted in running:
        return wanted
    problem = "several applications are running" if wanted is None else f"there is no application {wanted!r}"
    choices = ", ".join(repr(name) for name in running)
    raise UnavailableError(f"{problem}; pass one of app={choices}")


def _stream_call(prompt: Prompt | Messages, options: Mapping[str, object]) -> Call:
    """Return the request for a stream: a chat if it is given messages, and else a completion."""
    is_chat = isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(prompt[0], Mapping)
    if is_chat:
        return make_call(CHAT, {"messages": prompt}, options, stream=True)
    return make_call(COMPLETIONS, {"prompt": prompt}, options, stream=True)


@contextlib.contextmanager
def _translating_errors() -> Iterator[None]:
    """Raise Ray's and Serve's errors as `UnavailableError`."""
    try:
        yield
    except (RayError, RayServeException) as error:
        raise UnavailableError(f"the gateway did not answer: {error}", 503) from error


class _Connection:
    """What the two clients share: the handles of one application's gateway."""

    def __init__(self, address: str = "auto", app: str | None = None) -> None:
        """Join the Ray cluster, unless this process already has. `app` is needed if several run."""
        try:
            join_cluster(address)
        except CannotJoinError as error:
            raise UnavailableError(str(error)) from error
        except ConnectionError as error:
            raise UnavailableError(f"no Ray cluster at {address!r}; start one with `serve run`") from error
        self.app = _find_app(app)
        gateway = serve.get_app_handle(self.app)
        self._relay = gateway.options(stream=True, method_name="relay")
        self._status = gateway.options(method_name="status")

    @contextlib.contextmanager
    def _send(self, call: Call) -> Iterator[DeploymentResponseGenerator[Head | bytes]]:
        """Send a call, and give the parts of its reply. Leaving early cancels the request."""
        with _translating_errors():
            parts = cast("DeploymentResponseGenerator[Head | bytes]", self._relay.remote(call))
            try:
                yield parts
            except BaseException:
                parts.cancel()
                raise

    def _ask_status(self) -> DeploymentResponse[Mapping[str, object]]:
        return cast("DeploymentResponse[Mapping[str, object]]", self._status.remote())


class Client(_Connection):
    """A blocking client of one application.

    The `options` of its methods are fields of the OpenAI request, such as `max_tokens`, or vLLM's extra ones.
    """

    def generate(self, prompt: Prompt, **options: object) -> Generation:
        """Continue a text, or a list of token ids."""
        return self._complete(make_call(COMPLETIONS, {"prompt": prompt}, options))

    def chat(self, messages: Messages, **options: object) -> Generation:
        """Answer a conversation."""
        return self._complete(make_call(CHAT, {"messages": messages}, options))

    def stream(self, prompt: Prompt | Messages, **options: object) -> Iterator[Chunk]:
        """Stream a continuation, or a chat reply if given messages. Closing the iterator cancels it."""
        reply = Reply()
        with self._send(_stream_call(prompt, options)) as parts:
            for part in parts:
                yield from reply.feed(part)
        reply.end_stream()

    def status(self) -> dict[str, Any]:
        """Return the JSON that `/foredraft/status` answers. `cluster.status.Status` describes it."""
        with _translating_errors():
            return dict(self._ask_status().result())

    def _complete(self, call: Call) -> Generation:
        reply = Reply()
        with self._send(call) as parts:
            for part in parts:
                reply.feed(part)
        return reply.generation()


class AsyncClient(_Connection):
    """A client for asyncio, with the same methods as `Client`."""

    async def generate(self, prompt: Prompt, **options: object) -> Generation:
        """Continue a text, or a list of token ids."""
        return await self._complete(make_call(COMPLETIONS, {"prompt": prompt}, options))

    async def chat(self, messages: Messages, **options: object) -> Generation:
        """Answer a conversation."""
        return await self._complete(make_call(CHAT, {"messages": messages}, options))

    async def stream(self, prompt: Prompt | Messages, **options: object) -> AsyncIterator[Chunk]:
        """Stream a continuation, or a chat reply if given messages. Closing the iterator cancels it."""
        reply = Reply()
        with self._send(_stream_call(prompt, options)) as parts:
            async for part in parts:
                for chunk in reply.feed(part):
                    yield chunk
        reply.end_stream()

    async def status(self) -> dict[str, Any]:
        """Return the JSON that `/foredraft/status` answers. `cluster.status.Status` describes it."""
        with _translating_errors():
            return dict(await self._ask_status())

    async def _complete(self, call: Call) -> Generation:
        reply = Reply()
        with self._send(call) as parts:
            async for part in parts:
                reply.feed(part)
        return reply.generation()
