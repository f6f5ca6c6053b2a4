"""The Gateway deployment: the one way in, for HTTP and for the Python client."""

import asyncio
import contextlib
import json
import logging
import os
from collections.abc import AsyncGenerator
from typing import Any

from ray import serve

from foredraft.cluster.config import Config
from foredraft.deployments.http import API_KEY_VARIABLE, build_http_app, key_digest
from foredraft.deployments.messages import CHAT, TARGET, Call, Head, error_body
from foredraft.deployments.overview import Overview
from foredraft.telemetry.context import start_trace

logger = logging.getLogger("ray.serve")


@serve.ingress()
class Gateway:
    def __init__(self, config: Config, api_key_digest: bytes | None, target: Any) -> None:
        self._config, self._target = config, target
        self._stream = target.options(stream=True)
        self._overview = Overview()
        local_key = os.environ.get(API_KEY_VARIABLE)
        self._api_key_digest = api_key_digest or (key_digest(local_key) if local_key else None)

    async def __serve_build_asgi_app__(self) -> Any:
        self._announcement = asyncio.create_task(self._announce())
        return build_http_app(self, self._api_key_digest)

    async def relay(self, call: Call) -> AsyncGenerator[Head | bytes]:
        """A target's reply. If the target fails, the reply says so: it never just stops."""
        context = start_trace(call.headers, self._config.tracing.sample_ratio)
        traced = {"x-trace-id": context.trace_id}
        response = self._stream.handle.remote(call, context)
        head: Head | None = None
        streaming = finished = False
        try:
            async for part in response:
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
            if not finished:
                with contextlib.suppress(Exception):  # raises again whatever ended the call
                    response.cancel()

    async def can_serve(self) -> bool:
        return await self._overview.can_serve()

    async def status(self) -> dict[str, Any]:
        config, application = self._config, await self._overview.application()
        reports = {}
        if await self.can_serve():
            answers = await self._target.broadcast("status").results_async(
                timeout_s=2, return_exceptions=True
            )
            reports = {answer["id"]: answer for answer in answers if isinstance(answer, dict)}
        replicas = application.get("deployments", {}).get(TARGET, {}).get("replicas", [])
        return {
            "app": self._overview.app_name,
            "ready": await self.can_serve(),
            "model": config.model,
            "placement": config.placement,
            "method": config.speculation.method,
            "drafter_model": config.speculation.checkpoint,
            "proposal_length": config.speculation.length,
            "targets": [
                {
                    "id": r["replica_id"],
                    "state": r["state"],
                    "node": r.get("node_id"),
                    **reports.get(r["replica_id"], {}),
                }
                for r in replicas
            ],
        }

    async def _announce(self) -> None:
        while not await self.can_serve():  # noqa: ASYNC110  # the controller offers no event
            await asyncio.sleep(0.5)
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
