"""Send the load generator's requests over HTTP, to any OpenAI-compatible server."""

import json
import time
from collections.abc import Mapping
from typing import Any, Self

import httpx

from foredraft.cli.inputs.prompts import Conversation
from foredraft.cli.load import Sample, ServerError, new_cache_salt
from foredraft.deployments.events import DONE_DATA, EventReader
from foredraft.results import Acceptance

_QUOTED_CHARACTERS = 200  # of a refusal that is not in OpenAI's shape


class HttpSender:
    """A sender of streamed chat requests to one server. Use it in `async with`."""

    def __init__(
        self, url: str, fields: Mapping[str, object], api_key: str | None = None, timeout: float = 600
    ) -> None:
        """`fields` go into every request. `timeout` is the seconds of silence after which one fails."""
        self.url = _api_root(url)
        self._fields = dict(fields)
        self._server_kind = ""  # such as vllm or llamacpp
        headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
        unlimited = httpx.Limits(max_connections=None)
        self._http = httpx.AsyncClient(headers=headers, timeout=timeout, limits=unlimited)

    @property
    def model(self) -> object:
        """The model that the requests name. By default it is the first that the server lists."""
        return self._fields["model"]

    async def __aenter__(self) -> Self:
        try:
            await self._identify_server()
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            cause = str(error) or type(error).__name__  # a timeout has no message
            raise ServerError(f"cannot reach {self.url}: {cause}") from None
        except (ValueError, KeyError, TypeError):
            raise ServerError(f"{self.url}/models did not answer with a list of models") from None
        return self

    async def __aexit__(self, *details: object) -> None:
        await self._http.aclose()

    async def warm_up(self, max_tokens: int) -> None:
        """Send one short request, since a server's first is often slow."""
        await self.send([{"role": "user", "content": "Count to ten."}], max_tokens=max_tokens)

    async def send(self, prompt: Conversation, **overrides: object) -> Sample:
        """Stream the reply to one prompt, and time it. `overrides` replace `fields` in this request."""
        body = {
            **self._without_prefix_cache(),
            **self._fields,
            **overrides,
            "messages": prompt,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        try:
            return await self._stream(body)
        except httpx.HTTPError as error:
            raise ServerError(f"{type(error).__name__}: {error}") from None
        except (ValueError, KeyError, TypeError, AttributeError):
            raise ServerError("the reply is not an OpenAI event stream") from None

    async def _identify_server(self) -> None:
        """Learn the kind of server and the name of its model from `/v1/models`."""
        response = await self._http.get(f"{self.url}/models")
        if response.status_code == httpx.codes.NOT_FOUND and "model" in self._fields:
            return  # a server need not have that route, if we are told the model
        if not response.is_success:
            raise _refusal(response)
        first_model, *_ = response.json()["data"]
        self._server_kind = first_model.get("owned_by", "")
        self._fields.setdefault("model", first_model["id"])

    def _without_prefix_cache(self) -> dict[str, object]:
        """Return the fields with which this kind of server computes a whole prompt anew."""
        if self._server_kind == "vllm":
            return {"cache_salt": new_cache_salt()}
        if self._server_kind == "llamacpp":
            return {"cache_prompt": False}
        return {}

    async def _stream(self, body: dict[str, object]) -> Sample:
        reply = _StreamedReply()
        async with self._http.stream("POST", f"{self.url}/chat/completions", json=body) as response:
            if not response.is_success:
                await response.aread()
                raise _refusal(response)
            async for piece in response.aiter_bytes():
                reply.feed(piece)
        reply.feed(b"\n\n")  # some servers leave out the empty line after their last event
        return reply.sample()


class _StreamedReply:
    """One chat reply, put together from the bytes of its event stream. Its clock starts when it is made."""

    def __init__(self) -> None:
        self._reader = EventReader()
        self._text = ""
        self._arrivals: list[float] = []  # of each event that brought output
        self._usage_event: dict[str, Any] | None = None
        self._sent = time.perf_counter()

    def feed(self, piece: bytes) -> None:
        for data in self._reader.feed(piece):
            if data.strip() != DONE_DATA:
                self._take_event(json.loads(data))

    def sample(self) -> Sample:
        if self._usage_event is None or not self._arrivals:
            raise ServerError(
                "the stream ended without a token count; the server must honour stream_options.include_usage"
            )
        return Sample(
            text=self._text,
            tokens=self._usage_event["usage"]["completion_tokens"],
            first_token_seconds=self._arrivals[0],
            last_token_seconds=self._arrivals[-1],
            acceptance=Acceptance.from_reply(self._usage_event),
        )

    def _take_event(self, event: dict[str, Any]) -> None:
        if event.get("error"):
            raise ServerError(f"the stream ended in an error: {event['error']}")
        if event.get("usage"):
            self._usage_event = event
        for choice in event.get("choices") or ():
            delta = choice.get("delta") or {}
            self._text += delta.get("content") or ""
            # Reasoning and tool calls are output too, but the opening event that names the role is not.
            has_output = any(value for key, value in delta.items() if key != "role")
            if has_output or choice.get("finish_reason"):
                self._arrivals.append(time.perf_counter() - self._sent)


def _api_root(url: str) -> str:
    """Return the URL that ends in `/v1`, given a host and port, a server's root, or its chat route."""
    if "://" not in url:
        url = f"http://{url}"
    url = url.rstrip("/").removesuffix("/chat/completions")
    return url if url.endswith("/v1") else f"{url}/v1"


def _refusal(response: httpx.Response) -> ServerError:
    try:
        message = response.json()["error"]["message"]
    except (ValueError, KeyError, TypeError):
        message = response.text[:_QUOTED_CHARACTERS]
    return ServerError(f"{response.url} answered {response.status_code}: {message}")
