"""The Gateway deployment: the one way in, for HTTP and for the Python client."""

import asyncio
import contextlib
import os
from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass, replace
from functools import partial

from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.applications import Starlette

from foredraft.cluster.config import Config
from foredraft.cluster.config.live import Settings, with_settings
from foredraft.cluster.placement.pools import DeploymentSpec
from foredraft.deployments.background import SharedCall
from foredraft.deployments.gateway.admission import Admission, count_sequences
from foredraft.deployments.gateway.announcer import Announcer
from foredraft.deployments.gateway.assignment import NotTakenError
from foredraft.deployments.gateway.http import API_KEY_VARIABLE, build_http_app, key_digest
from foredraft.deployments.gateway.losses import Losses
from foredraft.deployments.gateway.overview import Overview
from foredraft.deployments.gateway.pools import PoolHandle
from foredraft.deployments.gateway.relay import deliver
from foredraft.deployments.gateway.request_limits import check_headers, check_request
from foredraft.deployments.gateway.routing import Router
from foredraft.deployments.gateway.status import StatusCollector
from foredraft.deployments.messages import (
    BYTES_PER_MEGABYTE,
    Call,
    Head,
    Part,
    RefusalError,
)
from foredraft.telemetry.context import TraceContext, start_trace


@dataclass(frozen=True, slots=True)
class _Arrival:
    """A call that the gateway has read, and has either admitted or refused."""

    request: Mapping[str, object]  # its JSON fields
    sequences: int = 0  # that it holds in `Admission`; none if it was refused, or only lists the models
    refusal: RefusalError | None = None


@serve.ingress()
class Gateway:
    """The Serve replica that admits requests, routes each to a target, and relays its reply."""

    def __init__(
        self,
        config: Config,
        api_key_digest: bytes | None,
        specs: list[DeploymentSpec],
        handles: dict[str, DeploymentHandle[object]],
    ) -> None:
        """`api_key_digest` is of the builder's key. Without one, this node's own environment may set it."""
        local_key = os.environ.get(API_KEY_VARIABLE)
        if not api_key_digest and local_key:
            api_key_digest = key_digest(local_key)
        self._api_key_digest = api_key_digest
        self._config = config

        self._pools = {spec.name: PoolHandle(handles[spec.name]) for spec in specs if not spec.is_drafter}
        self._overview = Overview(serve.get_replica_context().app_name)
        self._admission = Admission(config.limits)
        self._router = Router(self._pools, self._overview.application, config.limits)
        self._status = StatusCollector(config, specs, handles, self._overview)
        # However many ask for the status, a frozen replica is left with only one question at a time.
        self._collection = SharedCall(partial(self._status.collect, self._router, self._admission))
        self._announcer = Announcer(config.model, specs, self._overview, needs_key=bool(api_key_digest))

    async def __serve_build_asgi_app__(self) -> Starlette:
        """Start the background tasks, and return the HTTP app. Serve calls this once, on its event loop."""
        self._tasks = [
            asyncio.create_task(self._announcer.run()),
            asyncio.create_task(self._router.keep_refreshing()),
        ]
        return build_http_app(self, self._api_key_digest)

    async def reconfigure(self, settings: Settings) -> None:
        """Take new live settings. Serve calls this after the constructor, and whenever they change."""
        self._config = with_settings(self._config, settings)
        self._admission.limits = self._config.limits
        self._router.limits = self._config.limits
        self._status.config = self._config

    @property
    def most_body_bytes(self) -> float:
        return self._config.limits.max_body_megabytes * BYTES_PER_MEGABYTE

    async def relay(self, call: Call) -> AsyncGenerator[Head | bytes]:
        """Yield a target's reply. If that cannot be had whole, the reply says so: it never just stops."""
        context = start_trace(call.headers, self._config.tracing.sample_ratio)
        arrival = self._admit(call)
        send = partial(self._send, arrival, context, Losses())
        try:
            async with contextlib.aclosing(deliver(call, arrival.request, send, context.trace_id)) as parts:
                async for part in parts:
                    yield part
        finally:
            if arrival.sequences:
                self._admission.leave(arrival.sequences)

    async def can_serve(self) -> bool:
        if not self._router.can_serve:
            await self._router.refresh_replicas()  # a target may have started since the last poll
        return self._router.can_serve

    async def status(self) -> dict[str, object]:
        """Return the application's `Status` as a plain dictionary, which clients of any release can read."""
        status = await self._collection.result()
        return status.model_dump()

    def _admit(self, call: Call) -> _Arrival:
        try:
            request = call.fields(self.most_body_bytes)
            if not call.generates:
                return _Arrival(request)
            check_headers(call.headers)
            check_request(request, self._config.limits)
            sequences = count_sequences(request)
            self._admission.enter(sequences, self._router.places, self._router.retry_seconds())
        except RefusalError as refusal:
            return _Arrival(request={}, refusal=refusal)
        return _Arrival(request, sequences)

    async def _send(
        self, arrival: _Arrival, context: TraceContext, losses: Losses, call: Call
    ) -> AsyncGenerator[Part]:
        """Make one attempt: choose a target, and yield its reply.

        A refusal is raised from here, so that `deliver` answers it as it does any other.
        """
        if arrival.refusal is not None:
            raise arrival.refusal
        while True:
            with contextlib.suppress(NotTakenError):  # no target has seen the call, so choose again
                async with self._router.assign(arrival.request, losses) as assignment:
                    if arrival.sequences:
                        refused = call.refused + self._admission.take_refusals()
                        call = replace(call, neighbours=self._admission.requests - 1, refused=refused)
                    reply = self._pools[assignment.target.pool].send(call, context, assignment.replica)
                    async with contextlib.aclosing(assignment.receive(reply)) as parts:
                        async for part in parts:
                            yield part
                return
