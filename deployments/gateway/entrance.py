"""What an application's own gateway and a door's have in common: all but how they come by their models."""

import asyncio
import contextlib
import os
from collections.abc import AsyncGenerator, Mapping, Sequence

import msgspec
import ray
from ray import serve

from foredraft.cluster.config import Config, Limits
from foredraft.cluster.config.http_options import API_KEY_VARIABLE
from foredraft.cluster.status import GatewayStatus
from foredraft.deployments import exposition
from foredraft.deployments.gateway.access import headers_for_a_target, key_digest
from foredraft.deployments.gateway.catalogue import choose_model, list_models
from foredraft.deployments.gateway.lines import Lines
from foredraft.deployments.gateway.pacing import OVER_RAY, Entry, Pacer
from foredraft.deployments.gateway.relay import refuse
from foredraft.deployments.gateway.served_model import ServedModel, SharedParts
from foredraft.deployments.gateway.trace_search import TraceSearcher
from foredraft.deployments.messages import BYTES_PER_MEGABYTE, Call, Head, RefusalError
from foredraft.deployments.routes import MODELS, dialect_of
from foredraft.telemetry.analysis.search import Search
from foredraft.telemetry.context import start_trace

_NOT_READY_RETRY_SECONDS = 5


class Entrance:
    """A Serve replica that takes calls for some models. It is the `Backend` of the HTTP app."""

    def __init__(self, api_key_digest: bytes | None) -> None:
        """`api_key_digest` is of the builder's key. Without one, this node's own environment may set it."""
        local_key = os.environ.get(API_KEY_VARIABLE)
        if not api_key_digest and local_key:
            api_key_digest = key_digest(local_key)
        self.api_key_digest = api_key_digest

        context = serve.get_replica_context()
        self.app_name = context.app_name
        node = ray.get_runtime_context().get_node_id()
        host = ray.util.get_node_ip_address()
        identity = GatewayStatus(
            id=context.replica_id.unique_id, app=self.app_name, node=node, host=host, pid=os.getpid()
        )
        self.shared = SharedParts(identity, Lines(node, host), Pacer())
        self._trace_searcher = TraceSearcher(self.app_name, needs_key=bool(api_key_digest))

    @property
    def models(self) -> Sequence[ServedModel]:
        raise NotImplementedError

    @property
    def absent_applications(self) -> Sequence[str]:
        """The applications that it should serve, and that are not running."""
        return ()

    @property
    def is_unsure(self) -> bool:
        """Whether one of the absent applications may be serving after all."""
        return False

    @property
    def configs(self) -> list[Config]:
        return [model.config for model in self.models]

    @property
    def most_body_bytes(self) -> float:
        """The largest of the models' limits, since a body must be read before its model is known."""
        default = Limits().max_body_megabytes * BYTES_PER_MEGABYTE
        return max((model.most_body_bytes for model in self.models), default=default)

    async def relay(self, call: Call, entry: Entry = OVER_RAY) -> AsyncGenerator[Head | bytes]:
        """Yield the reply to a call: one `Head`, and then the body."""
        # Its other fields are the gateway's to set.
        call = Call(call.path, call.body, headers_for_a_target(call.headers))
        request: Mapping[str, object] = {}
        try:
            if call.path == MODELS:
                await self.require_a_ready_model()
                listing = list_models([model for model in self.models if model.is_ready])
                yield Head(200, {"content-type": "application/json"})
                yield msgspec.json.encode(listing)
                return
            request = call.fields(self.most_body_bytes)
            model = choose_model(request, self.models, self.absent_applications, self.is_unsure)
        except RefusalError as refusal:
            for part in self.refuse(call, request, refusal):
                yield part
            return
        async with contextlib.aclosing(model.relay(call, request, entry)) as parts:
            async for part in parts:
                yield part

    def refuse(self, call: Call, request: Mapping[str, object], refusal: RefusalError) -> list[Head | bytes]:
        """Return the whole reply to a call that has no model. It is traced as the first model's are."""
        if self.models and call.path != MODELS:
            return self.models[0].refuse(call, request, refusal)
        return refuse(dialect_of(call.path), refusal, start_trace(call.headers, sample_ratio=0).trace_id)

    def search_traces(self, search: Search) -> AsyncGenerator[bytes]:
        """Return lines of JSON with what each node's trace files hold of these models' requests."""
        return self._trace_searcher.search(search, self.models)

    def __del__(self) -> None:
        """Export the last spans. Serve calls this once the replica has drained."""
        for model in self.models:
            model.tracer.close()

    async def require_a_ready_model(self) -> None:
        """Raise `RefusalError` unless some model can be given a request."""
        if not any(model.is_ready for model in self.models):
            # A target may have started since the last poll.
            await asyncio.gather(*[model.refresh_replicas() for model in self.models])
        if not any(model.is_ready for model in self.models):
            raise RefusalError(503, "No target can serve yet.", _NOT_READY_RETRY_SECONDS)

    async def metrics(self) -> str:
        """Return the metrics of every model and of its targets, in Prometheus's text format."""
        of_models = await asyncio.gather(*[model.metrics() for model in self.models])
        return exposition.join(each for of_model in of_models for each in of_model)

    async def status(self) -> dict[str, object]:
        """Return the status as a plain dictionary, which clients of any release can read."""
        raise NotImplementedError
