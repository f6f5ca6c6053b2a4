"""One application as a gateway serves it: its queue, its router, and the calls to its targets."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial

from ray.serve.handle import DeploymentHandle

from foredraft.cluster.config import Config
from foredraft.cluster.config.model_names import base_names, served_names
from foredraft.cluster.status import GatewayStatus, Status
from foredraft.deployments.background import SharedCall
from foredraft.deployments.exposition import Exposition
from foredraft.deployments.gateway.admission import Admission, count_sequences
from foredraft.deployments.gateway.assignment import Assignment, NotTakenError
from foredraft.deployments.gateway.lines import Lines
from foredraft.deployments.gateway.losses import Losses
from foredraft.deployments.gateway.metrics import describe_application
from foredraft.deployments.gateway.overview import Overview
from foredraft.deployments.gateway.pacing import Entry, Pacer
from foredraft.deployments.gateway.pools import PoolHandle
from foredraft.deployments.gateway.relay import deliver, refuse
from foredraft.deployments.gateway.request_limits import check_headers, check_request, check_stateless
from foredraft.deployments.gateway.routing import Router
from foredraft.deployments.gateway.sharing.member import Member, Settle
from foredraft.deployments.gateway.sharing.messages import Description
from foredraft.deployments.gateway.status import StatusCollector
from foredraft.deployments.gateway.tracing import begin_trace, note_line, note_part, note_refusal, tracer_for
from foredraft.deployments.messages import BYTES_PER_MEGABYTE, Call, Head, Part, RefusalError, too_large
from foredraft.deployments.routes import dialect_of
from foredraft.telemetry.tracing.gateway_trace import GatewayTrace

_FIRST_POLL_SECONDS = 3
_CLOSING_POLL_SECONDS = 0.5

Handles = Mapping[str, DeploymentHandle[object]]  # by the deployment's name


@dataclass(frozen=True)
class SharedParts:
    """What all the models of one gateway have in common."""

    identity: GatewayStatus
    lines: Lines
    pacer: Pacer


@dataclass(frozen=True, slots=True)
class _Arrival:
    """A call that the gateway has admitted."""

    request: Mapping[str, object]  # its JSON fields
    entry: Entry
    trace: GatewayTrace


class ServedModel:
    """The part of a gateway that admits one application's requests, routes them, and relays their replies."""

    def __init__(
        self,
        description: Description,
        handles: Handles,
        overview: Overview,
        settle: Settle,
        shared: SharedParts,
    ) -> None:
        self.app = overview.app_name
        self.overview = overview
        self._shared = shared
        self._pools: dict[str, PoolHandle] = {}
        self._pools_on_cpu: set[str] = set()
        limits = description.config.limits
        self._admission = Admission(limits)
        self._router = Router(self._pools, overview.application, limits)
        self.tracer = tracer_for(self.app, description, shared.identity)
        self._member = Member(
            self.app,
            shared.identity,
            settle,
            self._admission,
            self._router,
            shared.pacer,
            dropped_spans=lambda: self.tracer.dropped_spans,
        )
        self._status = StatusCollector(overview, self._router, self._member)
        # However many ask, a frozen replica is left with only one question of each kind at a time.
        self._status_collection = SharedCall(self._status.collect)
        self._metrics_collection = SharedCall(self._collect_metrics)
        self._tasks: list[asyncio.Task[None]] = []
        self.update(description, handles)

    def update(self, description: Description, handles: Handles) -> None:
        """Follow a changed config. A pool that it no longer has is kept, since it may hold requests."""
        self.description = description
        self._names = served_names(description.config)
        self._admission.limits = description.config.limits
        self._router.limits = description.config.limits
        self._router.base_names = base_names(description.config)
        self._status.update(description, handles)
        self.tracer.reconfigure(description.tracing, description.config.slo)
        for spec in description.specs:
            if spec.is_target and spec.name not in self._pools:
                self._pools[spec.name] = PoolHandle(handles[spec.name])
        self._pools_on_cpu = {spec.name for spec in description.specs if spec.on_cpu}

    async def start(self) -> None:
        """Learn the targets and the other gateways' counts, so that the first request is treated like any."""
        with contextlib.suppress(Exception):  # the tasks below try again, and log the cause
            await asyncio.wait_for(self._router.refresh(), _FIRST_POLL_SECONDS)
        self._tasks = [
            asyncio.create_task(self._router.keep_refreshing()),
            asyncio.create_task(self._member.keep_reporting()),
        ]

    async def close(self) -> None:
        """Stop, once the requests that it has have ended."""
        await asyncio.sleep(_CLOSING_POLL_SECONDS)
        while self._admission.requests:
            if self.overview.is_gone:
                self._router.give_up(f"The application {self.app} has been deleted.")
            await asyncio.sleep(_CLOSING_POLL_SECONDS)
        for task in self._tasks:
            task.cancel()
        self._shared.pacer.note_elsewhere(self.app, {})
        await asyncio.to_thread(self.tracer.close)

    @property
    def config(self) -> Config:
        return self.description.config

    @property
    def names(self) -> list[str]:
        """The values that a request's `model` may have. During a rollout, the old targets' count too."""
        return list(dict.fromkeys([*self._names, *self._router.model_names]))

    @property
    def names_in_service(self) -> Collection[str]:
        """The names that its running targets have reported."""
        return self._router.model_names

    @property
    def max_model_len(self) -> int | None:
        """The context of its targets, once one has answered."""
        return self._router.max_model_len

    @property
    def most_body_bytes(self) -> float:
        return self.config.limits.max_body_megabytes * BYTES_PER_MEGABYTE

    @property
    def is_ready(self) -> bool:
        return self._router.can_serve

    async def refresh_replicas(self) -> None:
        await self._router.refresh_replicas()

    async def status(self) -> Status:
        return await self._status_collection.result()

    async def metrics(self) -> list[Exposition]:
        return await self._metrics_collection.result()

    async def relay(
        self, call: Call, request: Mapping[str, object], entry: Entry
    ) -> AsyncGenerator[Head | bytes]:
        """Yield a target's reply. If that cannot be had whole, the reply says so: it never just stops."""
        trace = begin_trace(self.tracer, call, request, self.config)
        try:
            async with contextlib.aclosing(self._relay(call, _Arrival(request, entry, trace))) as parts:
                async for part in parts:
                    yield part
        except BaseException as error:
            trace.note_error(error)
            raise
        finally:
            self.tracer.end(trace)

    def refuse(self, call: Call, request: Mapping[str, object], refusal: RefusalError) -> list[Head | bytes]:
        """Trace a refusal that came before the request's model was chosen, and return its whole reply."""
        trace = begin_trace(self.tracer, call, request, config=None)
        note_refusal(trace, refusal)
        self.tracer.end(trace)
        return refuse(dialect_of(call.path), refusal, trace.context.trace_id)

    async def _relay(self, call: Call, arrival: _Arrival) -> AsyncGenerator[Head | bytes]:
        trace_id = arrival.trace.context.trace_id
        on_failure = partial(note_refusal, arrival.trace)
        try:
            sequences = await self._admit(call, arrival.request)
        except RefusalError as refusal:
            on_failure(refusal)
            for part in refuse(dialect_of(call.path), refusal, trace_id):
                yield part
            return
        send = partial(self._send, arrival, Losses())
        try:
            async with contextlib.aclosing(
                deliver(call, arrival.request, send, trace_id, on_failure)
            ) as parts:
                async for part in parts:
                    yield part
        finally:
            self._admission.leave(sequences)
            self._member.note_leaving()

    async def _admit(self, call: Call, request: Mapping[str, object]) -> int:
        """Return how many sequences the request now holds, or raise `RefusalError`."""
        if len(call.body) > self.most_body_bytes:
            raise too_large(self.most_body_bytes)
        check_headers(call.headers)
        check_request(request, self.config.limits)
        check_stateless(call.path, request)
        sequences = count_sequences(request) if call.generates else 1
        await self._member.make_room(sequences)
        self._admission.enter(sequences, self._router.places, self._router.retry_seconds())
        return sequences

    async def _send(self, arrival: _Arrival, losses: Losses, call: Call) -> AsyncGenerator[Part]:
        """Make one attempt: choose a target, and yield its reply."""
        trace = arrival.trace
        if call.attempt:
            trace.note_retry(resumed_tokens=len(call.resume))
        while True:
            try:
                async with contextlib.AsyncExitStack() as attempt:
                    assignment = await attempt.enter_async_context(
                        self._router.assign(arrival.request, losses)
                    )
                    if call.generates:
                        call = replace(call, refused=call.refused + self._admission.take_refusals())
                    async for part in await self._call_target(attempt, arrival, assignment, call):
                        note_part(trace, part)
                        yield part
                return
            except NotTakenError:  # no target has seen the call, so choose again
                trace.note_not_taken()
            except RefusalError:
                raise
            except Exception as error:
                trace.note_loss(error)
                raise

    async def _call_target(
        self, attempt: contextlib.AsyncExitStack, arrival: _Arrival, assignment: Assignment, call: Call
    ) -> AsyncGenerator[Part]:
        """Send the call, and return the parts of its reply. Closing `attempt` cancels what is left of it."""
        target = assignment.target
        context = arrival.trace.note_route(assignment.replica, assignment.routing)
        if arrival.request.get("stream"):
            attempt.enter_context(self._shared.pacer.counting(self.app, arrival.entry))
        pause = partial(self._pause, arrival.entry, target.pool in self._pools_on_cpu)
        address = await self._shared.lines.address_for(target.node)
        reply = attempt.enter_context(self._shared.lines.expect(address, pause, arrival.trace.age_ns))
        attempt.callback(note_line, arrival.trace, reply)
        reply.follow(self._pools[target.pool].send(call, context, reply.terms, assignment.replica))
        return await attempt.enter_async_context(contextlib.aclosing(assignment.receive(reply)))

    def _pause(self, entry: Entry, on_cpu: bool) -> float:
        return self._shared.pacer.pause(
            self.app, entry, on_cpu, self.config.limits.stream_messages_per_second
        )

    async def _collect_metrics(self) -> list[Exposition]:
        application = await self.overview.application()
        pools = [pool for name, pool in self._pools.items() if application.deployment(name).may_answer]
        of_pools = await asyncio.gather(*[pool.metrics() for pool in pools])
        census = await self._member.census()
        own = describe_application(self.app, application, census)
        return [
            own,
            *await self._status.learning_metrics(application),
            *(exposition for of_pool in of_pools for exposition in of_pool),
        ]
