"""What a client does, written once for asyncio. `client.py` gives it its blocking and its async face."""

from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from contextlib import aclosing
from typing import Any

import httpx2

from foredraft.batch import BatchRun
from foredraft.deployments.messages import Call, Head
from foredraft.deployments.routes import CHAT, COMPLETIONS, MODELS
from foredraft.errors import ForedraftError, RequestError, TimedOutError
from foredraft.replies import Messages, Prompt, Reply, make_call
from foredraft.results import Chunk, Generation
from foredraft.timeouts import read_timeout
from foredraft.transports import Transport

Options = Mapping[str, object]
Tags = Mapping[str, str | int | float]

_CHECK_SECONDS = 30  # the longest that a batch waits for one token from a cluster that seems dead


class ClientSession:
    """The requests of one client, with its default model, time-out and tags."""

    def __init__(
        self, transport: Transport, model: str | None, timeout: httpx2.Timeout, tags: Tags | None = None
    ) -> None:
        self._tags = tags
        self._transport = transport
        self._model = model
        self._default_timeout = timeout

    async def generate(self, prompt: Prompt, options: Options) -> Generation:
        return await self._complete(COMPLETIONS, {"prompt": prompt}, options)

    async def chat(self, messages: Messages, options: Options) -> Generation:
        return await self._complete(CHAT, {"messages": messages}, options)

    async def stream(self, prompt: Prompt | Messages, options: Options) -> AsyncGenerator[Chunk]:
        path, content = _route(prompt)
        call = make_call(path, content, self._request_options(options), stream=True)
        reply = Reply()
        async with aclosing(self._parts(call, options, reply)) as parts:
            async for part in parts:
                for chunk in reply.feed(part):
                    yield chunk
        reply.end_stream()

    async def models(self, options: Options) -> list[str]:
        reply = await self._whole_reply(Call(MODELS), options)
        return reply.model_ids()

    async def status(self, options: Options) -> dict[str, Any]:
        return await self._transport.status(self._timeout(options))

    def batch(self, prompts: Iterable[Prompt | Messages], concurrency: int, options: Options) -> BatchRun:
        """Return a batch that is ready to run. A mistake that would fail every item is raised here."""
        if isinstance(prompts, str | bytes | Mapping):
            raise RequestError(f"prompts: got one {type(prompts).__name__}; pass a list of prompts")
        items = list(prompts)
        timeout = self._timeout(options)
        make_call(COMPLETIONS, {"prompt": ""}, self._request_options(options))

        async def send(index: int) -> Generation:
            path, content = _route(items[index])
            return await self._complete(path, content, options)

        async def check() -> None:
            seconds = min(timeout.read or _CHECK_SECONDS, _CHECK_SECONDS)
            try:
                await self.generate("Hi", {**_addressing(options), "max_tokens": 1, "timeout": seconds})
            except TimedOutError:  # the queue may only be long, and this call does not wait in it
                ready = await self.models({"timeout": seconds})
                model = _addressing(options).get("model", self._model)
                if model and model not in ready:
                    raise

        return BatchRun(len(items), concurrency, send, check)

    async def _complete(self, path: str, content: Mapping[str, object], options: Options) -> Generation:
        call = make_call(path, content, self._request_options(options))
        reply = await self._whole_reply(call, options)
        return reply.generation()

    async def _whole_reply(self, call: Call, options: Options) -> Reply:
        reply = Reply()
        async for part in self._parts(call, options, reply):
            reply.feed(part)
        return reply

    async def _parts(self, call: Call, options: Options, reply: Reply) -> AsyncGenerator[Head | bytes]:
        """Yield the parts of a reply. An error on the way gets the trace id that `reply` has read by then."""
        try:
            async with aclosing(self._transport.relay(call, self._timeout(options))) as parts:
                async for part in parts:
                    yield part
        except ForedraftError as error:
            error.trace_id = reply.trace_id or None
            raise

    def _timeout(self, options: Options) -> httpx2.Timeout:
        return read_timeout(options.get("timeout", self._default_timeout))

    def _request_options(self, options: Options) -> Options:
        fields = {name: value for name, value in options.items() if name != "timeout"}
        if self._model is not None:
            fields.setdefault("model", self._model)
        tags = fields.get("tags") or {}
        if self._tags and isinstance(tags, Mapping):  # `make_call` refuses anything else
            fields["tags"] = {**self._tags, **tags}
        return fields


def _route(prompt: Prompt | Messages) -> tuple[str, dict[str, object]]:
    """Return the path and the content of a request: a chat if it is given messages, and else a completion."""
    is_chat = isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(prompt[0], Mapping)
    if is_chat:
        return CHAT, {"messages": prompt}
    return COMPLETIONS, {"prompt": prompt}


def _addressing(options: Options) -> Options:
    """Return the options that decide who gets a request."""
    chosen = {name: options[name] for name in ("model", "extra_headers") if name in options}
    extra_body = options.get("extra_body")
    if isinstance(extra_body, Mapping) and "model" in extra_body:
        chosen["model"] = extra_body["model"]
    return chosen
