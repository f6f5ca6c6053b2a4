"""The Gateway deployment: the one way in, for HTTP and for the Python client."""

import asyncio
import contextlib
import json
import logging
import os
import time
from collections.abc import AsyncGenerator
from dataclasses import replace
from typing import Any

from ray import serve

from foredraft.cluster.config import Config
from foredraft.cluster.placement.pools import DeploymentSpec
from foredraft.deployments.gateway.admission import Admission, count_sequences
from foredraft.deployments.gateway.http import API_KEY_VARIABLE, build_http_app, key_digest
from foredraft.deployments.gateway.overview import Overview
from foredraft.deployments.gateway.relay import deliver
from foredraft.deployments.gateway.routing import Router
from foredraft.deployments.gateway.status import describe, failures, waiting_for
from foredraft.deployments.messages import CHAT, MODELS, Call, Head, Part, Prefilled, RefusalError
from foredraft.telemetry.context import start_trace

_PATIENCE_SECONDS = 15  # a replica that has a node still takes a moment to report it

logger = logging.getLogger("ray.serve")


@serve.ingress()
class Gateway:
    def __init__(
        self,
        config: Config,
        api_key_digest: bytes | None,
        wanted: list[DeploymentSpec],
        pools: dict[str, Any],
    ) -> None:
        self._config, self._wanted, self._pools = config, wanted, pools
        self._streams = {d.name: pools[d.name].options(stream=True) for d in wanted if not d.is_drafter}
        self._overview = Overview()
        self._router = Router({name: pools[name] for name in self._streams}, self._overview)
        self._admission = Admission(config.limits)
        local_key = os.environ.get(API_KEY_VARIABLE)
        self._api_key_digest = api_key_digest or (key_digest(local_key) if local_key else None)

    async def __serve_build_asgi_app__(self) -> Any:
        self._tasks = [asyncio.create_task(work) for work in (self._announce(), self._router.follow())]
        return build_http_app(self, self._api_key_digest, self._config.limits.max_body_megabytes * 1e6)

    async def relay(self, call: Call) -> AsyncGenerator[Head | bytes]:
        """A target's reply. If that cannot be had whole, the reply says so: it never just stops."""
        context, limits = start_trace(call.headers, self._config.tracing.sample_ratio), self._config.limits
        request, refusal, sequences, admission = dict[str, Any](), None, 0, self._admission
        try:
            request = call.fields(limits.max_body_megabytes * 1e6)
            if call.path != MODELS:
                admission.enter(
                    count := count_sequences(request), self._router.places, self._router.retry_seconds()
                )
                sequences = count
        except RefusalError as error:
            refusal = error

        async def send(attempt: Call) -> AsyncGenerator[Part]:
            if refusal:
                raise refusal
            async with self._router.ticket(request, limits.target_wait_s) as ticket:
                if sequences:
                    attempt = replace(
                        attempt, neighbours=admission.requests - 1, refused=admission.take_refusals()
                    )
                response = self._streams[ticket.pool].handle.remote(attempt, context, replica=ticket.replica)
                ticket.withdraw = response.cancel
                try:
                    async for part in response:
                        ticket.withdraw = None
                        if isinstance(part, Prefilled):
                            ticket.prefilled()
                        yield part
                except BaseException:
                    with contextlib.suppress(Exception):  # raises again whatever ended the call
                        response.cancel()
                    raise

        try:
            async with contextlib.aclosing(deliver(call, request, send, context.trace_id)) as parts:
                async for part in parts:
                    yield part
        finally:
            if sequences:
                admission.leave(sequences)

    async def can_serve(self) -> bool:
        return await self._overview.can_serve()

    async def status(self) -> dict[str, Any]:
        picture = await describe(self._config, self._wanted, self._pools, self._overview)
        return picture | {
            "routing": self._router.status(),
            "ongoing_requests": self._admission.requests,
            "rejected_requests": self._admission.refused,
        }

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
        if self._overview.is_exposed() and not self._api_key_digest:
            logger.warning(
                "The API is open to other machines and needs no key. Set %s in the nodes' environment.",
                API_KEY_VARIABLE,
            )
        key = f' -H "Authorization: Bearer ${API_KEY_VARIABLE}"' if self._api_key_digest else ""
        question = {"role": "user", "content": "Why is the sky blue?"}
        body = json.dumps({"messages": [question], "max_tokens": 64, "temperature": 0})
        print(
            f"Foredraft is ready at {url}/v1, serving {self._config.model}. Try:\n"
            f"  curl {url}{CHAT}{key} -H 'Content-Type: application/json' -d '{body}'",
            flush=True,
        )
