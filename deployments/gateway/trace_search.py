"""Search the trace files on every node of the cluster, for `POST /foredraft/traces`.

Each node's files are read by a Ray task there. So no replica is slowed, and a node still answers when its
replicas have gone. The gateway passes each answer on without decoding it.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, Sequence

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from foredraft.deployments.gateway.overview import Overview
from foredraft.deployments.gateway.served_model import ServedModel
from foredraft.telemetry.analysis.search import Findings, Search, SearchScope, encode_findings, search_node

_NODE_SECONDS = 120
_FOLLOWED_NODE_SECONDS = 10  # it has little to read, and holds up the others' requests
_MOST_SEARCHES = 2  # at a time through one gateway, since each takes a core on every node; others wait
_MOST_REQUESTS = 100_000  # over all nodes
_FEWEST_REQUESTS_OF_A_NODE = 2000

_search_node = ray.remote(num_cpus=0, max_retries=0)(search_node)


class TraceSearcher:
    """The searches of one gateway."""

    def __init__(self, own_app: str, needs_key: bool) -> None:
        self._needs_key = needs_key
        self._own_overview = Overview(own_app)  # a door's gateways write spans too
        self._turns = asyncio.Semaphore(_MOST_SEARCHES)

    async def search(self, search: Search, models: Sequence[ServedModel]) -> AsyncGenerator[bytes]:
        """Yield each node's `Findings` for these models as a line of JSON, as soon as it has them."""
        search = search.as_of(time.time())
        configured = [model.description.tracing.directory for model in models]
        directories = {directory for directory in configured if directory is not None}
        if not directories:
            failure = "no application here writes trace files; set `tracing.directory`"
            yield encode_findings(Findings(node="", failure=failure))
            return
        async with self._turns:
            nodes = await self._nodes(search, models)
            scope = SearchScope(
                directories=directories,
                applications={model.app for model in models},
                most_requests=max(_MOST_REQUESTS // len(nodes), _FEWEST_REQUESTS_OF_A_NODE),
                shows_text=self._needs_key,
            )
            questions = [asyncio.create_task(_ask(node, scope, search)) for node in nodes]
            try:
                for answer in asyncio.as_completed(questions):
                    yield await answer
            finally:
                for question in questions:
                    question.cancel()

    async def _nodes(self, search: Search, models: Sequence[ServedModel]) -> list[str]:
        """Return the nodes to ask. Following spares those without replicas, which must be left to go idle."""
        alive = [node["NodeID"] for node in await asyncio.to_thread(ray.nodes) if node["Alive"]]
        if not search.offsets_by_node:
            return alive
        in_use = {ray.get_runtime_context().get_node_id()}
        overviews = {self._own_overview.app_name: self._own_overview}
        overviews |= {model.app: model.overview for model in models}
        for overview in overviews.values():
            application = await overview.application()
            for deployment in application.deployments.values():
                in_use |= {replica.node_id for replica in deployment.replicas if replica.node_id}
        return [node for node in alive if node in in_use]


async def _ask(node: str, scope: SearchScope, search: Search) -> bytes:
    on_node = _search_node.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False))
    answer = on_node.remote(node, scope, search)
    seconds = _FOLLOWED_NODE_SECONDS if search.offsets_by_node else _NODE_SECONDS
    try:
        async with asyncio.timeout(seconds):
            line: bytes = await answer
            return line
    except TimeoutError:
        failure = f"it did not answer in {seconds} s"
    except RayError as error:
        failure = str(error).strip().rpartition("\n")[-1]
    finally:
        ray.cancel(answer)
    return encode_findings(Findings(node, search.since, failure=failure))
