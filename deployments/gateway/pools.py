"""A pool of Target replicas, as the gateway reaches it through Serve."""

from typing import cast

from ray.serve.handle import DeploymentHandle, DeploymentResponseGenerator

from foredraft.deployments.broadcast import ask_replicas
from foredraft.deployments.exposition import Exposition
from foredraft.deployments.line import ReplyTerms
from foredraft.deployments.messages import Call, Part, TargetLoad
from foredraft.telemetry.context import TraceContext


class PoolHandle:
    """The typed calls that the gateway makes on one Target deployment."""

    def __init__(self, handle: DeploymentHandle[object]) -> None:
        self._handle = handle
        self._streaming = handle.options(stream=True, method_name="handle")

    def send(
        self, call: Call, context: TraceContext, terms: ReplyTerms, replica: str
    ) -> DeploymentResponseGenerator[Part]:
        """Call `Target.handle` on the named replica. The call is cancelled if that one cannot take it."""
        response = self._streaming.remote(call, context, terms, replica=replica)
        return cast("DeploymentResponseGenerator[Part]", response)

    async def loads(self) -> dict[str, TargetLoad]:
        """Return the load of each replica that answers, by its id."""
        return await ask_replicas(self._handle, "load", TargetLoad)

    async def metrics(self) -> list[Exposition]:
        """Return the metrics of each replica that answers."""
        answers = await ask_replicas(self._handle, "metrics", Exposition)
        return list(answers.values())

    def wake(self) -> None:
        """Make Serve start a replica of a pool that has scaled to zero, which any call does."""
        self._handle.options(method_name="load").remote()
