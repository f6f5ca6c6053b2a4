"""Drive an OpenAI-compatible server with streamed chat requests, and measure the replies."""

import asyncio
import json
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import httpx
import numpy as np

from foredraft.cli.inputs.prompts import Conversation
from foredraft.results import Acceptance


class ServerError(RuntimeError):
    pass


@dataclass(frozen=True)
class Sample:
    """One reply. Times are seconds since the request was sent."""

    text: str
    tokens: int
    first_token: float
    last_token: float
    acceptance: Acceptance


@dataclass(frozen=True)
class Measurement:
    concurrency: int
    seconds: float
    samples: list[Sample]
    errors: list[str] = field(default_factory=list)

    def summary(self) -> dict[str, Any]:
        """TPOT is a reply's time after its first token, over its tokens after the first."""
        samples = self.samples
        tokens = sum(sample.tokens for sample in samples)
        counts = [sample.acceptance for sample in samples]
        rounds, proposed, accepted = (
            sum(getattr(c, name) for c in counts) for name in ("rounds", "proposed", "accepted")
        )
        total = Acceptance(rounds, proposed, accepted)
        tpot = [(s.last_token - s.first_token) / (s.tokens - 1) for s in samples if s.tokens > 1]
        return {
            "concurrency": self.concurrency,
            "requests": len(samples),
            "failed": len(self.errors),
            "seconds": self.seconds,
            "output_tokens": tokens,
            "output_tokens_per_second": tokens / self.seconds,
            "ttft_ms": _milliseconds([sample.first_token for sample in samples]),
            "tpot_ms": _milliseconds(tpot),
            "mean_accepted_length": total.mean_accepted_length if total.rounds else None,
            "acceptance_rate": total.rate if total.proposed else None,
            "errors": sorted(set(self.errors)),
        }


def _milliseconds(seconds: list[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    p50, p95 = np.percentile(seconds, [50, 95]).tolist()
    return {"mean": 1e3 * sum(seconds) / len(seconds), "p50": 1e3 * p50, "p95": 1e3 * p95}


def _refusal(response: httpx.Response) -> ServerError:
    try:
        message = response.json()["error"]["message"]
    except (ValueError, KeyError, TypeError):
        message = response.text[:200]
    return ServerError(f"{response.url} answered {response.status_code}: {message}")


class Server:
    """`url` may end in `/v1` or not. `body` holds the fields that every request shares."""

    def __init__(
        self, url: str, body: dict[str, Any], api_key: str | None = None, timeout: float = 600
    ) -> None:
        url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/chat/completions")
        self.url = url if url.endswith("/v1") else f"{url}/v1"
        self.body = dict(body)
        self._owner = ""
        headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
        self._http = httpx.AsyncClient(
            headers=headers, timeout=timeout, limits=httpx.Limits(max_connections=None)
        )

    async def __aenter__(self) -> Self:
        """Find the model's name, unless `body` has it."""
        try:
            response = await self._http.get(f"{self.url}/models")
            if response.is_success:
                (first, *_) = response.json()["data"]
                self._owner = first.get("owned_by", "")
                self.body.setdefault("model", first["id"])
            elif response.status_code != 404 or "model" not in self.body:
                raise _refusal(response)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise ServerError(f"cannot reach {self.url}: {error or type(error).__name__}") from None
        except (ValueError, KeyError, TypeError):
            raise ServerError(f"{self.url}/models did not answer with a list of models") from None
        return self

    async def __aexit__(self, *details: object) -> None:
        await self._http.aclose()

    async def ask(self, messages: Conversation, **overrides: Any) -> Sample:
        # A repeated prompt would skip its prefill, so turn that off on the servers that let us.
        fresh: dict[str, Any] = {
            "vllm": {"cache_salt": secrets.token_hex(8)},
            "llamacpp": {"cache_prompt": False},
        }
        stream = {"messages": messages, "stream": True, "stream_options": {"include_usage": True}}
        body = fresh.get(self._owner, {}) | self.body | overrides | stream
        try:
            return await self._read(body)
        except httpx.HTTPError as error:
            raise ServerError(f"{type(error).__name__}: {error}") from None
        except (ValueError, KeyError, TypeError, AttributeError):
            raise ServerError("the reply is not an OpenAI event stream") from None

    async def _read(self, body: dict[str, Any]) -> Sample:
        sent, arrivals, text = time.perf_counter(), [], ""
        last: dict[str, Any] = {}
        async with self._http.stream("POST", f"{self.url}/chat/completions", json=body) as response:
            if not response.is_success:
                await response.aread()
                raise _refusal(response)
            unread = b""
            async for (
                piece
            ) in response.aiter_bytes():  # aiter_lines would also split at U+2028 inside a string
                *lines, unread = (unread + piece).split(b"\n")
                for line in lines:
                    if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                        continue
                    event = json.loads(line[5:])
                    if event.get("error"):
                        raise ServerError(f"the stream ended in an error: {event['error']}")
                    last = event if event.get("usage") else last
                    for choice in event.get("choices") or ():
                        delta = {
                            key: value for key, value in (choice.get("delta") or {}).items() if key != "role"
                        }
                        text += delta.get("content") or ""
                        if any(delta.values()) or choice.get("finish_reason"):
                            arrivals.append(time.perf_counter() - sent)
        if not (last and arrivals):
            raise ServerError(
                "the stream ended without a token count; the server must honour stream_options.include_usage"
            )
        return Sample(
            text, last["usage"]["completion_tokens"], arrivals[0], arrivals[-1], Acceptance.from_reply(last)
        )

    async def measure(
        self, prompts: Sequence[Conversation], concurrency: int, on_reply: Callable[[], None] = lambda: None
    ) -> Measurement:
        """Send each prompt once, keeping `concurrency` in flight. Samples keep the prompts' order."""
        waiting = iter(enumerate(prompts))
        samples: dict[int, Sample] = {}
        errors: list[str] = []

        async def send() -> None:
            for index, prompt in waiting:
                try:
                    samples[index] = await self.ask(prompt)
                except ServerError as error:
                    errors.append(str(error))
                on_reply()

        started = time.perf_counter()
        await asyncio.gather(*(send() for _ in range(concurrency)))
        return Measurement(
            concurrency, time.perf_counter() - started, [samples[i] for i in sorted(samples)], errors
        )
