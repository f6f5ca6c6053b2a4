"""The Gateway deployment: the one way in, for HTTP and for the Python client."""

import asyncio
import contextlib
import json
import logging
import os
import time
from collections.abc import AsyncGenerator
from typing import Any

from ray import serve

from foredraft.cluster.config import Config
from foredraft.cluster.pools import Demand
from foredraft.deployments.http import API_KEY_VARIABLE, build_http_app, key_digest
from foredraft.deployments.messages import CHAT, Call, Head, Prefilled, error_body
from foredraft.deployments.overview import Overview
from foredraft.deployments.router import Router
from foredraft.deployments.status import describe, failures, waiting_for
from foredraft.telemetry.context import start_trace

_PATIENCE_SECONDS = 15  # a replica that has a node still takes a moment to report it

logger = logging.getLogger("ray.serve")


@serve.ingress()
class Gateway:
    def __init__(
        self, config: Config, api_key_digest: bytes | None, wanted: list[Demand], pools: dict[str, Any]
    ) -> None:
        self._config, self._wanted, self._pools = config, wanted, pools
        self._streams = {d.name: pools[d.name].options(stream=True) for d in wanted if not d.is_drafter}
        self._overview = Overview()
        self._router = Router({name: pools[name] for name in self._streams}, self._overview)
        local_key = os.environ.get(API_KEY_VARIABLE)
        self._api_key_digest = api_key_digest or (key_digest(local_key) if local_key else None)

    async def __serve_build_asgi_app__(self) -> Any:
        self._tasks = [asyncio.create_task(work) for work in (self._announce(), self._router.follow())]
        return build_http_app(self, self._api_key_digest)

    async def relay(self, call: Call) -> AsyncGenerator[Head | bytes]:
        """A target's reply. If the target fails, the reply says so: it never just stops."""
        context = start_trace(call.headers, self._config.tracing.sample_ratio)
        traced = {"x-trace-id": context.trace_id}
        tickets = contextlib.ExitStack()
        ticket = tickets.enter_context(self._router.ticket(call.fields()))
        response = self._streams[ticket.pool].handle.remote(call, context, replica=ticket.replica)
        head: Head | None = None
        streaming = finished = False
        try:
            async for part in response:
                if isinstance(part, Prefilled):
                    ticket.prefilled()
                    continue
                if isinstance(part, Head):
                    head = Head(part.status, part.headers | traced)
                    continue
                if (
                    head and not streaming
                ):  # held until here, so that an earlier failure gets a status of its own
                    streaming = True
                    yield head
                yield part
            finished = True
            if head and not streaming:
                yield head
        except Exception as error:
            logger.warning("Trace %s lost its target: %s", context.trace_id, type(error).__name__)
            body = json.dumps(error_body(503, "The target failed before it finished the reply.")).encode()
            if not streaming:
                yield Head(503, {"content-type": "application/json"} | traced)
                yield body
            elif head and head.is_event_stream:
                yield b"data: " + body + b"\n\n"
        finally:
            tickets.close()
            if not finished:
                with contextlib.suppress(Exception):  # raises again whatever ended the call
                    response.cancel()

    async def can_serve(self) -> bool:
        return await self._overview.can_serve()

    async def status(self) -> dict[str, Any]:
        picture = await describe(self._config, self._wanted, self._pools, self._overview)
        return picture | {"routing": self._router.status()}

    async def _announce(self) -> None:
        """Say once when the application is ready, and say what stops it whenever that changes."""
        announced, said, since = False, set[str](), dict[str, float]()
        while True:
            if not announced and await self.can_serve():
                announced = True
                await self._say_ready()
            application, now = await self._overview.application(), time.monotonic()
            since = {line: since.get(line, now) for line in waiting_for(application, self._wanted)}
            stuck = {line for line, start in since.items() if now - start > _PATIENCE_SECONDS}
            news = {f"{line}; `foredraft plan` shows what fits." for line in stuck} | {*failures(application)}
            for line in sorted(news - said):
                logger.warning(line)
            said = news
            await asyncio.sleep(5 if announced else 0.5)

    async def _say_ready(self) -> None:
        url = await self._overview.url()
        key = f' -H "Authorization: Bearer ${API_KEY_VARIABLE}"' if self._api_key_digest else ""
        body = json.dumps(
            {"messages": [{"role": "user", "content": "Why is the sky blue?"}], "max_tokens": 64}
        )
        print(
            f"Foredraft is ready at {url}/v1, serving {self._config.model}. Try:\n"
            f"  curl {url}{CHAT}{key} -H 'Content-Type: application/json' -d '{body}'",
            flush=True,
        )
